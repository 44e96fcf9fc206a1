"""What an agent knows about the ranks on its node."""

from __future__ import annotations

import glob
import signal
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from campaign.node import processes, signal_targets, traffic
from campaign.node.diagnostics import ignoring
from campaign.node.rank_process import RankProcess

if TYPE_CHECKING:
    from campaign.node.messages import BeatMessage, RankDetails, RankRow

STALE_SECONDS = 8
_LONG_WAIT_SECONDS = 2  # a shorter wait in a stale rank's last report may have ended since


def _device_busy() -> bool:
    """As far as the kernel tells. With CUDA and Level Zero the host thread spins, and shows as CPU time."""
    for path in glob.glob("/sys/class/drm/card*/device/gpu_busy_percent"):
        with ignoring(f"read {path}", OSError, ValueError), open(path) as file:
            if int(file.read()) > 10:
                return True
    return False


def merge_alike(rows: list[RankRow]) -> list[RankRow]:
    """One row for ranks that are in the same state and agree on their counters, to keep answers short."""
    merged: list[RankRow] = []
    for row in rows:
        row = {**row, "size": 1, "stack": row["stack"][:3] if row["waiting"] else row["stack"]}
        if twin := next((other for other in merged if _are_alike(other, row)), None):
            if "still" in row and not row["waiting"]:  # one may be behind in a group and another ahead
                each = twin.setdefault("each", {twin["rank"]: twin["groups"]})
                each[row["rank"]] = row["groups"]
            if (one := twin.get("still")) is not None and (other := row.get("still")) is not None:
                twin["still"] = min(one, other)
            twin["rank"] += f",{row['rank']}"
            twin["groups"] = {**twin["groups"], **row["groups"]}
            twin["size"] += 1
        else:
            merged.append(row)
    return merged


def _are_alike(one: RankRow, other: RankRow) -> bool:
    state = other.keys() - {"rank", "groups", "size", "still"}
    return all(one.get(key) == other.get(key) for key in state) and all(
        one["groups"].get(name, count) == count for name, count in other["groups"].items()
    )


class NodeRanks:
    """The shims and Python processes that have connected, of every attempt that has not been ended.

    Several threads read `connected`, so it is a tuple that is replaced whole, under a lock.
    """

    def __init__(self) -> None:
        self.connected: tuple[RankProcess, ...] = ()
        self._lock = threading.Lock()

    def add(self, process: RankProcess) -> None:
        with self._lock:
            self.connected = (*self.connected, process)

    def _remove(self, unwanted: list[RankProcess]) -> None:
        with self._lock:
            self.connected = tuple(process for process in self.connected if process not in unwanted)

    def next_leases(self) -> dict[str, str]:
        """For each attempt, the path that exists once it has been superseded."""
        return {process.attempt_id: process.next_lease for process in self.connected if process.next_lease}

    def _of(self, attempt_id: str) -> list[RankProcess]:
        return [process for process in self.connected if process.attempt_id == attempt_id]

    def _table(self) -> processes.Table:
        """A forked rank counts as its shim's child."""
        table = processes.table()
        for shim in self.connected:
            if shim.forked and shim.forked in table and not shim.gone:
                table[shim.forked].parent = shim.pid
        return table

    def _shims(self, attempt_id: str) -> list[int]:
        return [process.pid for process in self._of(attempt_id) if process.is_shim and not process.gone]

    def leave(self, process: RankProcess) -> None:
        """The counters of a rank that has left still show whom it was waiting for."""
        process.gone = True
        if not process.is_shim and not process.groups:
            self._remove([process])

    def add_progress(self, beat: BeatMessage) -> None:
        """Fill in the part of a beat that tells of the running attempt's progress."""
        counting = [process for process in self._of(beat["mark"]) if process.groups]
        beat["collectives"] = sum(sum(process.groups.values()) for process in counting)
        beat["counting"] = len(counting)
        beat["waited"] = min((process.report.get("waited", 0) for process in counting), default=None)

    def inspect(self, attempt_id: str, details: bool = False) -> list[RankRow]:
        """A row for each rank: its own Python process where that counts collectives, else its shim."""
        table = self._table()
        pythons = [process for process in self._of(attempt_id) if not process.is_shim]
        chosen = [(process, process) for process in pythons if process.groups]
        for shim in self._of(attempt_id):
            family = processes.family([shim.pid], table) if shim.is_shim and not shim.gone else []
            inside = [process for process in pythons if process.pid in family]
            if family and not any(process.groups for process in inside):
                chosen.append((shim, inside[0] if inside else shim))
        carried = traffic.carried()
        rows = [self._row(measured, reporter, table, carried, details) for measured, reporter in chosen]
        if not any(row["waiting"] for row in rows) and _device_busy():
            return [{**row, "busy": True} for row in rows]
        return rows

    @staticmethod
    def _row(
        measured: RankProcess,
        reporter: RankProcess,
        table: processes.Table,
        carried: dict[int, int],
        details: bool,
    ) -> RankRow:
        report, unheard = reporter.report, time.monotonic() - reporter.heard
        family = [] if measured.gone else processes.family([measured.pid], table)
        stopped = any(table[pid].state in "Tt" for pid in family)
        holds_gil = bool(family and reporter.groups) and unheard > STALE_SECONDS and not stopped
        is_current = not stopped and (not holds_gil or report.get("still", 0) >= _LONG_WAIT_SECONDS)
        row: RankRow = {
            "rank": str(measured.rank) if measured.is_shim else report.get("rank") or "?",
            "groups": reporter.groups,
            "gone": measured.gone,
            "stale": stopped or holds_gil,
            "waiting": bool(report.get("waiting")) and is_current,
            "busy": measured.busy(family, table, carried, reporter.pid),
            "awaits": reporter.awaits(table),
            "stack": report.get("stack", []),
            "size": 1,
        }
        if not details:
            return row
        more: RankDetails = {
            "still": round(report["still"] + unheard, 1) if "still" in report else None,
            "blocker": report.get("blocker") if is_current else None,
            "device": report.get("device") if is_current else None,
            "holds_gil": holds_gil,
            "works": measured.works,
        }
        return {**row, **more}

    def dump_stacks(self, attempt_id: str) -> None:
        for process in self._of(attempt_id):
            if not process.is_shim and not process.gone:
                processes.send([process.pid], process.stack_signal)

    def warn(self, attempt_id: str, number: int) -> None:
        """Send the stage's signal to the trainers. A shim that still waits for its fork stands for one."""
        table, shims = self._table(), self._shims(attempt_id)
        connected = [process for process in self._of(attempt_id) if not process.gone]
        pythons = {process.pid: process for process in connected if not process.is_shim}
        candidates = [
            signal_targets.describe(pid, table, number, pythons.get(pid))
            for pid in processes.family(shims, table)
            if pid not in shims
        ]
        waiting = [shim.pid for shim in connected if shim.forked is None]
        candidates += [signal_targets.Candidate(pid, 0, processes.catches(pid, number)) for pid in waiting]
        processes.send(signal_targets.choose(candidates), number)

    def inject_fault(self, attempt_id: str, fault: str) -> None:
        """`abort` and `hang` strike one rank; `freeze` strikes all."""
        table = self._table()
        shims = self._shims(attempt_id)
        counting = [process.pid for process in self._of(attempt_id) if process.groups and not process.gone]
        if fault == "freeze":
            victims = processes.family(shims + counting, table)
        else:
            victims = counting[:1] or processes.family(shims[:1], table)[1:]
        processes.send(victims, signal.SIGABRT if fault == "abort" else signal.SIGSTOP)

    def end(self, attempt_ids: Iterable[str]) -> bool:
        """Kill these attempts' processes. False if one would not die."""
        clean = True
        for attempt_id in set(attempt_ids):
            ending = self._of(attempt_id)
            self._remove(ending)
            clean &= processes.end_all(attempt_id, [process.pid for process in ending if not process.gone])
        return clean

    def end_all(self) -> None:
        self.end(process.attempt_id for process in self.connected)

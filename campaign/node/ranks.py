"""What an agent knows about the ranks on its node."""

from __future__ import annotations

import glob
import signal
import time
from collections.abc import Iterable

from campaign.node import processes
from campaign.node.wire import Message

STALE_SECONDS = 8
BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_SECOND = 256 << 10


class Member:
    """A rank's shim, or a Python process that reports by itself."""

    def __init__(self, hello: Message) -> None:
        self.is_shim: bool = hello["is"] == "shim"
        self.pid: int = hello["pid"]
        self.mark: str = hello["mark"]
        self.hello = hello
        self.report: Message = {}
        self.heard = time.monotonic()
        self.gone = False
        self._usage: tuple[float, float, int] | None = None

    @property
    def groups(self) -> dict[str, int]:
        return dict(self.report.get("groups", {}))

    def busy(self, family: list[int], table: processes.Table) -> bool:
        """Whether it has used the CPU or the disk since it was last asked."""
        now = time.monotonic()
        usage = (now, sum(table[pid].cpu for pid in family), sum(map(processes.bytes_moved, family)))
        before, self._usage = self._usage, usage
        if any(table[pid].state in "DU" for pid in family):
            return True
        if before is None:
            return False
        seconds, cpu, moved = (new - old for new, old in zip(usage, before))
        return cpu > BUSY_CPU_SHARE * seconds or moved > BUSY_BYTES_PER_SECOND * seconds


def _device_busy() -> bool:
    """As far as the kernel tells. With CUDA and Level Zero the host thread spins, and shows as CPU time."""
    for path in glob.glob("/sys/class/drm/card*/device/gpu_busy_percent"):
        try:
            with open(path) as file:
                if int(file.read()) > 10:
                    return True
        except (OSError, ValueError):
            continue
    return False


class Ranks:
    def __init__(self) -> None:
        self.members: list[Member] = []

    def _of(self, mark: str) -> list[Member]:
        return [member for member in self.members if member.mark == mark]

    def _shims(self, mark: str) -> list[int]:
        return [member.pid for member in self._of(mark) if member.is_shim and not member.gone]

    def leave(self, member: Member) -> None:
        """The counters of a rank that has left still show whom it was waiting for."""
        member.gone = True
        if not member.is_shim and not member.groups and member in self.members:
            self.members.remove(member)

    def summary(self, mark: str) -> Message:
        """The part of a beat that tells of progress."""
        counting = [member for member in self._of(mark) if member.groups]
        return {
            "collectives": sum(sum(member.groups.values()) for member in counting),
            "counting": len(counting),
            "waited": min((member.report.get("waited", 0) for member in counting), default=None),
        }

    def inspect(self, mark: str) -> list[Message]:
        """A row for each rank: its own Python process where that counts collectives, else its shim."""
        table = processes.table()
        pythons = [member for member in self._of(mark) if not member.is_shim]
        chosen = [(member, member) for member in pythons if member.groups]
        for shim in self._of(mark):
            family = processes.family([shim.pid], table) if shim.is_shim and not shim.gone else []
            inside = [member for member in pythons if member.pid in family]
            if family and not any(member.groups for member in inside):
                chosen.append((shim, inside[0] if inside else shim))
        rows = [self._row(measured, reporter, table) for measured, reporter in chosen]
        if not any(row["waiting"] for row in rows) and _device_busy():
            return [{**row, "busy": True} for row in rows]
        return rows

    @staticmethod
    def _row(measured: Member, reporter: Member, table: processes.Table) -> Message:
        family = [] if measured.gone else processes.family([measured.pid], table)
        overdue = bool(reporter.groups) and time.monotonic() - reporter.heard > STALE_SECONDS
        stale = bool(family) and (overdue or any(table[pid].state in "Tt" for pid in family))
        return {
            "rank": str(measured.hello.get("rank", reporter.report.get("rank") or "?")),
            "groups": reporter.groups,
            "gone": measured.gone,
            "stale": stale,
            "waiting": bool(reporter.report.get("waiting")) and not stale,
            "busy": measured.busy(family, table),
            "stack": reporter.report.get("stack", []),
        }

    def dump_stacks(self, mark: str) -> None:
        for member in self._of(mark):
            if not member.is_shim and not member.gone:
                processes.send([member.pid], member.hello["stack_signal"])

    def commands(self, mark: str) -> list[int]:
        """Every process under the shims, parents first."""
        shims = self._shims(mark)
        return [pid for pid in processes.family(shims, processes.table()) if pid not in shims]

    def warn(self, mark: str, number: int) -> None:
        """Signal the processes that handle it, so that a shell around the trainer does not die of it."""
        commands = self.commands(mark)
        processes.send([pid for pid in commands if processes.catches(pid, number)] or commands, number)

    def rehearse(self, mark: str, fault: str) -> None:
        """`abort` and `hang` strike one rank; `freeze` strikes all."""
        table = processes.table()
        shims = self._shims(mark)
        counting = [member.pid for member in self._of(mark) if member.groups and not member.gone]
        if fault == "freeze":
            victims = processes.family(shims + counting, table)
        else:
            victims = counting[:1] or processes.family(shims[:1], table)[1:]
        processes.send(victims, signal.SIGABRT if fault == "abort" else signal.SIGSTOP)

    def end(self, marks: Iterable[str]) -> bool:
        """Kill these attempts' processes. False if one would not die."""
        clean = True
        for mark in set(marks):
            alive = [member.pid for member in self._of(mark) if not member.gone]
            self.members = [member for member in self.members if member.mark != mark]
            clean &= processes.end_all(mark, alive)
        return clean

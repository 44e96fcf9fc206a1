"""What an agent knows about the ranks on its node."""

from __future__ import annotations

import glob
import signal
import time
from collections.abc import Iterable

from campaign.node import processes, traffic
from campaign.node.wire import Message

STALE_SECONDS = 8
BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_SECOND = 256 << 10
BUSY_CONNECTION_BYTES_PER_SECOND = 4 << 10  # on any one connection; polling a store takes far less

_CHILD_WAITS = ("subprocess.py", "do_wait")  # a Python file, or a function of the kernel
_SOCKET_WAITS = ("socket.py", "ssl.py", "sk_wait_data", "wait_woken", "unix_stream_data_wait")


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
        self.forked: int | None = 0  # the rank that a warm parent made for this shim; None while it waits
        self._usage: tuple[float, float, int] | None = None
        self._carried: dict[int, int] = {}

    @property
    def groups(self) -> dict[str, int]:
        return dict(self.report.get("groups", {}))

    def busy(self, family: list[int], table: processes.Table, carried: dict[int, int]) -> bool:
        """Whether it has used the CPU, the disk or the network since it was last asked."""
        own = {
            inode: carried[inode] for pid in family for inode in traffic.sockets_of(pid) if inode in carried
        }
        sent = max((count - self._carried.get(inode, 0) for inode, count in own.items()), default=0)
        self._carried = own
        now = time.monotonic()
        usage = (now, sum(table[pid].cpu for pid in family), sum(map(processes.bytes_moved, family)))
        before, self._usage = self._usage, usage
        if any(table[pid].state in "DU" for pid in family):
            return True
        if before is None:
            return False
        seconds, cpu, moved = (new - old for new, old in zip(usage, before))
        return (
            cpu > BUSY_CPU_SHARE * seconds
            or moved > BUSY_BYTES_PER_SECOND * seconds
            or sent > BUSY_CONNECTION_BYTES_PER_SECOND * seconds
        )

    def awaits(self, table: processes.Table) -> float | None:
        """The age of the program that its main thread waits for, or 0 if that waits on a socket."""
        if self.is_shim or self.gone:
            return None
        files = [frame.partition(":")[0] for frame in self.report.get("stack", [])[:2]]
        places = [processes.sleeps_in(self.pid), *files]
        if any(place in _CHILD_WAITS for place in places):
            ages = [processes.age(pid) for pid, process in table.items() if process.parent == self.pid]
            return min(ages, default=None)
        return 0 if any(place in _SOCKET_WAITS for place in places) else None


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


def merge_alike(rows: list[Message]) -> list[Message]:
    """One row for ranks that are in the same state and agree on their counters, to keep answers short."""
    merged: list[Message] = []
    for row in rows:
        row = {**row, "size": 1, "stack": row["stack"][:3] if row["waiting"] else row["stack"]}
        for twin in merged:
            alike = all(twin[key] == row[key] for key in row.keys() - {"rank", "groups", "size"})
            if alike and all(
                twin["groups"].get(name, count) == count for name, count in row["groups"].items()
            ):
                twin["rank"] += f",{row['rank']}"
                twin.update(groups={**twin["groups"], **row["groups"]}, size=twin["size"] + 1)
                break
        else:
            merged.append(row)
    return merged


class Ranks:
    def __init__(self) -> None:
        self.members: list[Member] = []

    def _of(self, mark: str) -> list[Member]:
        return [member for member in self.members if member.mark == mark]

    def _table(self) -> processes.Table:
        """A forked rank counts as its shim's child."""
        table = processes.table()
        for shim in self.members:
            if shim.forked and shim.forked in table and not shim.gone:
                table[shim.forked].parent = shim.pid
        return table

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
        table = self._table()
        pythons = [member for member in self._of(mark) if not member.is_shim]
        chosen = [(member, member) for member in pythons if member.groups]
        for shim in self._of(mark):
            family = processes.family([shim.pid], table) if shim.is_shim and not shim.gone else []
            inside = [member for member in pythons if member.pid in family]
            if family and not any(member.groups for member in inside):
                chosen.append((shim, inside[0] if inside else shim))
        carried = traffic.carried()
        rows = [self._row(measured, reporter, table, carried) for measured, reporter in chosen]
        if not any(row["waiting"] for row in rows) and _device_busy():
            return [{**row, "busy": True} for row in rows]
        return rows

    @staticmethod
    def _row(measured: Member, reporter: Member, table: processes.Table, carried: dict[int, int]) -> Message:
        family = [] if measured.gone else processes.family([measured.pid], table)
        overdue = bool(reporter.groups) and time.monotonic() - reporter.heard > STALE_SECONDS
        stale = bool(family) and (overdue or any(table[pid].state in "Tt" for pid in family))
        return {
            "rank": str(measured.hello.get("rank", reporter.report.get("rank") or "?")),
            "groups": reporter.groups,
            "gone": measured.gone,
            "stale": stale,
            "waiting": bool(reporter.report.get("waiting")) and not stale,
            "busy": measured.busy(family, table, carried),
            "awaits": reporter.awaits(table),
            "stack": reporter.report.get("stack", []),
        }

    def dump_stacks(self, mark: str) -> None:
        for member in self._of(mark):
            if not member.is_shim and not member.gone:
                processes.send([member.pid], member.hello["stack_signal"])

    def commands(self, mark: str) -> list[int]:
        """Every process under the shims, parents first."""
        shims = self._shims(mark)
        return [pid for pid in processes.family(shims, self._table()) if pid not in shims]

    def warn(self, mark: str, number: int) -> None:
        """Signal the processes that handle it, so that a shell around the trainer does not die of it."""
        commands = self.commands(mark)
        commands += [shim.pid for shim in self._of(mark) if shim.forked is None and not shim.gone]
        processes.send([pid for pid in commands if processes.catches(pid, number)] or commands, number)

    def rehearse(self, mark: str, fault: str) -> None:
        """`abort` and `hang` strike one rank; `freeze` strikes all."""
        table = self._table()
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

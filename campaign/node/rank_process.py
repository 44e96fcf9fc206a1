"""One process that has connected to its node's agent, and the signs that it works or waits."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from campaign.node import processes, traffic

if TYPE_CHECKING:
    from campaign.node.messages import PythonHello, PythonReport, ShimHello

BUSY_CPU_SHARE = 0.1
BUSY_BYTES_PER_SECOND = 256 << 10
BUSY_CONNECTION_BYTES_PER_SECOND = 4 << 10  # on any one connection; polling a store takes far less
WORK_BYTES_PER_SECOND = 4 << 10  # a rank that moves less has no I/O to speak of; a chatty log takes less

_CHILD_WAITS = ("subprocess.py", "do_wait")  # a Python file, or a function of the kernel
_SOCKET_WAITS = ("socket.py", "ssl.py", "sk_wait_data", "wait_woken", "unix_stream_data_wait")


class RankProcess:
    """A rank's shim, or a Python process that reports by itself."""

    def __init__(self, hello: ShimHello | PythonHello) -> None:
        self.is_shim = hello["is"] == "shim"
        self.pid = hello["pid"]
        self.attempt_id = hello["mark"]
        self.rank = hello["rank"] if hello["is"] == "shim" else -1
        self.next_lease = hello["next_lease"] if hello["is"] == "shim" else None
        self.stack_signal = hello.get("stack_signal", 0) if hello["is"] == "python" else 0
        self.report: PythonReport = {}
        self.heard = time.monotonic()
        self.gone = False
        self.forked: int | None = 0  # the rank that a warm parent made for this shim; None while it waits
        self.works = False  # as of `busy`: it did I/O, or its children used the CPU, so it did not just spin
        self._usage: tuple[float, float, float, int] | None = None
        self._carried: dict[int, int] = {}

    def take_report(self, report: PythonReport) -> None:
        self.report, self.heard = report, time.monotonic()

    @property
    def groups(self) -> dict[str, int]:
        return dict(self.report.get("groups", {}))

    def busy(
        self, family: list[int], table: processes.Table, carried: dict[int, int], trainer: int | None = None
    ) -> bool:
        """Whether it has used the CPU, the disk or the network since it was last asked.

        `trainer` is the pid of the Python under a shim.
        """
        own = {
            inode: carried[inode] for pid in family for inode in traffic.sockets_of(pid) if inode in carried
        }
        sent = max((count - self._carried.get(inode, 0) for inode, count in own.items()), default=0)
        self._carried = own
        now = time.monotonic()
        cpu = sum(table[pid].cpu for pid in family)
        children_cpu = cpu - processes.own_cpu(trainer or self.pid, table)
        usage = (now, cpu, children_cpu, sum(map(processes.bytes_moved, family)))
        before, self._usage = self._usage, usage
        self.works = any(table[pid].state in "DU" for pid in family)
        if self.works or before is None:
            return self.works
        seconds, cpu, children_cpu, moved = (new - old for new, old in zip(usage, before))
        sends = sent > BUSY_CONNECTION_BYTES_PER_SECOND * seconds
        self.works = (
            sends or children_cpu > BUSY_CPU_SHARE * seconds or moved > WORK_BYTES_PER_SECOND * seconds
        )
        return sends or cpu > BUSY_CPU_SHARE * seconds or moved > BUSY_BYTES_PER_SECOND * seconds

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

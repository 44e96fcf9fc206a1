"""Finding, measuring and ending the processes of an attempt. Uses /proc where there is one, else `ps`."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable

from campaign.node.diagnostics import ignoring
from campaign.node.variables import ATTEMPT_ID_VARIABLE

KILL_SECONDS = 5  # for processes to die of SIGKILL
_HAS_PROC = os.path.exists("/proc/self/stat")


class ProcessEntry:
    """One row of the process table."""

    def __init__(self, parent: int, state: str, cpu: float, reaped_cpu: float = 0) -> None:
        self.parent = parent
        self.state = state  # R, S, D, T and so on
        self.cpu = cpu  # seconds
        self.reaped_cpu = reaped_cpu  # the part of them that children used which have since ended


Table = dict[int, ProcessEntry]


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:  # not an error: this is how /proc says that the process has gone, or is another user's
        return b""


def stat_fields(pid: int | str) -> list[bytes]:
    """Those of /proc/PID/stat from the state on; none if the process has gone."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _ps(*options: str) -> list[str]:
    import subprocess  # not at the top, where every shim would wait for it

    return subprocess.run(["ps", *options], capture_output=True, errors="replace").stdout.splitlines()


def table() -> Table:
    """Every live process."""
    found = {}
    if _HAS_PROC:
        ticks = os.sysconf("SC_CLK_TCK")
        for pid in _pids():
            if fields := stat_fields(pid):
                cpu, reaped = (sum(map(int, fields[first:15])) / ticks for first in (11, 13))
                found[pid] = ProcessEntry(int(fields[1]), fields[0].decode(), cpu, reaped)
    else:
        for row in _ps("-axo", "pid=,ppid=,state=,time="):
            own, parent, state, clock = row.split()
            parts = reversed(clock.rpartition("-")[2].split(":"))
            cpu = sum(float(part) * 60**place for place, part in enumerate(parts))
            found[int(own)] = ProcessEntry(int(parent), state[0], cpu)
    return {pid: process for pid, process in found.items() if process.state != "Z"}


def family(roots: Iterable[int], processes: Table) -> list[int]:
    """The roots that are alive, and all their descendants."""
    children: dict[int, list[int]] = {}
    for pid, process in processes.items():
        children.setdefault(process.parent, []).append(pid)
    members = [pid for pid in roots if pid in processes]
    for pid in members:
        members.extend(children.pop(pid, ()))
    return list(dict.fromkeys(members))


def own_cpu(pid: int, processes: Table) -> float:
    """The seconds that its own threads have used."""
    return processes[pid].cpu - processes[pid].reaped_cpu if pid in processes else 0


def of_attempt(attempt_id: str) -> list[int]:
    """Processes with the attempt's id in their environment, even those that left their parent."""
    entry = f"{ATTEMPT_ID_VARIABLE}={attempt_id}"
    if _HAS_PROC:
        return [pid for pid in _pids() if entry.encode() in _read(pid, "environ").split(b"\0")]
    return [int(row.split()[0]) for row in _ps("-axwwE", "-o", "pid=,command=") if entry in row.split()]


def bytes_moved(pid: int) -> int:
    """How much the process has read and written."""
    rows = (row.split() for row in _read(pid, "io").splitlines())
    return sum(int(row[1]) for row in rows if row[0] in (b"rchar:", b"wchar:", b"read_bytes:"))


def age(pid: int) -> float:
    """Seconds since it started; infinite where that is not known."""
    fields = stat_fields(pid)
    if not fields:
        return float("inf")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")


def sleeps_in(pid: int) -> str:
    """The kernel function in which its main thread sleeps."""
    return _read(pid, "wchan").decode(errors="replace").partition(".")[0]


def name(pid: int) -> str:
    """The kernel's name for it: that of its program, unless it has chosen another."""
    return _read(pid, "comm").decode(errors="replace").strip()


def arguments(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in _read(pid, "cmdline").split(b"\0") if word]


def catches(pid: int, number: int) -> bool:
    for row in _read(pid, "status").splitlines():
        if row.startswith(b"SigCgt:"):
            return bool(int(row.split()[1], 16) >> (number - 1) & 1)
    return False


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with ignoring(f"signal process {pid}", ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all(attempt_id: str | None, roots: Iterable[int] = ()) -> bool:
    """Kill what carries the attempt's id or descends from the roots. False if something would not die."""
    deadline = time.monotonic() + KILL_SECONDS
    left, pause = list(roots), 0.001
    while left := family([*left, *(of_attempt(attempt_id) if attempt_id else ())], table()):
        left = [pid for pid in left if pid != os.getpid()]
        if not left or time.monotonic() > deadline:
            break
        send(left, signal.SIGKILL)
        time.sleep(pause := min(1.5 * pause, 0.05))
    return not left

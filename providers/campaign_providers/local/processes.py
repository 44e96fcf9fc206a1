"""Tell processes apart across pid reuse, reboots and hosts, and end those of one job."""

import contextlib
import functools
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from campaign_providers.environment import LOCAL_JOB
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

KILL_AFTER = 5.0  # seconds from TERM to KILL
# Jobs of every release recognise one another's runners by this exact text.
RUNNER_CODE = (
    "import sys; sys.path.append(sys.argv[2]); from campaign_providers.local.keeper import main; main()"
)
_HAS_PROC = sys.platform == "linux"


@dataclass(frozen=True)
class PidSpace:
    """Where a pid means something: one host, since one boot, in one pid namespace."""

    host: str
    boot: str  # empty where start times are absolute
    namespace: str


@dataclass(frozen=True)
class ProcessId:
    """A pid with its start time, which tells it from a later process that has the same pid."""

    pid: int
    started: str

    @property
    def alive(self) -> bool:
        return identify(self.pid) == self


@functools.cache
def here() -> PidSpace:
    if not _HAS_PROC:
        return PidSpace(_hardware_id() or socket.gethostname(), "", "")
    boot = namespace = ""
    with tolerating(log, "read the boot id", OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with tolerating(log, "read the pid namespace", OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return PidSpace(socket.gethostname(), boot, namespace)


def _hardware_id() -> str | None:
    """A Mac's host name changes with its network."""
    command = ["/usr/sbin/ioreg", "-rd1", "-c", "IOPlatformExpertDevice"]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.debug("Cannot read the hardware id: %r", error)
        return None
    found = re.search(rb'"IOPlatformUUID" = "([^"]+)"', listing)
    return found[1].decode() if found else None


def identify(pid: int) -> ProcessId | None:
    """The live process with this pid. A zombie is not one."""
    try:
        if _HAS_PROC:  # psutil's start time moves when the clock is set; the kernel's ticks do not
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return None if fields[0] in (b"Z", b"X") else ProcessId(pid, fields[19].decode())
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return ProcessId(pid, str(hash(process)))  # of the kernel's start time, which create_time() adjusts
    except (FileNotFoundError, ProcessLookupError, IndexError, psutil.NoSuchProcess):
        return None


def end_job(mark: str, session: int | None) -> None:
    """TERM, then KILL, for all that carry the job's mark, are in its session, or descend from those."""
    members = _members(mark, session, set())
    _send(members, signal.SIGTERM)
    _send(members, signal.SIGCONT)
    kill_at = time.monotonic() + KILL_AFTER
    while members and time.monotonic() < kill_at + KILL_AFTER:  # a process stuck in I/O cannot be killed
        if time.monotonic() >= kill_at:
            members = _members(mark, session, members)
            _send(members, signal.SIGKILL)
        time.sleep(0.02)
        members = {member for member in members if member.alive}
        if not members:
            members = _members(mark, session, set())  # forked since the last look
            _send(members, signal.SIGTERM)


def _members(mark: str, session: int | None, known: set[ProcessId]) -> set[ProcessId]:
    pids = {process.pid for process in known if process.alive}
    children: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is another user's
            process = psutil.Process(pid)
            if RUNNER_CODE in process.cmdline():  # another job, even if one of ours has adopted it
                continue
            children.setdefault(process.ppid(), []).append(pid)
            if os.getsid(pid) == session or process.environ().get(LOCAL_JOB) == mark:
                pids.add(pid)
    unvisited = list(pids)
    while unvisited:
        found = children.pop(unvisited.pop(), [])
        pids.update(found)
        unvisited += found
    return {member for pid in pids - {os.getpid()} if (member := identify(pid))}


def _send(members: set[ProcessId], number: int) -> None:
    for member in members:
        with tolerating(log, f"signal the process {member.pid}", ProcessLookupError, PermissionError):
            if member.alive:
                os.kill(member.pid, number)

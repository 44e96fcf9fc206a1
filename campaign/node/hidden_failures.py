"""Finds a trainer's failure behind a wrapper that exits with 0, such as `| tee` or `; true`.

The shim hands the command a pipe. Bash writes a line to it after each pipeline in which something failed.
Each Python that the wrapper starts writes one when it starts, and one when it ends by itself, so a missing
line shows a kill. Python keeps the pipe from its children, so the trainer's own workers are never seen.

    shell STATUS...        start PID PARENT IN_BACKGROUND PROGRAM        end PID STATUS
"""

from __future__ import annotations

import fcntl
import os
import signal
import time

from campaign.node import processes
from campaign.node.diagnostics import ignoring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import WrapperPlan
    from campaign.node.messages import HiddenStatus

_LOWEST_DESCRIPTOR = 200  # above those that scripts open for themselves
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_KILLS = (signal.SIGKILL, signal.SIGTERM)
_REPEAT_SECONDS = 1  # bash repeats its line for each command of the next pipeline
_SET_UP_SECONDS = 60  # a command that goes on for longer after a short failure did not depend on it


class ProgramRun:
    """One program that the wrapper started. Only a Python is known by its pid and its name."""

    def __init__(self, started: float, pid: int = 0, parent: int = 0, name: str = "") -> None:
        self.started, self.pid, self.parent, self.name = started, pid, parent, name
        self.in_background = False  # told by SIGQUIT, which a shell ignores for `&`
        self.ended: float | None = None
        self.status: int | None = None  # negative for a signal
        self.seen_by_shell = False


class ProgramRuns:
    """Decides which failure, if any, was the trainer's, and not a helper's or that of an optional step."""

    def __init__(self, wrapper: WrapperPlan, started: float) -> None:
        self._all_ignore_sigquit = signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN
        self._wrapper, self._started = wrapper, started
        self._runs: list[ProgramRun] = []
        self._last_shell_line = ("", started)

    def take(self, line: str, now: float) -> None:
        kind, _, rest = line.partition(" ")
        if kind == "start":
            pid, parent, in_background, name = rest.split(" ", 3)
            self._runs.append(ProgramRun(now, int(pid), int(parent), name))
            self._runs[-1].in_background = in_background == "1"
            self._last_shell_line = ("", now)
        elif kind == "end":
            ended, status = map(int, rest.split())
            run = [run for run in self._runs if run.pid == ended][-1]
            run.ended, run.status = now, status
        elif kind == "shell":
            before, when = self._last_shell_line
            self._last_shell_line = (rest, now)
            if rest != before or now - when > _REPEAT_SECONDS:
                self._take_statuses([int(word) for word in rest.split()], now)

    def _take_statuses(self, statuses: list[int], now: float) -> None:
        statuses = [128 - status if 128 < status < 160 else status for status in statuses]
        failures = [status for status in statuses if status not in (0, -signal.SIGPIPE)]
        failures.sort(key=lambda status: status > 0)  # signals first
        for run in reversed(self._runs):
            in_foreground = self._wrapper["sees_all"] or not run.in_background
            if run.pid and run.status != 0 and in_foreground and not run.seen_by_shell:
                run.seen_by_shell, run.in_background = True, False
                if run.status is None:
                    run.ended, run.status = now, failures[0] if failures else 0
                return
        signals = _CRASHES if self._wrapper["kills"] else _CRASHES + _KILLS
        fatal = [status for status in failures if -status in signals]
        if self._wrapper["pipes_to_tee"] and len(statuses) > 1 and statuses[0] in failures:
            fatal.append(statuses[0])
        if fatal:
            self._runs.append(run := ProgramRun(self._started))
            run.ended, run.status = now, fatal[0]

    def failure(self, shell: int, alive: set[int], now: float) -> HiddenStatus | None:
        """Once the wrapper, whose pid was `shell`, has exited with 0."""
        if self._runs and self._all_ignore_sigquit:  # so the sign is worthless, and helpers start first
            self._runs[-1].in_background = False
        for run in self._runs:
            if run.status is None and run.pid not in alive and self._ended_well_unseen(run, shell):
                run.ended, run.status = now, 0
        for run in self._runs:
            has_failed = run.pid not in alive if run.status is None else run.status != 0
            if has_failed and not self._is_excused(run, now):
                return {"program": run.name, "status": run.status}
        return None

    def _ended_well_unseen(self, run: ProgramRun, shell: int) -> bool:
        """Native code can exit with 0 without a word. The shim or bash would have seen any other status."""
        return run.pid == shell or (self._wrapper["sees_all"] and run.parent == shell)

    def _is_excused(self, run: ProgramRun, now: float) -> bool:
        tolerates = self._wrapper["tolerates"]
        succeeded = [other for other in self._runs if other.status == 0]
        later = [other for other in succeeded if other.started > run.started]
        if run.in_background and (self._wrapper["kills"] if run.status is None else succeeded):
            return True  # a helper
        if tolerates and any(other.name == run.name for other in later):
            return True  # the wrapper tried it again
        ended = run.ended or min(
            (other.started for other in self._runs if other.started > run.started), default=now
        )
        was_killed = run.status is None or run.status < 0
        if was_killed and not tolerates:
            return False
        # What ran for less time than the rest of the command was not the trainer.
        seconds, went_on = ended - run.started, now - ended
        rivals = succeeded if tolerates and not was_killed else later
        if any((other.ended or now) - other.started > seconds for other in rivals):
            return True
        may_be_short = tolerates and not (was_killed and run.pid)
        return went_on > max(seconds, 1) and (may_be_short or went_on > _SET_UP_SECONDS)


class ExitPipe:
    """The shim's end of the pipe."""

    def __init__(self, wrapper: WrapperPlan) -> None:
        self.source, sink = os.pipe()
        os.set_blocking(self.source, False)
        self._sink = fcntl.fcntl(sink, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)  # which the command inherits
        os.close(sink)
        # The inode tells a process whether the descriptor is still this pipe.
        self.address = f"{self._sink}:{os.fstat(self._sink).st_ino}"
        self._runs = ProgramRuns(wrapper, time.monotonic())
        self._partial = b""

    def read(self) -> bool:
        """Take what has been written. False if there was nothing."""
        try:
            data = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return False
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            with ignoring("read a line of the exit pipe", ValueError, IndexError):
                self._runs.take(line.decode(errors="replace"), time.monotonic())
        return bool(data)

    def failure(self, shell: int) -> HiddenStatus | None:
        self.read()
        alive = set(processes.table())
        self.read()  # from a process that ended just before the table was made
        return self._runs.failure(shell, alive, time.monotonic())

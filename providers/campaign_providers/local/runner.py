"""The process behind one local job: waits for its turn, runs the script, and enforces the walltime."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from campaign_providers.environment import LOCAL_JOB
from campaign_providers.jobs import Ending
from campaign_providers.local.processes import end_job, identify
from campaign_providers.local.state import BEAT_SECONDS, JobFolder, JobRecord
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_OUTAGE_POLL_SECONDS = 0.5
# The script starts only once its pid is on disk, so that no command ever runs unrecorded.
_GATE = 'read -r go && exec bash "$0" </dev/null'

T = TypeVar("T")


def _waiting_for_storage(work: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T:
    """Repeat `work` through an outage, since a runner that died would take its job with it."""
    while True:
        try:
            return work()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            raise
        except OSError as error:
            if give_up():
                raise
            log.debug("Waiting for the storage: %r", error)
            time.sleep(_OUTAGE_POLL_SECONDS)


class JobRunner:
    """Takes one job from queued to ended, and is the only writer of its record."""

    def __init__(self, job: JobFolder, record: JobRecord) -> None:
        self.job = job
        self.record = record
        self.signalled = False
        self.next_beat = 0.0

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # A handler also keeps the job from inheriting a signal that the submitter ignored.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        ending, exit_code = self._run_script() if self._await_turn() else ("cancelled", None)
        ended = replace(self.record, state="ended", ending=ending, exit_code=exit_code)
        now = time.time()
        self._patiently(lambda: None if self._record_is_gone() else self.job.write_last(ended, now))

    def _patiently(self, work: Callable[[], T]) -> T:
        return _waiting_for_storage(work, give_up=lambda: self.signalled)

    def _note_signal(self, *_: object) -> None:
        self.signalled = True

    def _record_is_gone(self) -> bool:
        """The state folder was deleted, and may since have been made again for other jobs."""
        try:
            record = self.job.read()
        except (OSError, ValueError) as error:
            log.debug("Cannot read the job's record, so it is taken to be there: %r", error)
            return False
        return record is None or record.mark != self.record.mark

    def _cancelled(self) -> bool:
        """Whether to end the job. Also touches its record now and then, as a sign of life."""
        if time.monotonic() >= self.next_beat:
            self.next_beat = time.monotonic() + BEAT_SECONDS
            with tolerating(log, "touch the job's record", OSError):
                os.utime(self.job.file)
        return self.signalled or os.path.exists(self.job.cancel_file) or self._record_is_gone()

    def _await_turn(self) -> bool:
        if self.record.after:
            parent = JobFolder(self.job.folder.parent / self.record.after)
            while not os.path.exists(self.job.release_file):
                if self._cancelled():
                    return False
                ended = parent.info().state == "ended"
                with tolerating(log, "end the predecessor's processes", OSError, ValueError):
                    parent.enforce_without_runner()
                if ended:
                    break
                time.sleep(_POLL_SECONDS)
        return not self._cancelled()

    def _run_script(self) -> tuple[Ending, int | None]:
        excluded = set(self._patiently(self.job.excluded))
        names = (name for number in itertools.count(1) if (name := f"node{number}") not in excluded)
        # Bash reads a script as it goes, and ends at an error. So it gets a copy on this machine.
        with (
            tempfile.TemporaryFile() as script,
            self._patiently(lambda: open(self.record.log, "ab")) as output,
        ):
            script.write(self._patiently(self.job.script.read_bytes))
            script.seek(0)
            command = subprocess.Popen(
                ["/bin/sh", "-c", _GATE, f"/dev/fd/{script.fileno()}"],
                pass_fds=[script.fileno()],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {LOCAL_JOB: self.record.mark},
                start_new_session=True,
            )
        try:
            self.record = replace(
                self.record,
                state="running",
                command=identify(command.pid),
                hosts=tuple(itertools.islice(names, self.record.nodes)),
            )
            deadline = self._patiently(self._record_start)
            ending = "cancelled" if self._cancelled() else self._watch(command, deadline)
        finally:
            end_job(self.record.mark, command.pid)
        code = command.poll()
        if code is not None and code < 0:
            code = 128 - code  # as a shell reports a signal
        return ending, code

    def _record_start(self) -> float:
        """The walltime runs from now. Returns its end."""
        deadline = time.time() + self.record.walltime
        self.record = replace(self.record, deadline=deadline)
        self.job.write(self.record)
        return deadline

    def _watch(self, command: "subprocess.Popen[bytes]", deadline: float) -> Ending:
        assert command.stdin
        with tolerating(log, "let the script start", BrokenPipeError), command.stdin:
            command.stdin.write(b"\n")
        while command.poll() is None:
            if self._cancelled():
                self._write_to_job_log("was cancelled")
                return "cancelled"
            if time.time() >= deadline:
                self._write_to_job_log(f"reached its walltime of {self.record.walltime:g} s")
                return "walltime"
            time.sleep(_POLL_SECONDS)
        return "failed" if command.returncode else "completed"

    def _write_to_job_log(self, what: str) -> None:
        with tolerating(log, "write to the job's log", OSError), open(self.record.log, "a") as output:
            print(f"local job {self.job.id} {what}", file=output)


def main() -> None:
    sys.stdin.read()  # ends when the submitter has written the record, or has died
    job = JobFolder(Path(sys.argv[1]))
    record = _waiting_for_storage(job.read)
    if record and record.runner.pid == os.getpid():
        os.chdir("/")
        JobRunner(job, record).run()

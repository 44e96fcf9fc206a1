"""The process behind one local job: waits for its turn, runs the script, and enforces the walltime."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from campaign_providers.environment import LOCAL_JOB
from campaign_providers.jobs import Ending
from campaign_providers.local.processes import end_job, identify
from campaign_providers.local.state import BEAT_SECONDS, Job, Record

_POLL_SECONDS = 0.1
# The script starts only once its pid is on disk, so that no command ever runs unrecorded.
_GATE = 'read -r go && exec bash "$0" </dev/null'


class Keeper:
    def __init__(self, job: Job, record: Record) -> None:
        self.job = job
        self.record = record
        self.signalled = False
        self.next_beat = 0.0

    def keep(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # A handler also keeps the job from inheriting a signal that the submitter ignored.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        ending, exit_code = self._run() if self._await_turn() else ("cancelled", None)
        if not self._disowned():
            self.job.write(replace(self.record, state="ended", ending=ending, exit_code=exit_code))

    def _note_signal(self, *_: object) -> None:
        self.signalled = True

    def _disowned(self) -> bool:
        """The state folder was deleted, and may since have been made again for other jobs."""
        try:
            record = self.job.read()
        except (OSError, ValueError):
            return False
        return record is None or record.mark != self.record.mark

    def _cancelled(self) -> bool:
        if time.monotonic() >= self.next_beat:
            self.next_beat = time.monotonic() + BEAT_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self.job.file)
        return self.signalled or os.path.exists(self.job.cancel_wish) or self._disowned()

    def _await_turn(self) -> bool:
        if self.record.after:
            parent = Job(self.job.folder.parent / self.record.after)
            while not os.path.exists(self.job.release_wish):
                if self._cancelled():
                    return False
                ended = parent.info().state == "ended"
                with contextlib.suppress(OSError, ValueError):
                    parent.stand_in_for_keeper()
                if ended:
                    break
                time.sleep(_POLL_SECONDS)
        return not self._cancelled()

    def _run(self) -> tuple[Ending, int | None]:
        excluded = set(self.job.excluded())
        names = (name for number in itertools.count(1) if (name := f"node{number}") not in excluded)
        deadline = time.time() + self.record.walltime
        with open(self.record.log, "ab") as log:
            command = subprocess.Popen(
                ["/bin/sh", "-c", _GATE, self.job.script],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {LOCAL_JOB: self.record.mark},
                start_new_session=True,
            )
        try:
            self.record = replace(
                self.record,
                state="running",
                command=identify(command.pid),
                hosts=tuple(itertools.islice(names, self.record.nodes)),
                deadline=deadline,
            )
            self.job.write(self.record)
            ending = "cancelled" if self._cancelled() else self._watch(command, deadline)
        finally:
            end_job(self.record.mark, command.pid)
        code = command.poll()
        return ending, 128 - code if code is not None and code < 0 else code

    def _watch(self, command: "subprocess.Popen[bytes]", deadline: float) -> Ending:
        assert command.stdin
        with contextlib.suppress(BrokenPipeError), command.stdin:
            command.stdin.write(b"\n")
        while command.poll() is None:
            if self._cancelled():
                self._say("was cancelled")
                return "cancelled"
            if time.time() >= deadline:
                self._say(f"reached its walltime of {self.record.walltime:g} s")
                return "walltime"
            time.sleep(_POLL_SECONDS)
        return "failed" if command.returncode else "completed"

    def _say(self, what: str) -> None:
        with contextlib.suppress(OSError), open(self.record.log, "a") as log:
            print(f"local job {self.job.id} {what}", file=log)


def main() -> None:
    sys.stdin.read()  # ends when the submitter has written the record, or has died
    job = Job(Path(sys.argv[1]))
    record = job.read()
    if record and record.keeper.pid == os.getpid():
        os.chdir("/")
        Keeper(job, record).keep()

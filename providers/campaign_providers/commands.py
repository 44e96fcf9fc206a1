"""Run a scheduler's command-line client, within a time limit."""

import contextlib
import logging
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign_providers.jobs import Deferred, JobRequest, QueueFull, Refused, SchedulerError, Unanswered
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "CAMPAIGN_SCHEDULER_TIMEOUT"
_DEFAULT_TIMEOUT = 30.0
_POLL_SECONDS = 0.25
_QUEUE_FULL = r"would exceed .*limit|maximum number of jobs|submit\w*limit|MaxSubmit"


@dataclass(frozen=True)
class Reply:
    """A client's exit code and output."""

    program: str
    code: int
    out: str
    err: str

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.err or self.out, re.IGNORECASE))

    @property
    def words(self) -> str:
        """What it said, on one line."""
        text = "; ".join(filter(None, map(str.strip, (self.err.strip() or self.out).splitlines())))
        return text[:1000] or f"{self.program} exited with {self.code} and said nothing"

    def error(self, *, unanswered: str, deferred: str) -> SchedulerError:
        """The kind of failure that this is, given patterns for a scheduler's wording."""
        if self.code <= 0 or not (self.err + self.out).strip() or self.says(unanswered):
            return Unanswered(self.words)
        if not self.says(deferred):
            return Refused(self.words)
        return QueueFull(self.words) if self.says(_QUEUE_FULL) else Deferred(self.words)


def time_limit() -> float:
    """Seconds that a client has to answer."""
    if typed := os.environ.get(TIMEOUT_VARIABLE):
        with tolerating(log, f"read {TIMEOUT_VARIABLE}", ValueError):
            if (seconds := float(typed)) > 0:
                return seconds
    return _DEFAULT_TIMEOUT


def run(argv: Sequence[str], env: Mapping[str, str], *, cwd: Path | str = "/", patience: int = 1) -> Reply:
    """Raises Deferred if the client cannot run here, and Unanswered after killing one that hangs.

    `patience` multiplies the time limit.
    """
    limit = time_limit() * patience
    pipe = subprocess.PIPE
    try:
        client = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, cwd=cwd)
    except OSError as error:
        raise Deferred(f"cannot run {argv[0]} on this host: {error.strerror}") from error
    with client:
        try:
            out, err = _collect(client, time.monotonic() + limit)
        except subprocess.TimeoutExpired:
            raise Unanswered(f"{argv[0]} did not answer within {limit:g} s") from None
        finally:
            if client.poll() is None:
                _kill_tree(client)
    reply = Reply(argv[0], client.returncode, out.decode(errors="replace"), err.decode(errors="replace"))
    if reply.code in (126, 127):  # a wrapper with nothing behind it
        raise Deferred(f"cannot run {argv[0]} on this host: {reply.words}")
    return reply


def _collect(client: "subprocess.Popen[bytes]", deadline: float) -> tuple[bytes, bytes]:
    while True:
        had_exited = client.poll() is not None
        try:
            return client.communicate(timeout=_POLL_SECONDS)
        except subprocess.TimeoutExpired as partial:
            if had_exited:  # qsub leaves a daemon behind, which can hold the pipes open
                return partial.stdout or b"", partial.stderr or b""
            if time.monotonic() >= deadline and client.poll() is None:
                raise


def _kill_tree(client: "subprocess.Popen[bytes]") -> None:
    """Sites wrap their clients in scripts, and the real one must not go on to submit."""
    import psutil

    with tolerating(log, "list a hung client's children", psutil.Error):
        parent = psutil.Process(client.pid)
        for process in [parent, *parent.children(recursive=True)]:
            with tolerating(log, f"kill the process {process.pid}", psutil.Error):
                process.kill()
    client.kill()


@contextlib.contextmanager
def script_file(folder: Path, request: JobRequest, text: str) -> Iterator[str]:
    """The script on disk, ready to submit. It stays there unless the scheduler plainly turns it down."""
    if not request.workdir.is_dir():
        raise Refused(f"the working directory {request.workdir} does not exist")
    try:
        request.log.parent.mkdir(parents=True, exist_ok=True)  # a job that cannot open its log fails unseen
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".sh", f"{request.name}.", folder.absolute())
        with open(descriptor, "wb") as file:
            file.write(os.fsencode(text))
    except OSError as error:
        raise Deferred(f"cannot write the job script: {error}") from error
    try:
        yield path
    except (Deferred, Refused):
        Path(path).unlink(missing_ok=True)
        raise

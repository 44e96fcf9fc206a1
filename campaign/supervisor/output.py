"""The job's log: the command's output as it comes, and the supervisor's notes."""

import contextlib
import fcntl
import os
import re
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from campaign.base.diagnosis import Diagnosis
from campaign.base.job_log import JobLog
from campaign.logs.progress import ProgressReader, Reading
from campaign.logs.reader import LogReader
from campaign.policy.diagnose import RankExit

_CHUNK = 1 << 20
_FLOOD = 1 << 15  # bytes that were waiting
_STALL = re.compile(rb"; training stalled (\d{1,6}\.\d+) s")  # as our own checkpointer logs each save


class Output:
    """Reads one attempt's output in a thread, and keeps what the supervisor needs of it."""

    def __init__(
        self,
        log: JobLog,
        reader: LogReader,
        on_reading: Callable[[Reading], None],
        on_stall: Callable[[float], None],
    ) -> None:
        self.bytes_read = 0
        self._log, self._reader, self._on_reading = log, reader, on_reading
        self._on_stall = on_stall
        self._progress = ProgressReader()
        self._lock = threading.Lock()
        self._source, self.sink = os.pipe()
        self._silenced, self._silence = socket.socketpair()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a flood is then read in few, large pieces
                fcntl.fcntl(self.sink, fcntl.F_SETPIPE_SZ, _CHUNK)
        self._poll = select.poll()
        for descriptor in (self._source, self._silenced.fileno()):
            self._poll.register(descriptor, select.POLLIN)
        self._thread = threading.Thread(target=self._pump, name="output", daemon=True)
        self._thread.start()

    @property
    def announced(self) -> str | None:
        return self._progress.announced

    def _pump(self) -> None:
        """In a flood, one chunk is written to the log while the next is read."""
        with open(self._source, "rb", 0) as source, self._silenced, ThreadPoolExecutor(1, "log") as writer:
            written: Future[None] | None = None
            while self._await_more() and (chunk := source.read(_CHUNK)):
                self._read(chunk)
                if written:
                    written.result()
                if len(chunk) > _FLOOD:
                    written = writer.submit(self._log.write, chunk)
                else:
                    self._log.write(chunk)

    def _await_more(self) -> bool:
        """False once nothing is waiting and `close` has said that nothing more can come."""
        return self._source in dict(self._poll.poll())

    def _read(self, chunk: bytes) -> None:
        with self._lock:
            self.bytes_read += len(chunk)
            self._reader.feed(chunk, now := time.monotonic())
            for reading in self._progress.feed(chunk, now):
                self._on_reading(reading)
        for seconds in _STALL.findall(chunk):
            self._on_stall(float(seconds))

    def drain(self, seconds: float) -> None:
        """Wait for the end of the output, which a process left behind can put off for ever."""
        self._thread.join(seconds)

    def close(self, writers_are_dead: bool) -> None:
        """A killed process holds the pipe open until its memory is freed, which takes a while."""
        if not writers_are_dead:
            self.drain(1)
        self._silence.close()
        self.drain(1)

    def outlive(self, seconds: float) -> None:
        """Training has made progress within the last `seconds`, so older errors did not end it."""
        with self._lock:
            self._reader.outlive(time.monotonic() - seconds)

    def attribute(self, exits: list[RankExit]) -> list[RankExit]:
        """Match the failed ranks' last words with the log. Returns the exits without words that are old."""
        with self._lock:
            return [
                replace(ending, stderr="")
                if ending.failed
                and ending.stderr
                and not self._reader.attribute(
                    ending.rank, ending.stderr, ending.signal is not None, ending.host
                )
                else ending
                for ending in exits
            ]

    def diagnose(self, exit_code: int | None) -> Diagnosis:
        with self._lock:
            return self._reader.diagnose(exit_code)

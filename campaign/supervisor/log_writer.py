"""Writes the command's output to the job's log on a thread of its own."""

import collections
import os
import threading
from collections.abc import Callable

from campaign.base import clock
from campaign.node import threads

_THREAD = "log writer"
_MOST_BACKLOG = 32 << 20  # bytes; beyond this the trainer has to wait for the disk
_TRIES = 3


class LogWriter:
    """Keeps a slow or failing log from holding up the trainer, or hiding its progress from the watchdog."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._chunks: collections.deque[bytes] = collections.deque()
        self._added = self._written = 0  # bytes
        self._closed = False
        self._changed = threading.Condition()
        threads.start_thread(_THREAD, self._run, restart=True)

    def add(self, chunk: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._added - self._written < _MOST_BACKLOG)
            self._chunks.append(chunk)
            self._added += len(chunk)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Wait until what has been added so far is in the log, for at most so long."""
        with self._changed:
            added = self._added
            self._changed.wait_for(lambda: self._written >= added, seconds)

    def close(self) -> None:
        """The thread ends once it has written what was added."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks or self._closed)
                if not self._chunks:
                    return
                chunk = self._chunks.popleft()
            with threads.surviving(_THREAD):
                self._write_somewhere(chunk)
            with self._changed:
                self._written += len(chunk)
                self._changed.notify_all()

    def _write_somewhere(self, chunk: bytes) -> None:
        """What the log will not take goes to stderr, which the scheduler keeps."""
        for turn in range(_TRIES):
            with threads.surviving(_THREAD):
                self._write(chunk)
                return
            clock.sleep(0.01 * turn)
        while chunk:
            chunk = chunk[os.write(2, chunk) :]

"""The job's log file: the command's output as it comes, and the lines that our own code logs."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from campaign.base import clock
from campaign.node.diagnostics import LEVEL_VARIABLE

NOTE_PREFIX = "[campaign] "

MOST_BYTES_HELD = 1 << 20  # while the log cannot be written; what comes after them is lost
REOPEN_SECONDS = 1

_LOGGERS = ("campaign", "campaign_providers")


class JobLog(logging.Handler):
    """Appends to one job's log. A log that cannot be written does not stop the training.

    After an error the file is opened again, since a stale descriptor stays so, and what was held is written.

    With `echo`, output is also copied to stdout and our own lines to stderr.
    """

    def __init__(self, path: Path, echo: bool = False) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"{NOTE_PREFIX}%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._descriptor = path, _open(path)
        self._held = bytearray()
        self._reopened_at = float("-inf")
        self._echo = echo
        self._at_line_start = True
        self._failing = False
        self._write_lock = threading.Lock()

    def write(self, data: bytes) -> None:
        """Append the command's output."""
        self._write(data, sys.stdout.fileno() if self._echo else None)

    def emit(self, record: logging.LogRecord) -> None:
        # Each line of a traceback is marked as ours, so that `explain` does not take it for the trainer's.
        text = self.format(record).replace("\n", f"\n{NOTE_PREFIX}") + "\n"
        if not self._at_line_start:
            text = "\n" + text
        self._write(text.encode(errors="replace"), sys.stderr.fileno() if self._echo else None)

    def _write(self, data: bytes, echo: int | None) -> None:
        with self._write_lock:
            self._at_line_start = data.endswith(b"\n")
            if len(self._held) < MOST_BYTES_HELD or self._write_held():
                self._held += data
                self._write_held()
            if echo:
                _try_to_write(echo, data)

    def _write_held(self) -> bool:
        try:
            if self._failing and clock.monotonic() >= self._reopened_at + REOPEN_SECONDS:
                self._reopen()
            while self._held:
                del self._held[: os.write(self._descriptor, bytes(self._held))]
            self._failing = False
        except OSError as error:
            if not self._failing:
                _try_to_write(2, f"{NOTE_PREFIX}Cannot write the job's log: {error}\n".encode())
            self._failing = True
        return not self._failing

    def _reopen(self) -> None:
        self._reopened_at = clock.monotonic()
        stale, self._descriptor = self._descriptor, _open(self._path)
        os.close(stale)


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _try_to_write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # there is nowhere left to report it
        left = memoryview(data)
        while left:
            left = left[os.write(descriptor, left) :]


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send what our code logs to `handler`, from the level that CAMPAIGN_LOG_LEVEL names, or else `info`."""
    named = os.environ.get(LEVEL_VARIABLE, "").strip().upper() or "INFO"
    level = logging.getLevelNamesMapping().get(named)
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        logger.setLevel(logging.INFO if level is None else level)
        logger.addHandler(handler)
    if level is None:
        loggers[0].warning("%s=%s is not debug, info, warning or error; using info.", LEVEL_VARIABLE, named)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)

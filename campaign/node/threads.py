"""Starts every thread of a job and of an agent, so that none dies unnoticed.

An exception that ends a thread's work is queued, and the process's main loop logs it with `log_failures`.
The thread does not log it itself, since the log lies on a disk that some threads must never wait for.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

FIRST_RESTART_SECONDS = 0.05
LONGEST_RESTART_SECONDS = 5

log = logging.getLogger(__name__)

_failures: collections.deque[tuple[str, bool, Exception]] = collections.deque(maxlen=100)
_logged: set[tuple[str, str]] = set()


def start_thread(
    name: str, work: Callable[[], object], *, restart: bool = False, daemon: bool = True
) -> threading.Thread:
    """Run `work` on a new thread. With `restart` it is called again after an exception, until it returns."""

    def run() -> None:
        pause = FIRST_RESTART_SECONDS
        while True:
            try:
                work()
                return
            except Exception as error:
                report_failure(name, error, goes_on=restart)
            if not restart:
                return
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_RESTART_SECONDS)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread


def report_failure(name: str, error: Exception, *, goes_on: bool = True) -> None:
    """Hand an exception to the main loop. For a thread that catches its own, so as not to lose its place."""
    _failures.append((name, goes_on, error))


@contextlib.contextmanager
def surviving(name: str) -> Iterator[None]:
    """Around one piece of a thread's work: an exception ends that piece, and the thread goes on."""
    try:
        yield
    except Exception as error:
        report_failure(name, error)


def log_failures() -> None:
    """Log what threads have raised since the last call. A repeated error is logged at the debug level."""
    while True:
        try:
            name, goes_on, error = _failures.popleft()
        except IndexError:  # not asked beforehand, since another thread may take the last one in between
            return
        key = (name, repr(error))
        level = logging.DEBUG if key in _logged else logging.ERROR
        _logged.add(key)
        sequel = "goes on" if goes_on else "has ended"
        log.log(level, "The %s thread failed, and %s: %r", name, sequel, error, exc_info=error)

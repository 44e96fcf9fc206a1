"""The one clock of a job and its supervisor. Tests replace it, so that a long timeout costs them nothing."""

import contextlib
import threading
import time
from collections.abc import Iterator


class Clock:
    """Real time. A test overrides these methods and installs its clock with `replaced_by`."""

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        return event.wait(seconds)


_current = Clock()


@contextlib.contextmanager
def replaced_by(clock: Clock) -> Iterator[None]:
    global _current
    before, _current = _current, clock
    try:
        yield
    finally:
        _current = before


def now() -> float:
    """Seconds since the epoch, for times that are stored or compared with a scheduler's."""
    return _current.now()


def monotonic() -> float:
    """Seconds from an arbitrary start, for timeouts."""
    return _current.monotonic()


def sleep(seconds: float) -> None:
    _current.sleep(seconds)


def wait(event: threading.Event, seconds: float) -> bool:
    """Wait for the event, for at most so long. Returns whether it is set."""
    return _current.wait(event, seconds)

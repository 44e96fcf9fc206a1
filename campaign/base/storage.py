"""Tells a storage error that may pass from one that will last, and waits the first kind out.

A shared file system fails over, evicts a client or fills up, and is back minutes later. So such an error
proves nothing about a file, and the answer is to ask again. A function marked `@retrying` is safe to call
twice, and is called again after such an error, for as long as the process's `OutageWaiter` allows.
Commands install none, so there the error is raised at once.
"""

import contextlib
import errno
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from campaign.base import clock
from campaign.base.durations import format_duration
from campaign.node import storage as node_storage

LONGEST_OUTAGE_SECONDS = 20 * 60  # that a job waits out before it hands over and tells the user
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5

_FULL = frozenset({errno.ENOSPC, errno.EDQUOT})

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class StorageUnavailable(Exception):
    """An outage has outlasted the wait. It is no `OSError`, so that no handler takes it for a bad file."""


def may_pass(error: BaseException) -> bool:
    """Whether the same call may work later. A missing file or a refused permission will last."""
    return isinstance(error, OSError) and (is_full(error) or node_storage.may_pass(error))


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL


class OutageWaiter:
    """Decides how long a process waits for its storage, and remembers when that last failed.

    `keep_waiting` gets the seconds waited so far and the error, before each pause.
    """

    def __init__(self, keep_waiting: Callable[[float, OSError], bool]) -> None:
        self.last_error: OSError | None = None
        self.last_error_at = float("-inf")  # on the monotonic clock
        self._keep_waiting = keep_waiting

    def note(self, error: OSError) -> None:
        self.last_error, self.last_error_at = error, clock.monotonic()

    def announce(self, error: OSError) -> None:
        """Say that a wait begins."""
        log.warning("Storage fails (%s). Waiting for it.", error)

    def call(self, work: Callable[[], T]) -> T:
        began, pause = None, FIRST_PAUSE_SECONDS
        while True:
            try:
                result = work()
            except OSError as error:
                if not may_pass(error):
                    raise
                self.note(error)
                if began is None:
                    began = clock.monotonic()
                    self.announce(error)
                if not self._keep_waiting(waited := clock.monotonic() - began, error):
                    lasted = format_duration(round(waited))
                    raise StorageUnavailable(f"Storage has failed for {lasted} ({error}).") from error
                clock.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            else:
                if began is not None:
                    log.info("Storage is back after %s.", format_duration(clock.monotonic() - began))
                return result


class _ThisThread(threading.local):
    waits = True


_waiter: OutageWaiter | None = None
_thread = _ThisThread()


@contextlib.contextmanager
def waiting_with(waiter: OutageWaiter) -> Iterator[None]:
    """Have every thread of this process wait out storage errors."""
    global _waiter
    before, _waiter = _waiter, waiter
    try:
        yield
    finally:
        _waiter = before


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Raise storage errors at once on this thread."""
    before, _thread.waits = _thread.waits, False
    try:
        yield
    finally:
        _thread.waits = before


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """For work that can be done later or not at all: a storage error skips the rest of the block."""
    try:
        with without_waiting():
            yield
    except OSError as error:
        if _waiter and may_pass(error):
            _waiter.note(error)
        log.debug("Cannot %s just now: %s", what, error)


def error_since(moment: float) -> OSError | None:
    """The last passing error that this process has met, if that was after `moment` on the monotonic clock."""
    return _waiter.last_error if _waiter and _waiter.last_error_at >= moment else None


def retrying(function: Callable[P, T]) -> Callable[P, T]:
    """Only the outermost of nested calls waits, so that no lock is held through an outage."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _waiter is None or not _thread.waits:
            return function(*arguments, **keywords)
        with without_waiting():
            return _waiter.call(lambda: function(*arguments, **keywords))

    return call

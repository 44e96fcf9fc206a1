"""Notices a main thread that has stopped, as it does in a call to a file system that never answers."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable

from campaign.base import clock, liveness
from campaign.base.durations import format_duration
from campaign.node.threads import start_thread

LOOK_SECONDS = 5
NOTICE_SECONDS = 10 * 60
GIVE_UP_SECONDS = 30 * 60

log = logging.getLogger(__name__)


class StuckWatcher:
    """While the main thread is stuck, hangs go uncaught and `stop` goes unheard.

    After ten minutes without a `liveness.tick`, it logs where the thread is and calls `on_stuck`. After
    thirty it calls `give_up`. It counts its own looks, so a process that was suspended is not stuck.
    """

    def __init__(self, on_stuck: Callable[[str], None], give_up: Callable[[], None]) -> None:
        self._on_stuck, self._give_up = on_stuck, give_up
        self._ticks, self._seconds = liveness.ticks(), 0.0
        self._closed = threading.Event()

    def __enter__(self) -> None:
        start_thread("stuck-watcher", self._watch, restart=True)

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    @property
    def is_stuck(self) -> bool:
        return self._seconds >= NOTICE_SECONDS

    def look(self) -> None:
        was_stuck, ticks = self.is_stuck, liveness.ticks()
        self._seconds = self._seconds + LOOK_SECONDS if ticks == self._ticks else 0
        self._ticks = ticks
        if self.is_stuck and not was_stuck:
            reason = f"The job's supervisor has been stuck for {format_duration(self._seconds)}."
            stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
            self._on_stuck(reason)
            # The log may lie on the very disk that has stalled.
            start_thread("stuck-report", lambda: log.error("%s It is at:\n%s", reason, stack.rstrip()))
        elif self._seconds >= GIVE_UP_SECONDS:
            self._give_up()

    def _watch(self) -> None:
        while not clock.wait(self._closed, LOOK_SECONDS):
            self.look()

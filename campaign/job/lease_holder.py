"""Holds a job's current lease, and looks once a second whether a later job has taken over."""

import threading
from collections.abc import Callable

from campaign.base import clock
from campaign.base.files import exists
from campaign.base.storage import optional
from campaign.journal.lease import Lease
from campaign.node.threads import start_thread

LOOK_SECONDS = 1


class LeaseHolder:
    """It looks on a thread of its own, so that a slow disk does not hold up the job's main loop.

    `confirm` is called after each look that finds the lease still ours.
    """

    def __init__(self, lease: Lease, confirm: Callable[[], None]) -> None:
        self.lease = lease
        self.superseded = False
        self._confirm = confirm
        self._lock = threading.Lock()  # so that our own next lease is not taken for another job's
        self._closed = threading.Event()

    def __enter__(self) -> None:
        start_thread("lease", self._watch, restart=True)

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def renew(self, slot: int | None, job: str | None) -> None:
        """Take the next lease, which fences off whatever is left of the last attempt."""
        with self._lock:
            self.lease = self.lease.take_next(slot, job)

    def look(self) -> None:
        with self._lock, optional("read the lease"):
            self.superseded = exists(self.lease.next_path)
            if not self.superseded:
                self._confirm()

    def is_superseded(self) -> bool:
        """For what outlasts the `with` block. After that no thread looks, so this reads the disk."""
        if self._closed.is_set() and not self.superseded:
            self.look()
        return self.superseded

    def _watch(self) -> None:
        while not self.superseded and not self._closed.is_set():
            self.look()
            clock.wait(self._closed, LOOK_SECONDS)

"""Waits out a storage outage inside a trainer, and tells the job that the pause is no hang.

A rank waits by itself, inside a piece of work that has no collective. The others meet it at the next
collective, where an error that did not pass is raised on all of them.
"""

import errno
import os
from collections.abc import Callable
from typing import TypeVar

from campaign.base import storage
from campaign.base.durations import format_duration
from campaign.node.diagnostics import say
from campaign.node.trainer.link import report

T = TypeVar("T")


class RankWaiter(storage.OutageWaiter):
    """Repeats one rank's file work after a storage error that may pass. Make one for each load or save.

    All its waits together stay within `LONGEST_OUTAGE_SECONDS`, which is less than the 30 minutes after
    which the other ranks' gloo collective times out.
    """

    def __init__(self, rank: int) -> None:
        super().__init__(self._may_wait_longer)
        self._rank = rank
        self._earlier_waits = self._this_wait = 0.0  # in seconds

    def call(self, work: Callable[[], T]) -> T:
        """`work` must be safe to repeat. Raises StorageUnavailable when the time is up."""
        try:
            return super().call(work)
        finally:
            self._earlier_waits += self._this_wait
            self._this_wait = 0

    def announce(self, error: OSError) -> None:
        if not storage.is_full(error):
            limit = format_duration(storage.LONGEST_OUTAGE_SECONDS)
            say(f"Rank {self._rank} waits for storage, for up to {limit} ({_describe(error)}).")

    def _may_wait_longer(self, waited: float, error: OSError) -> bool:
        if storage.is_full(error):
            raise error  # the job waits for space, and tells the user
        self._this_wait = waited
        total = self._earlier_waits + waited
        if total >= storage.LONGEST_OUTAGE_SECONDS:
            raise storage.StorageUnavailable(
                f"rank {self._rank} has waited {format_duration(round(total))} ({_describe(error)})"
            ) from None
        report({"kind": "storage-wait"})
        return True


def _describe(error: OSError) -> str:
    """Such as `ESTALE on /path`.

    The system's own words are left out, since the job reads the log for them. It would take a wait that
    ended well for the cause of a later crash, and "Connection timed out" for a fault of the network.
    """
    code = errno.errorcode[error.errno or errno.EIO]
    return f"{code} on {error.filename}" if isinstance(error.filename, str | os.PathLike) else code

"""How long a job waits for its storage."""

import threading
from collections.abc import Callable

from campaign.base import clock, liveness
from campaign.base.durations import format_duration
from campaign.base.storage import LONGEST_OUTAGE_SECONDS
from campaign.policy.grace import SIGNALLED_SECONDS


class OutageLimit:
    """After twenty minutes the user is told, and the job gives up if a successor will try again.

    A job without one waits on until the scheduler ends it, since leaving would end the chain.
    """

    def __init__(
        self, signalled: threading.Event, can_hand_over: Callable[[], bool], tell_user: Callable[[str], None]
    ) -> None:
        self._signalled, self._can_hand_over, self._tell_user = signalled, can_hand_over, tell_user
        self._signalled_at: float | None = None
        self._told_at = float("-inf")

    def keep_waiting(self, waited: float, error: OSError) -> bool:
        liveness.tick()
        now = clock.monotonic()
        if self._signalled.is_set():
            self._signalled_at = now if self._signalled_at is None else self._signalled_at
            return now - self._signalled_at < SIGNALLED_SECONDS
        if waited < LONGEST_OUTAGE_SECONDS:
            return True
        if self._told_at < now - waited:  # once for each outage, however many threads wait in it
            self._told_at = now
            self._tell_user(f"Storage has failed for {format_duration(round(waited))} ({error}).")
        return not self._can_hand_over()

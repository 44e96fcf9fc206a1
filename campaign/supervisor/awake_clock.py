"""A clock for timeouts that must not run while the supervisor itself stands still."""

from campaign.base import clock

_LONGEST_TICK_SECONDS = 2


class AwakeClock:
    """Counts only the time in which its owner ran, so that its own stall is held against nobody."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last = clock.monotonic()

    def tick(self) -> float:
        before, self._last = self._last, clock.monotonic()
        self.now += min(self._last - before, _LONGEST_TICK_SECONDS)
        return self.now

"""How often to look at a shared file system: often while things happen, and seldom once they do not."""

from campaign.base import clock


def poll_interval(idle_seconds: float, shortest: float, longest: float) -> float:
    return min(longest, max(shortest, idle_seconds / 4))


class PollTimer:
    """Says when the next look is due. The interval grows with the time since it was made."""

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest, self._longest = shortest, longest
        self._since = self._next = clock.monotonic()

    def hurry(self) -> None:
        """Make the next look due now."""
        self._next = clock.monotonic()

    def due(self) -> bool:
        """True once in each interval."""
        now = clock.monotonic()
        if now < self._next:
            return False
        self._next = now + poll_interval(now - self._since, self._shortest, self._longest)
        return True

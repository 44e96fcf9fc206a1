"""Whether a script's log counts the same steps as the adapter that counts its updates."""

import collections
import math

LAG_SECONDS = 1  # by which a log line and the report of the same step may arrive apart


class CountCheck:
    """Only the script knows its total, and only in its own steps, which may be micro-batches or rounds.

    The adapter reports steps in batches, so each side is compared with what the other said a while before.
    """

    def __init__(self) -> None:
        self._logged, self._counted = _Delayed(), _Delayed()
        self._total = math.inf
        self.differs = False

    def take_logged(self, step: int, total: int, now: float) -> None:
        self._total = total
        self._logged.add(step, now)
        self.differs |= self._counted.earlier(now) > step + 1  # a log may count from 0

    def take_counted(self, step: int, now: float) -> None:
        """`step` is the last of a report."""
        self._counted.add(step, now)
        self.differs |= max(self._logged.earlier(now) - step, step - self._total) > 1


class _Delayed:
    """The step that was the latest `LAG_SECONDS` ago."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        self._earlier = 0

    def add(self, step: int, now: float) -> None:
        self.earlier(now)
        self._recent.append((now, step))

    def earlier(self, now: float) -> int:
        while self._recent and now - self._recent[0][0] >= LAG_SECONDS:
            self._earlier = self._recent.popleft()[1]
        return self._earlier

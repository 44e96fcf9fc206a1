"""Curves cut down to what a screen can show, with every spike and NaN still in them."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress

from campaign.base.disk import Record

COLUMNS = 500

Reading = tuple[float, float]  # a step and a value


@dataclass
class _Stretch:
    """The kept or the lost steps of one attempt."""

    logged: int = 0
    ends: list[Reading] = field(default_factory=list)  # the first and the last
    extremes: dict[float, tuple[Reading, Reading]] = field(default_factory=dict)  # lowest and highest
    not_finite: dict[float, float] = field(default_factory=dict)  # the first such step

    def widen(self, factor: int) -> None:
        extremes, not_finite, self.extremes, self.not_finite = self.extremes, self.not_finite, {}, {}
        for column, (low, high) in extremes.items():
            self.take_extremes(column // factor, low, high)
        for column, step in not_finite.items():
            self.not_finite.setdefault(column // factor, step)

    def take_extremes(self, column: float, low: Reading, high: Reading) -> None:
        lowest, highest = self.extremes.get(column, (low, high))
        self.extremes[column] = (
            low if low[1] < lowest[1] else lowest,
            high if high[1] > highest[1] else highest,
        )

    def take(self, steps: list[float], values: list[float], width: int) -> None:
        """The steps are sorted."""
        self.logged += len(steps)
        if not math.isfinite(sum(values)):
            finite = list(map(math.isfinite, values))
            for step, is_finite in zip(steps, finite, strict=True):
                if not is_finite:
                    self.not_finite.setdefault(step // width, step)
            steps, values = list(compress(steps, finite)), list(compress(values, finite))
        if steps:
            ends = sorted([*self.ends, (steps[0], values[0]), (steps[-1], values[-1])])
            self.ends = [ends[0], ends[-1]]
        start = 0
        while start < len(steps):
            column = steps[start] // width
            end = bisect.bisect_left(steps, (column + 1) * width, start + 1)
            part = values[start:end]
            low, high = ((steps[start + part.index(value)], value) for value in (min(part), max(part)))
            self.take_extremes(column, low, high)
            start = end

    def points(self) -> list[tuple[int, float]]:
        readings = {*self.ends, *(reading for pair in self.extremes.values() for reading in pair)}
        return [(int(step), float(value)) for step, value in sorted(readings)]


class ThinnedCurve:
    """One metric of a stage, in columns of steps that each keep their lowest and highest value.

    The columns double in width as the steps go on, so the readings need not be held. Kept steps and lost
    ones never share a column.
    """

    def __init__(self, columns: int = COLUMNS) -> None:
        self._columns, self._width = columns, 1
        self._first, self._last = math.inf, -math.inf
        self._stretches: defaultdict[tuple[int, bool], _Stretch] = defaultdict(_Stretch)

    def take(self, attempt: int, limit: float, steps: list[float], values: list[float]) -> None:
        """The attempt's steps above `limit` were lost."""
        if steps != sorted(steps):
            order = sorted(range(len(steps)), key=steps.__getitem__)
            steps, values = [steps[row] for row in order], [values[row] for row in order]
        self._cover(steps[0], steps[-1])
        cut = bisect.bisect(steps, limit)
        for is_lost, rows in enumerate((slice(cut), slice(cut, None))):
            self._stretches[attempt, bool(is_lost)].take(steps[rows], values[rows], self._width)

    def _cover(self, first: float, last: float) -> None:
        self._first, self._last, width = min(self._first, first), max(self._last, last), self._width
        while self._last // self._width - self._first // self._width >= self._columns:
            self._width *= 2
        if self._width > width:
            for stretch in self._stretches.values():
                stretch.widen(self._width // width)

    def of_attempt(self, attempt: int) -> Record:
        both = [self._stretches.get((attempt, is_lost), _Stretch()) for is_lost in (False, True)]
        return {
            "logged": sum(each.logged for each in both),
            "points": [point for each in both for point in each.points()],
            "not_finite": sorted(int(step) for each in both for step in each.not_finite.values()),
        }

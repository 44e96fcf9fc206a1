"""One attempt's metrics by step, for a tracker to take as they become due."""

import heapq
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from campaign.journal.columns import AttemptSeries
from campaign.journal.layout import RunDir


class TrackedAttempt(NamedTuple):
    number: int
    start: int
    limit: float  # the step above which its work was lost
    has_ended: bool
    has_trained: bool  # if not, it has redone no step of earlier attempts


class MetricRow(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class AttemptRows:
    def __init__(self, run: RunDir, stage: str, attempt: TrackedAttempt) -> None:
        self.number = number = attempt.number
        self._series = AttemptSeries(
            run.curve(stage, number), run.metrics(stage, number), max(0, attempt.start)
        )
        self._held: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # step, time, value, ...
        self._taken: dict[str, float] = {}  # the last step of each name

    def read(self) -> MetricRow | None:
        """Read what has been stored since. Returns the newest value of each name in that."""
        step, time, newest = 0.0, 0.0, {}
        for series in self._series.read():
            times = series.times()
            self._held[series.name].extend(
                itertools.chain(*zip(series.steps, times, series.values, strict=True))
            )
            step, time = max((step, time), (series.steps[-1], times[-1]))
            newest[series.name] = series.values[-1]
        return MetricRow(int(step), time, newest) if newest else None

    def take(self, until: float) -> Iterator[MetricRow]:
        """The rows up to that step, in order. A name that is logged twice at a step has one value."""
        merged = heapq.merge(*(self._take(name, until) for name in self._held))
        for step, group in itertools.groupby(merged, key=lambda cell: cell[0]):
            cells = list(group)
            yield MetricRow(int(step), cells[0][1], {name: value for _, _, name, value in cells})

    def _take(self, name: str, until: float) -> Iterator[tuple[float, float, str, float]]:
        held, later = self._held[name], array("d")
        self._held[name] = later
        for at in sorted(range(0, len(held), 3), key=held.__getitem__):
            if held[at] > until:
                later.extend(held[at : at + 3])
            elif held[at] != self._taken.get(name):
                self._taken[name] = held[at]
                yield held[at], held[at + 1], name, held[at + 2]


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name) or "?"

"""When an attempt reached each step, held in arrays, since a month has millions of steps."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, overload

from campaign.journal.columns import CurveFile, both, only


class StepTime(NamedTuple):
    """The trainer had done `step` steps at `time`."""

    time: float
    step: float


class StepTimes(Sequence[StepTime]):
    def __init__(self, points: Iterable[tuple[float, float]] = ()) -> None:
        self.times, self.steps = array("d"), array("d")
        for time, step in points:
            self.times.append(time)
            self.steps.append(step)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[StepTime]:
        return map(StepTime, self.times, self.steps)

    @overload
    def __getitem__(self, index: int) -> StepTime: ...

    @overload
    def __getitem__(self, index: slice) -> list[StepTime]: ...

    def __getitem__(self, index: int | slice) -> StepTime | list[StepTime]:
        if isinstance(index, slice):
            return list(map(StepTime, self.times[index], self.steps[index]))
        return StepTime(self.times[index], self.steps[index])


class CurveTimes(NamedTuple):
    points: StepTimes
    last_time: float | None  # of the curve's last row, with a step or without


def read_curve_times(curve: Path) -> CurveTimes:
    """A run of losses without steps still shows when training began and ended."""
    points, ends, rows = StepTimes(), list[float](), 0
    for table in CurveFile(curve).tables():
        (times, timed), (steps, numbered) = table.times(), table.steps()
        whole = both(timed, numbered)
        points.times.fromlist(only(times, whole))
        points.steps.fromlist(only(steps, whole))
        if times := only(times, timed):
            ends, rows = [(ends or times)[0], times[-1]], rows + len(times)
    if not points and rows >= 3:
        points = StepTimes((time, 0) for time in ends)
    return CurveTimes(points, ends[-1] if ends else None)

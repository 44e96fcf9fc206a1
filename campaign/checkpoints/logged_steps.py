"""When an attempt logged which step, so that a save can be dated by the time at which it was written."""

import statistics
from collections import deque
from itertools import pairwise

from campaign.base import clock
from campaign.chain.stage_run import StageRun
from campaign.journal.curves import Point, read_curve

_REMEMBERED = 20_000  # steps
_LONGEST_LAG_SECONDS = 0.5  # between a line being printed and our reading it


class LoggedSteps:
    """Holds the last attempt's steps until `begin`, and then those of the attempt that runs.

    `take` is called on the thread that reads the output, and touches no disk.
    """

    def __init__(self, run: StageRun) -> None:
        self._run = run
        self._points: deque[Point] | None = None
        self.first_losses: list[Point] = []

    def begin(self) -> None:
        self._points, self.first_losses = deque(maxlen=_REMEMBERED), []

    def take(self, step: int | None, loss: float | None) -> None:
        if step is None or self._points is None:
            return
        point, first = Point(clock.now(), step, loss, None), self.first_losses
        if not self._points or self._points[-1].step != step:
            self._points.append(point)
        if loss is not None and len(first) < 10 and not (first and first[-1].step == step):
            first.append(point)

    @property
    def seconds(self) -> float:
        """From the first step that is remembered to the last."""
        points = self._points
        return round(points[-1].time - points[0].time, 1) if points else 0

    def all(self) -> list[tuple[float, int]]:
        """Each time and step, oldest first."""
        if self._points is None:
            run = self._run
            files = [run.dir.curve(run.name, last.number) for last in run.attempts[-1:]]
            self._points = deque(point for file in files for point in read_curve(file, last_bytes=1 << 20))
        return [(point.time, point.step) for point in self._points.copy() if point.step is not None]


def step_at(logged: list[tuple[float, int]], moment: float) -> int | None:
    """The step that the trainer had reached. A line that we read just after was printed before.

    A counter that starts again, as with each epoch, is counted on.
    """
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(logged[-20:])]
    lag = min(_LONGEST_LAG_SECONDS, statistics.median(gaps) / 2) if gaps else _LONGEST_LAG_SECONDS
    offset, last = 0, None
    for time, step in logged:
        if time > moment + lag:
            break
        if last is not None and 2 * step < last:
            offset += last
        last = step
    return None if last is None else offset + last

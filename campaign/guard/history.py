"""The recent past of a loss curve, and the level and noise that it shows."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_POINTS_PER_PATIENCE = 40
_FEWEST_POINTS = 40
_MOST_POINTS = 200
_STAND_INS = 6
UNUSUAL_NORM = 5  # times the usual gradient norm


class LossPoint(NamedTuple):
    """The mean of a few readings that end at `step`."""

    step: int
    loss: float
    norm: float  # zero where the log has none
    level: float  # the median of the window that ends here
    scatter: float  # how far that window's middle point lies from it; zero on any monotone curve


def median_loss(points: Sequence[LossPoint]) -> float:
    return median([point.loss for point in points])


def after(points: Sequence[LossPoint], step: float, at_least: int = 0) -> Sequence[LossPoint]:
    """The points after `step`, and earlier ones where it takes them to make `at_least`."""
    start = bisect_right(points, step, key=lambda point: point.step)
    return points[max(0, min(start, len(points) - at_least)) :]


def until(points: Sequence[LossPoint], step: float) -> Sequence[LossPoint]:
    return points[: bisect_right(points, step, key=lambda point: point.step)]


def noise(points: Sequence[LossPoint]) -> float:
    """A point's standard deviation, whatever the trend. It errs high when there are few points."""
    if len(points) < 3:
        return 0.0
    losses = [point.loss for point in points]
    bends = [a - 2 * b + c for a, b, c in zip(losses, losses[1:], losses[2:], strict=False)]
    curvature = median(bends)
    quick = median([abs(bend - curvature) for bend in bends]) / (0.6745 * math.sqrt(6))
    # Bends miss noise that moves slowly: running means, or batches sorted by length.
    slow = sorted(point.scatter for point in points)[len(points) * 7 // 10]
    return max(quick, slow) * (1 + 6 / len(points))


def rebound(points: Sequence[LossPoint]) -> float:
    """How far these points habitually lie above their lowest so far: the swing of a curve that cycles."""
    lowest, heights = math.inf, []
    for three in zip(points, points[1:], points[2:], strict=False):
        lowest = min(lowest, median_loss(three))
        heights.append(three[-1].loss - lowest)
    return max(0.0, sorted(heights)[len(heights) * 3 // 4]) if heights else 0.0


def unusual_norm(points: Sequence[LossPoint]) -> float:
    """The gradient norm that stands out from these points'."""
    norms = [point.norm for point in points if point.norm > 0]
    return UNUSUAL_NORM * median(norms) if len(norms) >= 3 else math.inf


@dataclass
class LossHistory:
    """Readings are pooled, so that its size depends neither on the run nor on the logging interval."""

    points: list[LossPoint] = field(default_factory=list)
    first_step: int | None = None
    losses: float = 0.0  # the sums and count of readings that are not yet a point
    norms: float = 0.0
    count: int = 0
    pooled_until: int = 0

    def add(self, step: int, loss: float, norm: float, patience: int) -> bool:
        """Whether the reading completed a point."""
        if self.first_step is None:
            self.first_step = step
        width = min((step - self.first_step) // 50, patience / _POINTS_PER_PATIENCE)
        leaps = self._leaps(loss)
        if leaps or step - self.pooled_until > width:  # neither a leap nor a gap is blurred
            self.flush(patience)
        self.losses += loss
        self.norms += norm
        self.count += 1
        self.pooled_until = step
        return (leaps or not self.points or step - self.points[-1].step >= width) and self.flush(patience)

    def flush(self, patience: int) -> bool:
        """Make a point of the pooled readings, if there are any."""
        if not self.count:
            return False
        step, loss, norm = self.pooled_until, self.losses / self.count, self.norms / self.count
        self.losses, self.norms, self.count = 0.0, 0.0, 0
        span = min(patience, (step - (self.first_step or 0)) / 3)
        window = [point.loss for point in after(self.points, step - span, 4)] + [loss]
        level = median(window)
        self.points.append(LossPoint(step, loss, norm, level, abs(window[len(window) // 2] - level)))
        while len(self.points) > _MOST_POINTS or (
            len(self.points) > _FEWEST_POINTS and self.points[0].step < step - 4 * patience
        ):
            del self.points[0]
        return True

    def _leaps(self, loss: float) -> bool:
        if len(self.points) < 20 or (leap := loss - self.points[-1].loss) < 0.1 * abs(loss):
            return False
        return leap > 15 * median([abs(b.loss - a.loss) for a, b in pairwise(self.points[-20:])])

    def start_anew(self, step: float) -> None:
        """Keep the points after `step` alone, so that their level is the baseline from now on."""
        kept = after(self.points, step, 1)
        level = median_loss(kept)
        self.points = [point._replace(level=level) for point in kept]

    def rewind(self, step: int, coarse: Sequence[LossPoint]) -> None:
        """`coarse` points stand in where the checkpoint is older than most of this history."""
        self.points = list(until(self.points, step))
        if len(self.points) < _STAND_INS:
            older = until(coarse, self.points[0].step - 1 if self.points else step)
            self.points[:0] = older[-_STAND_INS:]
        self.losses, self.norms, self.count = 0.0, 0.0, 0
        if not self.points:
            self.first_step = None

"""A rise of the loss: when it began, and whether it heals or lasts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from campaign.guard.history import LossHistory, LossPoint, after, median_loss, noise, until

HORIZON = 3  # in patiences: how far back a baseline is sought, and how long a small rise is followed
_GRACE = 1.75  # in patiences: the longest wait for a spike that is healing
_ENOUGH_POINTS = 15  # points before a rise, below which its margin may have underrated the noise
_SECOND_READING = 0.7  # of the margin, which a climb must pass in a reading besides its highest
_SURE = 2.5  # times the noise as it is known by now, which a rise on little evidence has to pass


@dataclass
class Rise:
    """An excursion above the baseline. Its terms are fixed when it opens."""

    since: int  # the last step at the baseline
    base: float
    margin: float  # the height above `base` that matters
    loud: float | None  # the gradient norm that stands out
    age: int  # the steps that the guard had seen by then
    announced: bool = False
    returned: bool = False  # it is the one that was rolled back, and is given time to level off

    def trusted(self, points: Sequence[LossPoint], patience: int) -> int:
        """The last step before the onset."""
        calm, risen = until(points, self.since), after(points, self.since)
        step = self.since - self._unseen(points, patience) if risen else self.since
        for earlier, point in zip(calm[-2::-1], calm[::-1], strict=False):
            if not self.loud or point.norm < self.loud or point.step < self.since - 1.5 * patience:
                break
            step = min(step, earlier.step)  # the gradient norm often moves first
        return max(step, min(self.since, points[0].step))

    def _unseen(self, points: Sequence[LossPoint], patience: int) -> int:
        """For how many steps the rise may have gone on before it showed above the noise."""
        risen = after(points, self.since)
        first = next((point for point in risen if self.is_high(point)), risen[-1])
        foot = [point for point in until(risen, first.step - 1) if point.loss > self.base + self.margin / 4]
        gap = risen[0].step - self.since
        sparse = gap >= patience / 4
        lead = min(patience, self.age / 4)
        if len(foot) >= (1 if sparse else 2):
            return int(min(max(2 * (first.step - self.since), lead), 1.5 * patience))
        if first.loss - self.base < (max(point.loss for point in risen) - self.base) / 2:
            return int(lead if sparse else lead / 2)  # it went on growing
        return min(gap, patience) if sparse else 0

    def is_high(self, point: LossPoint) -> bool:
        return point.loss > self.base + self.margin

    def level(self, points: Sequence[LossPoint], patience: int) -> float:
        """The present height, of the median of the last few points."""
        risen = after(points, self.since) or points[-1:]
        recent = after(risen, points[-1].step - patience / 4 - 1)
        return median_loss(recent) - self.base

    def is_over(self, points: Sequence[LossPoint], patience: int) -> bool:
        """It has healed, or it has stayed so small that it is drift."""
        now, risen = points[-1].step, after(points, self.since)
        highs = [point for point in risen if self.is_high(point)]
        if now - self.since > HORIZON * patience and len(risen) >= 6:
            return not highs or not self.is_high(points[-1]) or highs[0].step < now - 2 * patience
        if highs and now - highs[-1].step <= patience / 2:  # it may yet come back
            return False
        return self.is_calm(points)

    def is_calm(self, points: Sequence[LossPoint]) -> bool:
        return max(points[-1].loss, median_loss(points[-3:])) < self.base + self.margin / 3

    def fault(self, points: Sequence[LossPoint], patience: int) -> str | None:
        """Why it is a divergence, once it is one: it lasts, climbs steadily or keeps spiking."""
        risen = after(points, self.since)
        if len(risen) < 3 or risen[-1].step - self.since < patience:
            return None
        now = self.base + self.level(points, patience)
        if self._may_be_chance(points, now):
            return None
        start = f"from {self.base:.4g} after step {self.since}"
        if self._lasts(points, patience):
            return f"The loss rose {start}, and is still {now:.4g} after {risen[-1].step - self.since} steps."
        if self._climbs(risen, now - self.base):
            return f"The loss has climbed steadily {start} to {now:.4g}."
        if self._recurs(risen, patience):
            return f"The loss has kept spiking {start}, up to {max(point.loss for point in risen):.4g}."
        return None

    def fault_at_end(self, history: LossHistory, patience: int) -> str | None:
        """No more steps will come, so a shorter rise counts, unless it was healing."""
        points = history.points
        risen = after(points, self.since)
        high = [point for point in risen if self.is_high(point)]
        if len(high) < 3 or not all(map(self.is_high, risen[-3:])):
            return None
        least = min(point.loss for point in risen[-3:])
        if least - self.base < _SURE * noise(points) or self._may_be_chance(points, least):
            return None
        length = points[-1].step - (history.first_step or 0)
        shown = after(risen, high[0].step - 1)
        if shown[-1].step - shown[0].step + 1 < min(patience / 2, length / 10) or self._heals(shown):
            return None
        return (
            f"The loss rose from {self.base:.4g} after step {self.since}, and ended at {points[-1].loss:.4g}."
        )

    def _may_be_chance(self, points: Sequence[LossPoint], loss: float) -> bool:
        """Whether the guard has seen too little of a noisy run to know that `loss` is unusual."""
        calm = until(points, self.since)
        if len(calm) >= _ENOUGH_POINTS:
            return False
        if loss - self.base < _SURE * noise(points):
            return True
        recent = [point.loss for point in calm[-6:]] or [self.base]
        if len(recent) >= 5 and recent == sorted(recent, reverse=True):
            return False
        lately = min(point.loss for point in points[-3:])
        return lately < max(recent) + (self.margin if len(recent) < 5 else 0) or len(points) < 9

    def _lasts(self, points: Sequence[LossPoint], patience: int) -> bool:
        now = points[-1].step
        window = after(points, now - patience - 1, 3)
        # A gradient norm that has risen too makes a smaller rise believable.
        loud = self.loud and sum(point.norm > self.loud for point in window) > 0.75 * len(window)
        line = self.base + self.margin * (0.6 if loud else 1)
        if window[0].step <= self.since or min(median_loss(part) for part in _parts(window, 4)) <= line:
            return False
        first = next(point for point in after(points, self.since) if point.loss > line)
        if now - first.step < patience:
            return False
        before = until(points, first.step - 1) or [first]
        return now - before[-1].step >= _GRACE * patience or not self._heals(window)

    def _heals(self, points: Sequence[LossPoint]) -> bool:
        first, second, third = (median_loss(part) - self.base for part in _parts(points, 3))
        return third < 0.9 * second and third < 0.8 * max(first, second)

    def _climbs(self, risen: Sequence[LossPoint], height: float) -> bool:
        first, second, third = (median_loss(part) - self.base for part in _parts(risen, 3))
        if len(risen) < 9 and second < 0.4 * self.margin:  # the last third may be one outlier
            return False
        if sorted(point.loss for point in risen)[-2] - self.base <= _SECOND_READING * self.margin:
            return False  # one noisy reading proves nothing
        stride = self.margin / 7
        return height > self.margin and first + stride < second < third - stride and height >= 0.95 * third

    def _recurs(self, risen: Sequence[LossPoint], patience: int) -> bool:
        if self.age < patience or not self.is_high(risen[-1]):
            return False
        first = next(point for point in risen if self.is_high(point))
        shown = after(risen, first.step - 1)
        if shown[-1].step - first.step < 1.4 * patience:
            return False
        high = [self.is_high(point) for point in shown]
        returns = sum(now and not before for before, now in pairwise(high))
        excess = sum(max(0.0, point.loss - self.base) for point in shown) / len(shown)
        return returns >= 2 and sum(high) >= max(3, 0.3 * len(high)) and excess > self.margin


def _parts(points: Sequence[LossPoint], count: int) -> list[Sequence[LossPoint]]:
    count = min(count, len(points))
    return [
        points[len(points) * index // count : len(points) * (index + 1) // count] for index in range(count)
    ]

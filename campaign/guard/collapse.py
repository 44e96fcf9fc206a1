"""A fall to zero that is not convergence: masked labels, leaked targets, a NaN that was logged as 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from campaign.guard.history import LossPoint, after, median_loss, until

_REMNANT = 0.05  # of the former loss, which counts as zero
_CONVERGED = 0.005  # below this, a loss may round to zero


@dataclass
class Collapse:
    """A fall to zero that is being followed. It is a fault if it lasts."""

    trusted: int  # the last step before it
    first: int  # the first step at zero
    base: float

    def holds(self, loss: float) -> bool:
        return abs(loss) <= 2 * _REMNANT * self.base

    def has_lasted(self, points: Sequence[LossPoint], steps: float) -> bool:
        return points[-1].step - self.first >= steps and len(after(points, self.first - 1)) >= 3

    @property
    def reason(self) -> str:
        return (
            f"The loss collapsed from {self.base:.4g} to about zero at step {self.first}, and stayed there."
        )


def find_collapse(points: Sequence[LossPoint], age: int, patience: int) -> Collapse | None:
    """The collapse that the newest point begins, if any."""
    return _sudden(points) or (_slide(points, patience) if age >= 5 * patience else None)


def _sudden(points: Sequence[LossPoint]) -> Collapse | None:
    """From a loss that was not on its way to zero. One point between may pool both levels."""
    if len(points) < 6:
        return None
    now, before = points[-1], points[-12:-2]
    base = median_loss(before[len(before) // 2 :])
    if base < _CONVERGED or abs(now.loss) > _REMNANT * base:
        return None
    earlier = median_loss(before[: len(before) // 2])
    heading = base - (earlier - base)  # where the trend leads in as many points again
    if heading < 0.3 * base or min(point.loss for point in before) < 2 * _REMNANT * base:
        return None
    unsteady = max(point.loss for point in before) > 3 * min(point.loss for point in before)
    if unsteady and abs(now.loss) > _REMNANT**2 * base:  # an easy batch can be twenty times lower
        return None
    trusted = points[-2]
    if trusted.loss < 0.8 * base:  # it took several points to fall, and began before it showed
        trusted = next((a for a, b in reversed(list(pairwise(before))) if b.loss >= 0.8 * base), before[0])
    return Collapse(trusted.step, now.step, base)


def _slide(points: Sequence[LossPoint], patience: int) -> Collapse | None:
    """Within a short while, from a long plateau."""
    now = points[-1]
    plateau = until(points, now.step - 1.5 * patience)[-60:]
    if len(plateau) < 5 or plateau[-1].level < 100 * _CONVERGED:
        return None
    base = plateau[-1].level
    if (
        abs(now.loss) > _REMNANT * base
        or after(plateau, plateau[-1].step - patience, 2)[0].level > 1.1 * base
    ):
        return None
    return Collapse(plateau[-1].step, now.step, base)

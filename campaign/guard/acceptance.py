"""When a lasting rise is the run's own, as at a change of data mixture, and no divergence.

A rise that a rollback does not cure comes from the data or the program. If it is moderate and levels off,
more rollbacks would only lose the same steps again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from campaign.guard.history import LossPoint, after, median_loss, until
from campaign.guard.rise import Rise

MODERATE = 2  # times the loss before the rise
LONGEST_CLIMB = 10  # in patiences: how long a rise that has come back may take to level off


@dataclass(frozen=True)
class RolledBackRise:
    """The rise that caused the last rollback."""

    since: int
    base: float
    loss: float  # the level that it had reached
    resumed_from: int = 0  # the checkpoint that the run went back to

    def has_returned(self, rise: Rise, points: Sequence[LossPoint], patience: int) -> bool:
        """Whether `rise` began at the same place and has reached the same level."""
        early = until(after(points, self.resumed_from), self.since)
        if early and all(map(rise.is_high, early)):
            return False  # it was high from the moment that it resumed, so the checkpoint is at fault
        loss = rise.base + rise.level(points, patience)
        tolerance = max(0.25 * (self.loss - self.base), rise.margin / 2)
        return abs(rise.since - self.since) <= patience and abs(loss - self.loss) <= tolerance


def is_moderate(loss: float, base: float) -> bool:
    return loss - base <= (MODERATE - 1) * abs(base)


def upper_level(rise: Rise, points: Sequence[LossPoint], patience: int) -> float:
    """The loss that a fifth of the latest points reach. Repeated spikes may leave the median low."""
    losses = sorted(
        point.loss for point in after(after(points, rise.since), points[-1].step - patience / 2, 3)
    )
    return losses[len(losses) * 4 // 5] if losses else rise.base


def has_levelled_off(rise: Rise, points: Sequence[LossPoint], patience: int) -> bool:
    recent = after(after(points, rise.since), points[-1].step - patience, 3)
    third = max(1, len(recent) // 3)
    return median_loss(recent[-third:]) - median_loss(recent[:third]) < rise.margin / 7

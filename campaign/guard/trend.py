"""The long view: medians of whole stretches of the run, for changes too slow for the recent past to show."""

from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from campaign.guard.history import (
    UNUSUAL_NORM,
    LossHistory,
    LossPoint,
    after,
    median_loss,
    noise,
    unusual_norm,
)
from campaign.guard.verdict import GuardVerdict
from campaign.spec.stage import GuardSettings

_KEPT = 50
_LEAST_ERROR = 0.3  # of a median, in units of the noise, since neighbouring points are not independent
_FEWEST_POINTS = 7
_RUNAWAY = 5  # times `rise`, at which drift is no longer only warned of


class Stretch(NamedTuple):
    """The median of about `patience` steps."""

    step: int  # its last
    loss: float
    error: float  # of `loss`
    loud: float  # the gradient norm that would stand out, or zero


@dataclass
class Trend:
    """Compares the latest stretches with the run's best, and warns of drift or rolls it back."""

    stretches: list[Stretch] = field(default_factory=list)
    best: Stretch | None = None
    near_best: int = 0  # the last step known to have been close to it
    warned: float = 0.0  # the height at the last warning

    def add(self, history: LossHistory, patience: int) -> bool:
        """Whether the newest point completed a stretch."""
        start = self.stretches[-1].step if self.stretches else history.points[0].step
        if history.points[-1].step - start < patience:
            return False
        points = after(history.points, start)
        if len(points) < _FEWEST_POINTS:
            return False
        error = noise(history.points) * max(_LEAST_ERROR, 1.25 / len(points) ** 0.5)
        loud = unusual_norm(points)
        stretch = Stretch(points[-1].step, median_loss(points), error, loud if loud < float("inf") else 0.0)
        self.stretches = [*self.stretches[1 - _KEPT :], stretch]
        if len(self.stretches) >= 3:  # the middle one of three, so that a passing dip sets no record
            typical = sorted(self.stretches[-3:], key=lambda each: each.loss)[1]
            if self.best is None or typical.loss < self.best.loss:
                self.best = typical
        return True

    def drift(self, settings: GuardSettings, negligible: float, floor: float) -> GuardVerdict | None:
        if self.best is None or len(self.stretches) < 2:
            return None
        best, last = self.best, self.stretches[-1]
        height = min(last.loss, self.stretches[-2].loss) - best.loss
        unsure = max(settings.sigmas * (best.error + last.error), negligible)
        notable = max(settings.drift * abs(best.loss), unsure)
        if last.loss - best.loss < notable / 2:
            self.near_best, self.warned = self.stretches[-2].step, 0.0
        change = f"from {best.loss:.4g} near step {best.step} to {last.loss:.4g}"
        runaway = max(_RUNAWAY * settings.rise * abs(best.loss), _RUNAWAY * unsure)
        if height > runaway and last.loss > floor + notable:
            return GuardVerdict(last.step, "rollback", self.near_best, f"The loss has crept up {change}.")
        if height <= self.warned + notable:
            return None
        self.warned = height
        return GuardVerdict(last.step, "warn", None, f"The loss has drifted up {change}.")

    def high_gradients(self) -> GuardVerdict | None:
        """Said once, when two stretches in a row stand out from those before."""
        norms = [stretch.loud for stretch in self.stretches if stretch.loud]
        if len(norms) < 5 or not self.stretches[-1].loud:
            return None
        usual = median(norms[-12:-2])
        if min(norms[-2:]) < 10 * usual or norms[-3] >= 10 * usual:
            return None
        reason = f"The gradient norm has stayed at {norms[-1] / usual:.0f} times its usual size."
        return GuardVerdict(self.stretches[-1].step, "warn", None, reason)

    def as_points(self) -> list[LossPoint]:
        return [
            LossPoint(step, loss, loud / UNUSUAL_NORM, loss, error / _LEAST_ERROR)
            for step, loss, error, loud in self.stretches
        ]

    def rewind(self, step: int) -> None:
        self.stretches = [stretch for stretch in self.stretches if stretch.step <= step]
        self.near_best = min(self.near_best, step)
        if self.best and self.best.step > step:
            self.best, self.warned = None, 0.0

"""A simulated trainer: it starts, trains and saves until it is done, is asked to leave, or fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from campaign.forecast.assumptions import Assumptions

# Advice changes slowly, so it is asked for again only after this share of the attempt so far.
ADVICE_HOLDS = 0.1


@dataclass(frozen=True)
class AttemptBounds:
    """Seconds from the launch."""

    work: float  # of training that is left
    asked: float  # to save and leave
    killed: float
    failure: float


@dataclass
class TimeSpent:
    """Where one attempt's time went."""

    ending: Literal["done", "walltime", "failure"] = "walltime"
    starting: float = 0
    kept: float = 0
    saving: float = 0
    unsaved: float = 0
    in_save: bool = False  # it was cut short in one

    @property
    def seconds(self) -> float:
        return self.starting + self.kept + self.saving + self.unsaved


def train(bounds: AttemptBounds, given: Assumptions, advice: Callable[[float], float]) -> TimeSpent:
    """`advice` gives the interval, so many seconds into the attempt."""
    cut = min(bounds.failure, bounds.killed)
    # It leaves at its first save after `asked`, and makes one for that at `ordered`.
    asked = math.inf if given.trainer.when_asked == "ignores" else bounds.asked
    ordered = asked if given.trainer.when_asked == "saves" else math.inf
    spent = TimeSpent(starting=min(given.restart, asked, cut))
    if cut <= min(given.restart, asked):
        return _cut_short(spent, bounds)
    while (now := spent.seconds) < asked:
        interval, left = advice(now if given.trainer.interval == "live" else 0), bounds.work - spent.kept
        cycle = interval + given.save
        whole = math.ceil(min((min(asked, cut) - now) / cycle, left / interval)) - 1
        cycles = max(1, min(whole, int(ADVICE_HOLDS * now / cycle)))
        training = min(interval, left, ordered - now)
        if cycles == 1 and now + training + given.save > cut:
            spent.unsaved = min(training, cut - now)
            spent.saving += cut - now - spent.unsaved
            spent.in_save = now + training < cut
            return _cut_short(spent, bounds)
        spent.kept += cycles * training
        spent.saving += cycles * given.save
        if training == left:
            spent.ending = "done"
        if training < interval or spent.ending == "done":
            break
    return spent


def _cut_short(spent: TimeSpent, bounds: AttemptBounds) -> TimeSpent:
    spent.ending = "failure" if bounds.failure < bounds.killed else "walltime"
    return spent

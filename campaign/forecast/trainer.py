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

    @property
    def seconds(self) -> float:
        return self.starting + self.kept + self.saving + self.unsaved


def train(bounds: AttemptBounds, given: Assumptions, advice: Callable[[float], float]) -> TimeSpent:
    """`advice` gives the interval, so many seconds into the attempt."""
    cut = min(bounds.failure, bounds.killed)
    spent = TimeSpent(starting=min(given.restart, bounds.asked, cut))
    if cut <= min(given.restart, bounds.asked):
        return _cut_short(spent, bounds)
    while (now := spent.seconds) < bounds.asked:
        interval, left = advice(now if given.follows_live else 0), bounds.work - spent.kept
        cycle = interval + given.save
        whole = math.ceil(min((min(bounds.asked, cut) - now) / cycle, left / interval)) - 1
        cycles = max(1, min(whole, int(ADVICE_HOLDS * now / cycle)))
        training = min(interval, left, bounds.asked - now)
        if cycles == 1 and now + training + given.save > cut:
            spent.unsaved = min(training, cut - now)
            spent.saving += cut - now - spent.unsaved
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

"""A simulated trainer: it starts, trains and saves until it is done, is asked to leave, or fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from campaign.forecast.assumptions import Assumptions

# Advice changes slowly, so it is asked for again only after this share of the attempt so far.
ADVICE_HOLDS = 0.1


@dataclass(frozen=True)
class Bounds:
    """Seconds from the launch."""

    work: float  # of training that is left
    asked: float  # to save and leave
    killed: float
    failure: float


@dataclass
class Stint:
    """Where one attempt's time went."""

    ending: Literal["done", "walltime", "failure"] = "walltime"
    starting: float = 0
    kept: float = 0
    saving: float = 0
    unsaved: float = 0

    @property
    def seconds(self) -> float:
        return self.starting + self.kept + self.saving + self.unsaved


def train(bounds: Bounds, given: Assumptions, advice: Callable[[float], float]) -> Stint:
    """`advice` gives the interval, so many seconds into the attempt."""
    cut = min(bounds.failure, bounds.killed)
    stint = Stint(starting=min(given.restart, bounds.asked, cut))
    if cut <= min(given.restart, bounds.asked):
        return _cut_short(stint, bounds)
    while (now := stint.seconds) < bounds.asked:
        interval, left = advice(now if given.follows_live else 0), bounds.work - stint.kept
        cycle = interval + given.save
        whole = math.ceil(min((min(bounds.asked, cut) - now) / cycle, left / interval)) - 1
        cycles = max(1, min(whole, int(ADVICE_HOLDS * now / cycle)))
        training = min(interval, left, bounds.asked - now)
        if cycles == 1 and now + training + given.save > cut:
            stint.unsaved = min(training, cut - now)
            stint.saving += cut - now - stint.unsaved
            return _cut_short(stint, bounds)
        stint.kept += cycles * training
        stint.saving += cycles * given.save
        if training == left:
            stint.ending = "done"
        if training < interval or stint.ending == "done":
            break
    return stint


def _cut_short(stint: Stint, bounds: Bounds) -> Stint:
    stint.ending = "failure" if bounds.failure < bounds.killed else "walltime"
    return stint

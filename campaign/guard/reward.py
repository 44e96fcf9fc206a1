"""The reward of an RL run. Its loss may rise with it, as a value loss does when the returns grow."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

_POINTS_PER_PATIENCE = 8
_KEPT = 48
_AVERAGED = 3  # points in each of the means that are compared
_SIGNIFICANT = 2.5  # standard errors
_MOST_WITH_A_GAIN = 10  # times the level before the rise, above which no reward excuses the loss
_MOST_IN_DOUBT = 2  # the same, where the reward is too noisy to show a gain


@dataclass
class RewardHistory:
    """Means of the reward over short stretches of steps."""

    steps: list[int] = field(default_factory=list)  # the first of each stretch
    means: list[float] = field(default_factory=list)
    count: int = 0  # readings in the last stretch
    opening: float | None = None  # the reward at the start of the run

    def add(self, step: int, reward: float, patience: int) -> None:
        if not self.count or step - self.steps[-1] >= patience / _POINTS_PER_PATIENCE:
            self.steps, self.means = [*self.steps[1 - _KEPT :], step], [*self.means[1 - _KEPT :], 0.0]
            self.count = 0
        self.count += 1
        self.means[-1] += (reward - self.means[-1]) / self.count
        if self.opening is None and len(self.means) > _AVERAGED:
            self.opening = fmean(self.means[:_AVERAGED])

    def excuses(self, onset: int, times: float) -> bool:
        """Whether a loss that has grown by `times` since the step `onset` is that of a run that learns.

        It is if the reward has held up since then, and stands higher than at the start.
        """
        if len(self.means) < 2:
            return False
        earlier = [mean for step, mean in zip(self.steps, self.means, strict=True) if step <= onset]
        before = fmean(earlier[-_AVERAGED:] or self.means[:1])
        now = fmean(self.means[1:][-_AVERAGED:])
        jitter = sorted(abs(b - a) for a, b in pairwise(self.means))[(len(self.means) - 1) // 2]
        doubt = _SIGNIFICANT * jitter / 0.6745 / math.sqrt(_AVERAGED)
        if now < before - doubt:
            return False
        gain = now - min(before, before if self.opening is None else self.opening)
        if gain > doubt:
            return times <= _MOST_WITH_A_GAIN
        return gain > -doubt and times <= _MOST_IN_DOUBT

    def rewind(self, step: int) -> None:
        kept = sum(first <= step for first in self.steps)
        self.steps, self.means, self.count = self.steps[:kept], self.means[:kept], 0

"""Notices a reward that has fallen far below its best and stays there. That is warned of, never rolled back.

Readings are averaged in bins, and the level is the median of the last few bins. Short bins see a plain
collapse soon, and long ones see it through more noise.
"""

import contextlib
import math
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

_VERSION = 1
_BIN_SIZES = (5, 40)  # readings
_WINDOW = 4  # bins
_KEPT = 100  # bins
_SIGMAS = 7  # the least fall, in units of a bin's noise
_FALL = 0.5  # the least fall, as a share of the reward's size
_FALL_WITH_ALL_GAIN = 0.25  # the same, where all that training had gained is lost
_LARGEST = 1e30  # keeps sums finite


@dataclass
class _Bins:
    size: int
    steps: list[int] = field(default_factory=list)  # the last of each bin
    means: list[float] = field(default_factory=list)
    variances: list[float] = field(default_factory=list)  # of each mean, by the scatter within its bin
    pending: list[float] = field(default_factory=list)
    opening: float | None = None  # the first level
    best: float = 0
    best_step: int | None = None
    collapsed_at: int | None = None
    reason: str = ""

    def add(self, step: int, reward: float) -> None:
        self.pending.append(reward)
        if len(self.pending) < self.size:
            return
        mean = fmean(self.pending)
        variance = fmean((each - mean) ** 2 for each in self.pending) / (self.size - 1)
        self.steps, self.means = [*self.steps[1 - _KEPT :], step], [*self.means[1 - _KEPT :], mean]
        self.variances, self.pending = [*self.variances[1 - _KEPT :], variance], []
        if len(self.means) >= _WINDOW:
            self._judge(step, median(self.means[-_WINDOW:]))

    def _judge(self, step: int, level: float) -> None:
        if self.opening is None:
            self.opening = self.means[0]
        held = sorted(self.means[-_WINDOW:])[1]  # so that two outliers make no best
        if self.best_step is None or held > self.best:
            self.best, self.best_step = held, step
        size, gain = max(abs(self.best), abs(self.opening)), self.best - self.opening
        least = min(_FALL * size, max(_FALL_WITH_ALL_GAIN * size, gain) if gain > 0.1 * size else math.inf)
        fall = self.best - level
        if self.collapsed_at is not None:
            if self.best - min(self.means[-_WINDOW:]) < least / 2:
                self.collapsed_at, self.reason = None, ""
        elif self._stays_below(self.best - least) and fall > _SIGMAS * self._noise():
            self.collapsed_at = step
            self.reason = (
                f"The reward has collapsed from {self.best:.3g} at step {self.best_step} to {level:.3g} at "
                f"step {step}. Training goes on; `campaign rollback` returns to an earlier checkpoint."
            )

    def _stays_below(self, level: float) -> bool:
        return len(self.means) >= 2 * _WINDOW and max(self.means[-_WINDOW:]) < level

    def _noise(self) -> float:
        """That of one bin: by the scatter within bins, or by the falls between them if the reward wanders.

        Rises are left out as they may be learning, and the largest falls as they may be the collapse itself.
        """
        estimates = [fmean(self.variances)]
        for lag in (1, 2):
            pairs = zip(self.means, self.means[lag:], strict=False)
            falls = sorted(max(0, old - new) ** 2 for old, new in pairs)
            estimates.append(fmean(falls[: -lag - 1]))
        return math.sqrt(max(estimates))

    def rewind(self, step: int) -> None:
        kept = sum(last <= step for last in self.steps)
        self.steps, self.means, self.variances = self.steps[:kept], self.means[:kept], self.variances[:kept]
        self.pending = self.pending if self.steps and self.steps[-1] <= step else []
        if self.collapsed_at is not None and self.collapsed_at > step:
            self.collapsed_at, self.reason = None, ""
        if self.best_step is not None and self.best_step > step:
            self.best_step, self.opening = None, self.opening if kept else None


class RewardWatch:
    """Takes one reward for each step. With no memory that it can read, it starts afresh."""

    def __init__(self, memory: Any, resumed_from: int) -> None:
        self._scales = [_Bins(size) for size in _BIN_SIZES]
        self._step: int | None = None
        with contextlib.suppress(KeyError, TypeError):
            if memory["version"] == _VERSION:
                scales = [_Bins(**stored) for stored in memory["scales"]]
                for bins in scales:
                    bins.rewind(resumed_from)
                self._scales = scales

    def observe(self, step: int, reward: float) -> None:
        if step != self._step and abs(reward) < _LARGEST:
            self._step = step
            for bins in self._scales:
                bins.add(step, reward)

    @property
    def has_readings(self) -> bool:
        return self._step is not None

    @property
    def collapse(self) -> str:
        """A sentence for the user while the reward is down, and otherwise nothing."""
        return next((bins.reason for bins in self._scales if bins.reason), "")

    def snapshot(self) -> dict[str, Any]:
        return {"version": _VERSION, "scales": [asdict(bins) for bins in self._scales]}

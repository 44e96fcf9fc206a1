"""Which of the steps that a stage has logged were kept, and its metrics' last values among those."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from campaign.journal.columns import AttemptSeries, Series
from campaign.journal.history import AttemptRecord, History
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion


class KeptSteps(NamedTuple):
    """An attempt began after the step `start`. What it did after `limit` was rolled back or done again."""

    attempt: int
    start: int
    limit: float


def kept_steps(version: StageVersion, history: History) -> list[KeptSteps]:
    """Oldest first. A running attempt is left out until its first step, which shows where it has resumed."""
    rollbacks, found, limit = history.generation(version).rollbacks, [], math.inf
    for attempt in reversed(history.attempts(version)):
        limit = min([limit, *(old.event.to_step for old in rollbacks if old.attempt == attempt.number)])
        if has_trained(attempt) or attempt.ended is not None:
            start = attempt.resumed_from
            if start is None:  # a trainer may resume from checkpoints that we do not see
                start = (attempt.first_step or 0) - 1
            found.append(KeptSteps(attempt.number, start, limit))
            limit = min(limit, start) if has_trained(attempt) else limit
    return found[::-1]


def has_trained(attempt: AttemptRecord) -> bool:
    """Whether it has replaced the steps after its start.

    One that finishes with no step and no checkpoint of ours has resumed by itself, and only had to export.
    """
    has_steps = attempt.first_step is not None or attempt.step is not None
    has_finished_from_save = attempt.action == "finish" and attempt.resumed_from is not None
    return has_steps or attempt.progressed or has_finished_from_save


class LastValues:
    """Each metric's last kept step and value. It takes a stage's series in the order of their attempts."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[int, float]] = {}
        self._attempts: dict[str, int] = {}

    def take(self, series: Series, attempt: int, limit: float) -> None:
        name, steps = series.name, series.steps
        if steps[-1] > limit and min(steps) > limit:
            return
        row = next(row for row in reversed(range(len(steps))) if steps[row] <= limit)
        was_cut = row < len(steps) - 1 and self._attempts.get(name) == attempt
        if not was_cut or steps[row] >= self.by_name[name][0]:
            self.by_name[name], self._attempts[name] = (int(steps[row]), float(series.values[row])), attempt


def read_series(run: RunDir, stage: str, attempt: int, start: int) -> Iterator[Series]:
    return AttemptSeries(run.curve(stage, attempt), run.metrics(stage, attempt), max(0, start)).read()


def last_kept_values(run: RunDir, version: StageVersion, history: History) -> dict[str, float]:
    """By name, with `loss` and `grad_norm`. A value may be NaN or infinite."""
    last = LastValues()
    for attempt, start, limit in kept_steps(version, history):
        for series in read_series(run, version.stage.name, attempt, start):
            last.take(series, attempt, limit)
    return {name: value for name, (_, value) in last.by_name.items()}

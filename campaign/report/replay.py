"""What the guard would have done with a past run."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from statistics import median
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.guard.named import NamedLosses
from campaign.guard.numbering import CommonSteps
from campaign.guard.verdict import GuardVerdict
from campaign.report.curves import Curve
from campaign.spec.stage import GuardSettings

_LEVEL = 9  # readings whose median is the level of the loss


class _Row(NamedTuple):
    step: int
    loss: float | None
    grad_norm: float | None
    reward: float | None
    name: str


def replay_curve(curve: Curve, settings: GuardSettings) -> Record:
    """The report that `campaign replay --json` prints."""
    details = curve.details or repeat((None, ""))
    rows = [_Row(*values, *more) for values, more in zip(curve.readings, details, strict=False)]
    if curve.column is None:
        steps = CommonSteps()
        readings = [row._replace(step=steps.take(row.name, row.step)) for row in rows]
    else:
        readings = _in_order(rows)
    return {
        "verdicts": [
            {"step": each.step, "action": each.action, "to_step": each.to_step, "reason": each.reason}
            for each in _verdicts(readings, settings)
        ],
        "readings": sum(row.loss is not None or row.grad_norm is not None for row in readings),
        "first_step": readings[0][0],
        "last_step": readings[-1][0],
        "column": curve.column,
        "numbered": curve.numbered,
    }


def _in_order(readings: list[_Row]) -> list[_Row]:
    """A table may be sorted by something else. Long rising stretches are restarts, and keep their order."""
    steps = [row.step for row in readings]
    falls = sum(after < before for before, after in pairwise(steps))
    return sorted(readings, key=lambda reading: reading[0]) if falls > len(set(steps)) / 10 else readings


def _verdicts(readings: Sequence[_Row], settings: GuardSettings) -> Iterator[GuardVerdict]:
    guard, index = NamedLosses(settings), 0
    while index < len(readings):
        verdict = guard.observe(*readings[index])
        index += 1
        if verdict:
            yield verdict
        if verdict and verdict.to_step is not None:
            index = _end_of_episode(readings, index, verdict.to_step, settings)
            if index < len(readings):
                guard.rewind(min(verdict.to_step, readings[index][0] - 1))
    if verdict := guard.finish():
        yield verdict


def _end_of_episode(readings: Sequence[_Row], start: int, trusted: int, settings: GuardSettings) -> int:
    """The recorded run was not rolled back. Find where it restarted, or came back to its old level."""
    diverged = readings[start - 1].name
    before: list[float] = []
    for index in range(start - 1, -1, -1):
        step, loss, _, _, name = readings[index]
        if name == diverged and step <= trusted and loss is not None and math.isfinite(loss):
            before.append(loss)
        if len(before) == 5 * _LEVEL:
            break
    level = median(before[:_LEVEL] or [math.nan])
    band = max(settings.rise / 2 * abs(level), 2 * median([abs(loss - level) for loss in before] or [0]))
    recent: deque[bool] = deque(maxlen=_LEVEL)
    calm_since = None
    for index in range(start, len(readings)):
        step, loss, norm, _, name = readings[index]
        if (
            step < readings[index - 1][0]
            and step <= trusted + 1 + settings.patience
            and _is_finite(loss, norm)
        ):
            return index
        if loss is None or name != diverged:
            continue
        recent.append(
            _is_finite(loss, norm) and not (loss > level + band or loss < level - band - abs(level) / 2)
        )
        if not _is_finite(loss, norm) or sum(recent) < 0.6 * len(recent):
            calm_since = None
        elif calm_since is None:
            calm_since = step
        elif step - calm_since >= settings.patience:
            return index
    return len(readings)


def _is_finite(*values: float | None) -> bool:
    return all(value is None or math.isfinite(value) for value in values)

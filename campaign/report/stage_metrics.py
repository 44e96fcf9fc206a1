"""A stage's metrics as the report gives them: thinned curves for each attempt, and the last kept values."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.journal.history import AttemptRecord
from campaign.journal.kept_metrics import LastValues, read_series
from campaign.journal.layout import RunDir
from campaign.journal.metric_names import is_leading, is_validation_loss, reward_name
from campaign.report.page.thinning import COLUMNS, ThinnedCurve

MOST_CURVES = 64  # of a stage; further metrics have only their last value
_SMALL_COLUMNS = 200  # for all but the leading metrics


class StageMetrics(NamedTuple):
    by_name: dict[str, Record]  # the leading ones first
    by_attempt: dict[int, Record]


def read_metrics(
    run: RunDir, stage: str, attempts: Sequence[AttemptRecord], limits: Mapping[int, float]
) -> StageMetrics:
    """`limits` has, for each attempt, the step above which its work was lost."""
    curves, last, names = {"loss": ThinnedCurve()}, LastValues(), dict[str, None]()
    for attempt in attempts:
        number, limit = attempt.number, limits[attempt.number]
        for series in read_series(run, stage, number, attempt.resumed_from or 0):
            name = series.name
            if name not in names:
                names[name], leads = None, is_leading(name)
                if len(curves) < (2 * MOST_CURVES if leads else MOST_CURVES):
                    curves[name] = ThinnedCurve(COLUMNS if leads and name != "grad_norm" else _SMALL_COLUMNS)
            if name in curves:
                curves[name].take(number, limit, series.steps, series.values)
            last.take(series, number, limit)
    reward = reward_name(names)
    ordered = sorted(names, key=lambda name: (name != reward, name != "loss", not is_validation_loss(name)))
    return StageMetrics(
        {name: _last(last.by_name.get(name)) for name in ordered},
        {attempt.number: _curves_of(attempt.number, curves) for attempt in attempts},
    )


def _last(found: tuple[int, float] | None) -> Record:
    step, value = found or (None, math.nan)
    return {"step": step, "last": value if math.isfinite(value) else None}


def _curves_of(attempt: int, curves: Mapping[str, ThinnedCurve]) -> Record:
    thinned = {name: curve.of_attempt(attempt) for name, curve in curves.items()}
    loss = thinned.pop("loss")
    return {"curve": loss, "metrics": {name: each for name, each in thinned.items() if each["logged"]}}

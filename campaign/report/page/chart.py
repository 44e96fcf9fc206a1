"""The geometry of a stage's loss chart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.report.page.axes import LARGEST, Pin, Scale, Tick, pins

LOGARITHMIC_FROM = 30  # times between the lowest loss and the highest, where a spike would flatten the rest


class Line(NamedTuple):
    attempt: int
    part: str
    path: str


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    not_finite: list[tuple[float, int]]  # place and step
    pins: list[Pin]
    steps: list[Tick]
    losses: list[Tick]
    logarithmic: bool
    last: float | None


def loss_chart(stage: Record) -> Chart | None:
    """None for a stage that has not logged a curve, such as an evaluation with its one loss."""
    attempts = [attempt for attempt in stage["attempts"] if attempt["curve"]]
    points = [point for attempt in attempts for point in attempt["curve"]["points"]]
    broken = [step for attempt in attempts for step in attempt["curve"]["not_finite"]]
    if len(points) < 2 and not broken:
        return None
    incidents = [each for each in stage["incidents"] if each["generation"] == stage["generation"]]
    starts = {attempt["number"]: attempt["resumed_from"] or 0 for attempt in attempts}
    marked = [(each["step"] or starts.get(each.get("attempt"), 0), each) for each in incidents]
    steps = [*(step for step, _ in points), *broken, *(step for step, _ in marked), *starts.values()]
    across, up = Scale(min(steps), max(steps)), _loss_scale([loss for _, loss in points])
    return Chart(
        lines=[line for attempt in attempts for line in _lines(attempt, across, up)],
        not_finite=list({across.place(step): step for step in broken}.items()),
        pins=pins((across.place(step), each) for step, each in marked),
        steps=across.ticks(whole=True),
        losses=up.ticks() if points else [],
        logarithmic=up.logarithmic,
        last=points[-1][1] if points else None,
    )


def _loss_scale(losses: Sequence[float]) -> Scale:
    low, high = (max(-LARGEST, min(LARGEST, end(losses, default=0.0))) for end in (min, max))
    if low > 1 / LARGEST and high > LOGARITHMIC_FROM * low:
        margin = math.exp(min(10, 0.04 * (math.log(high) - math.log(low))))
        return Scale(low / margin, high * margin, logarithmic=True)
    margin = max(0.04 * (high - low), 1e-4 * abs(high)) or 1
    return Scale(low - margin, high + margin)


def _lines(attempt: Record, across: Scale, up: Scale) -> Iterator[Line]:
    points, limit = attempt["curve"]["points"], attempt["kept_to"]
    kept = [point for point in points if limit is None or point[0] <= limit]
    lost = points[len(kept) :]
    redone = kept[-1:] + lost if lost else []  # joined to the last point that was kept
    for part, run in (("useful", kept), ("redone", redone)):
        if run:
            corners = " ".join(f"{across.place(x):g},{100 - up.place(y):.4g}" for x, y in run)
            yield Line(attempt["number"], part, f"M{corners}h0")  # the last stroke shows a lone point

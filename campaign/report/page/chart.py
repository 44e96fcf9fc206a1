"""The geometry of the charts: one metric of a stage, or of several stages on shared axes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.journal.metric_names import is_leading
from campaign.report.page.axes import LARGEST, Pin, Scale, Tick, pins

LOGARITHMIC_FROM = 30  # times between the lowest value and the highest, where a spike would flatten the rest
COLOURS = 10  # in the style sheet; further stages repeat them with dashes

Points = Sequence[Sequence[float]]


class Line(NamedTuple):
    title: str
    style: str
    path: str


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[Line]
    not_finite: list[tuple[float, int]]  # place and step
    pins: list[Pin]
    steps: list[Tick]
    values: list[Tick]
    logarithmic: bool
    last: float | None = None


@dataclass(frozen=True)
class ChartGroup:
    """The charts of a stage, or of a family of stages. The first of `leading` is the one to judge it by."""

    leading: list[Chart]
    others: list[Chart]
    undrawn: dict[str, Record]  # metrics with one value, or past the number that is drawn
    members: dict[str, str]  # of a family, each with the style of its lines


def _curves(stage: Record, metric: str) -> list[tuple[Record, Record]]:
    """Each attempt that has logged the metric, and its curve."""
    found = (
        (attempt, attempt["curve"] if metric == "loss" else attempt["metrics"].get(metric))
        for attempt in stage["attempts"]
    )
    return [(attempt, curve) for attempt, curve in found if curve]


def _is_kept(step: float, attempt: Record) -> bool:
    return attempt["kept_to"] is None or step <= attempt["kept_to"]


def _group(charts: list[Chart], undrawn: dict[str, Record], members: dict[str, str]) -> ChartGroup:
    leading = [each for each in charts if is_leading(each.metric) and each.metric != "grad_norm"]
    leading = leading or charts[:1]
    return ChartGroup(leading, [each for each in charts if each not in leading], undrawn, members)


def stage_charts(stage: Record) -> ChartGroup | None:
    """None for a stage that has logged no metric."""
    charts = {metric: chart for metric in stage["metrics"] if (chart := _stage_chart(stage, metric))}
    undrawn = {metric: last for metric, last in stage["metrics"].items() if metric not in charts}
    return _group(list(charts.values()), undrawn, {}) if stage["metrics"] else None


def _stage_chart(stage: Record, metric: str) -> Chart | None:
    """None where there is no curve, as for an evaluation with its one loss."""
    curves = _curves(stage, metric)
    points = [point for _, curve in curves for point in curve["points"]]
    broken = [step for _, curve in curves for step in curve["not_finite"]]
    if len({step for step, _ in points}) < 2 and not broken:
        return None
    incidents = [each for each in stage["incidents"] if each["generation"] == stage["generation"]]
    starts = {each["number"]: each["resumed_from"] or 0 for each in stage["attempts"] if each["curve"]}
    marked = [(each["step"] or starts.get(each.get("attempt"), 0), each) for each in incidents]
    steps = [*(step for step, _ in points), *broken, *(step for step, _ in marked), *starts.values()]
    across, up = Scale(min(steps), max(steps)), _value_scale(metric, points)
    return Chart(
        metric,
        lines=list(_attempt_lines(curves, across, up)),
        not_finite=list({across.place(step): step for step in broken}.items()),
        pins=pins((across.place(step), each) for step, each in marked) if is_leading(metric) else [],
        steps=across.ticks(whole=True),
        values=up.ticks() if points else [],
        logarithmic=up.logarithmic,
        last=stage["metrics"][metric]["last"],
    )


def _attempt_lines(curves: list[tuple[Record, Record]], across: Scale, up: Scale) -> Iterator[Line]:
    """Each line begins at the last point that was kept before it."""
    before: Points = []
    for attempt, curve in curves:
        title, points = f"Attempt {attempt['number']}", curve["points"]
        kept = [point for point in points if _is_kept(point[0], attempt)]
        for style, run in (("useful", kept), ("redone", points[len(kept) :])):
            if run:
                joined = [*(point for point in before if point[0] < run[0][0]), *run]
                yield Line(title, style, _path(joined, across, up))
            before = kept[-1:] or before


def families(stages: Mapping[str, Record]) -> dict[str, list[str]]:
    """Stages that are worth comparing: a sweep's variants, and a stage with the branches that are like it."""
    found = defaultdict(list)
    for name, stage in stages.items():
        if stage["metrics"]:
            found[stage["family"]].append(name)
    return {family: names for family, names in found.items() if len(names) > 1}


def family_charts(stages: Mapping[str, Record]) -> ChartGroup | None:
    """Only kept steps are drawn. None unless two of the stages have a curve of one metric."""
    styles = {name: f"c{n % COLOURS} d{n // COLOURS % 3}" for n, name in enumerate(stages)}
    metrics = dict.fromkeys(metric for stage in stages.values() for metric in stage["metrics"])
    charts = [chart for metric in metrics if (chart := _family_chart(stages, metric, styles))]
    return _group(charts, {}, styles) if charts else None


def _family_chart(stages: Mapping[str, Record], metric: str, styles: Mapping[str, str]) -> Chart | None:
    kept, broken = {}, []
    for name, stage in stages.items():
        curves = _curves(stage, metric)
        if points := [p for attempt, curve in curves for p in curve["points"] if _is_kept(p[0], attempt)]:
            kept[name] = points
        broken += [s for attempt, curve in curves for s in curve["not_finite"] if _is_kept(s, attempt)]
    points = [point for each in kept.values() for point in each]
    if len(kept) < 2 or (len(points) == len(kept) and not is_leading(metric)):
        return None
    steps = [*(step for step, _ in points), *broken]
    across, up = Scale(min(steps), max(steps)), _value_scale(metric, points)
    return Chart(
        metric,
        lines=[
            Line(name, styles[name] + (" lone" if len(each) == 1 else ""), _path(each, across, up))
            for name, each in kept.items()
        ],
        not_finite=list({across.place(step): step for step in broken}.items()),
        pins=[],
        steps=across.ticks(whole=True),
        values=up.ticks(),
        logarithmic=up.logarithmic,
    )


def _value_scale(metric: str, points: Points) -> Scale:
    """Only losses and norms may be logarithmic. A reward or a learning rate is read against zero."""
    values = [value for _, value in points]
    low, high = (max(-LARGEST, min(LARGEST, end(values, default=0.0))) for end in (min, max))
    may_spike = any(word in metric.lower() for word in ("loss", "norm", "ppl", "perplexity"))
    if may_spike and low > 1 / LARGEST and high > LOGARITHMIC_FROM * low:
        margin = math.exp(min(10, 0.04 * (math.log(high) - math.log(low))))
        return Scale(low / margin, high * margin, logarithmic=True)
    margin = max(0.04 * (high - low), (1e-4 if high > low else 0.1) * abs(high)) or 1
    return Scale(low - margin, high + margin)


def _path(points: Points, across: Scale, up: Scale) -> str:
    corners = " ".join(f"{across.place(x):g},{100 - up.place(y):.4g}" for x, y in points)
    return f"M{corners}h0"  # the last stroke shows a lone point

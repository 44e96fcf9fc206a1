"""The geometry of the timeline: a lane for each stage, with its jobs above and what they did below."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.report.page import words
from campaign.report.page.axes import Pin, Scale, Tick, pins

COLUMNS = 1000


class Bar(NamedTuple):
    place: float
    width: float
    kind: str
    label: str = ""
    title: str = ""


@dataclass(frozen=True)
class Lane:
    name: str
    jobs: list[Bar]
    phases: list[Bar]
    attempts: list[Bar]
    pins: list[Pin]


@dataclass(frozen=True)
class Timeline:
    began: float
    ended: float
    ticks: list[Tick]
    lanes: list[Lane]


def timeline(stages: Mapping[str, Record]) -> Timeline | None:
    """None while no job has waited or run."""
    moments = {name: [end for job in stage["jobs"] for end in _ends(job)] for name, stage in stages.items()}
    every = [moment for stage in moments.values() for moment in stage]
    if not every:
        return None
    scale = Scale(min(every), max(every))
    lanes = [_lane(name, stage, scale) for name, stage in stages.items() if moments[name]]
    return Timeline(scale.low, scale.high, scale.time_ticks(), lanes)


def _ends(job: Record) -> list[float]:
    return [*(job["queued"] or ()), *(job[key] for key in ("started", "ended") if job[key] is not None)]


def _bar(scale: Scale, start: float, end: float, kind: str, label: str = "", title: str = "") -> Bar:
    return Bar(
        scale.place(start), round(max(0, scale.place(end) - scale.place(start)), 2), kind, label, title
    )


def _lane(name: str, stage: Record, scale: Scale) -> Lane:
    spans = [span for job in stage["jobs"] for span in job["spans"]]
    return Lane(
        name=name,
        jobs=[bar for job in stage["jobs"] for bar in _job_bars(job, scale)],
        phases=list(_phase_bars(spans, scale)),
        attempts=[bar for attempt in stage["attempts"] if (bar := _attempt_bar(attempt, scale)).width],
        pins=pins((scale.place(incident["time"]), incident) for incident in stage["incidents"]),
    )


def _job_bars(job: Record, scale: Scale) -> Iterator[Bar]:
    name = f"job {job['id'] or '?'}"
    if job["queued"]:
        waited = words.duration(job["account"]["queue_wait_s"])
        yield _bar(scale, job["queued"][0], job["queued"][1], "queued", title=f"{name} waited {waited}.")
    if job["started"] is not None:
        lasted = words.duration(job["ended"] - job["started"])
        title = f"{name}: {words.count(job['nodes'], 'node')} for {lasted}. {job['reason']}"
        yield _bar(scale, job["started"], job["ended"], "job", name, words.shorten(title, 300))


def _attempt_bar(attempt: Record, scale: Scale) -> Bar:
    title = f"Attempt {attempt['number']} on {words.hosts(attempt['hosts'])}. {attempt['reason']}"
    span = attempt["started"], attempt["last_seen"]
    return _bar(scale, *span, "attempt", str(attempt["number"]), words.shorten(title, 300))


def _phase_bars(spans: Sequence[tuple[float, float, str]], scale: Scale) -> Iterator[Bar]:
    """Each column takes the part that fills most of it, so a month of saves costs no more than a day."""
    columns: defaultdict[int, Counter[str]] = defaultdict(Counter)
    length = (scale.high - scale.low) / COLUMNS or 1
    for start, end, part in spans:
        left, right = (start - scale.low) / length, (end - scale.low) / length
        for column in range(max(0, int(left)), min(COLUMNS - 1, int(right)) + 1):
            columns[column][part] += round(1e6 * (min(right, column + 1) - max(left, column)))
    runs = itertools.groupby(
        enumerate(sorted(columns)), lambda pair: (pair[1] - pair[0], columns[pair[1]].most_common(1)[0][0])
    )
    for (_, part), run in runs:
        members = [column for _, column in run]
        yield Bar(100 * members[0] / COLUMNS, 100 * len(members) / COLUMNS, part)

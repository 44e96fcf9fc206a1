"""Where a stage's node time went, as a pure function of its jobs and attempts.

Each job is cut into spans that neither overlap nor leave gaps, in whole milliseconds, so the parts add up
to the whole exactly. A length comes from one job's own clock. Only queue wait compares two clocks.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from campaign.report.phases import AttemptPhases, AttemptTimes, Part, follow

PARTS: tuple[Part, ...] = ("useful", "redone", "starting", "hung", "saving", "spare")


@dataclass(frozen=True)
class JobTimes:
    submitted: float | None
    started: float | None
    ended: float | None  # when it left, was last seen, or was last seen in the queue
    nodes: int
    running: bool = False
    launches: Sequence[AttemptTimes] = ()


class Span(NamedTuple):
    start: int
    end: int
    part: Part
    nodes: int  # the job's others are spare


@dataclass
class JobAccount:
    """Times are epoch milliseconds, and `parts` are node-milliseconds."""

    queued: tuple[int, int] | None = None
    spans: list[Span] = field(default_factory=list)
    parts: Counter[Part] = field(default_factory=Counter)

    @property
    def queue_wait(self) -> int:
        return self.queued[1] - self.queued[0] if self.queued else 0


@dataclass(frozen=True)
class Account:
    jobs: list[JobAccount]
    kept: dict[int, float]  # by attempt: the step above which its work was lost


def account(jobs: Sequence[JobTimes]) -> Account:
    """`jobs` are one stage's, in the order of its chain."""
    launches = (launch for job in jobs for launch in job.launches)
    generations = itertools.groupby(launches, lambda launch: launch.generation)
    courses = {course.launch.number: course for _, kin in generations for course in follow(kin)}
    accounts = [JobAccount(queued) for queued in _queue_waits(jobs)]
    for job, result in zip(jobs, accounts, strict=True):
        if job.started is not None:
            result.spans = _tile(job.started, _phases(job, courses))
        for start, end, part, nodes in result.spans:
            result.parts[part] += (end - start) * min(nodes, job.nodes)
            result.parts["spare"] += (end - start) * max(0, job.nodes - nodes)
    return Account(accounts, {number: course.kept for number, course in courses.items()})


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _queue_waits(jobs: Sequence[JobTimes]) -> Iterator[tuple[int, int] | None]:
    """A job waits from when it was submitted and nothing of its own chain was ahead of it any more."""
    free = -math.inf
    for job in jobs:
        until = job.ended if job.started is None else job.started
        since = math.inf if job.submitted is None else max(free, job.submitted)
        yield (milliseconds(since), milliseconds(until)) if until is not None and since < until else None
        if job.started is not None:
            free = math.inf if job.running else max(job.started, job.ended or job.started)
        elif job.ended is not None and since < job.ended:
            free = job.ended


def _phases(job: JobTimes, courses: dict[int, AttemptPhases]) -> Iterator[tuple[float, Part, int]]:
    """Each phase's end, its kind, and how many nodes it kept busy."""
    end = max(job.started or 0, job.ended or 0)
    for launch in job.launches:
        yield min(launch.started, end), "starting", launch.nodes
        for until, part in courses[launch.number].phases():
            yield min(until, launch.ended, end), part, launch.nodes
    last = job.launches[-1] if job.launches else None
    winding_up = last and last.ending in ("finished", "left") and not job.running
    yield end, "saving" if winding_up else "starting", last.nodes if last else job.nodes


def _tile(start: float, phases: Iterable[tuple[float, Part, int]]) -> list[Span]:
    spans: list[Span] = []
    cursor = milliseconds(start)
    for until, part, nodes in phases:
        if (end := milliseconds(until)) > cursor:
            same = spans and spans[-1][2:] == (part, nodes)
            spans.append(Span(spans.pop().start if same else cursor, end, part, nodes))
            cursor = end
    return spans

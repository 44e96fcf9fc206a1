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

from campaign.report.phases import AttemptPhases, AttemptTimes, Part, phases_of_generation

PARTS: tuple[Part, ...] = ("useful", "redone", "starting", "hung", "saving", "spare")


@dataclass(frozen=True)
class JobTimes:
    submitted: float | None
    started: float | None
    ended: float | None  # when it left, was last seen, or was last seen in the queue
    nodes: int
    running: bool = False
    attempts: Sequence[AttemptTimes] = ()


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
    attempts = (attempt for job in jobs for attempt in job.attempts)
    generations = itertools.groupby(attempts, lambda attempt: attempt.generation)
    timelines = {
        timeline.attempt.number: timeline
        for _, group in generations
        for timeline in phases_of_generation(group)
    }
    accounts = [JobAccount(queued) for queued in _queue_waits(jobs)]
    for job, result in zip(jobs, accounts, strict=True):
        if job.started is not None:
            result.spans = _tile(job.started, _phases(job, timelines))
        for start, end, part, nodes in result.spans:
            result.parts[part] += (end - start) * min(nodes, job.nodes)
            result.parts["spare"] += (end - start) * max(0, job.nodes - nodes)
    return Account(accounts, {number: timeline.kept for number, timeline in timelines.items()})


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


def _phases(job: JobTimes, timelines: dict[int, AttemptPhases]) -> Iterator[tuple[float, Part, int]]:
    """Each phase's end, its kind, and how many nodes it kept busy."""
    end = max(job.started or 0, job.ended or 0)
    for attempt in job.attempts:
        yield min(attempt.started, end), "starting", attempt.nodes
        for until, part in timelines[attempt.number].phases():
            yield min(until, attempt.ended, end), part, attempt.nodes
    last = job.attempts[-1] if job.attempts else None
    is_closing = last and last.ending in ("finished", "left") and not job.running
    yield end, "saving" if is_closing else "starting", last.nodes if last else job.nodes


def _tile(start: float, phases: Iterable[tuple[float, Part, int]]) -> list[Span]:
    """Turn phases into spans with no gap or overlap, and merge neighbours of one kind."""
    spans: list[Span] = []
    cursor = milliseconds(start)
    for until, part, nodes in phases:
        if (end := milliseconds(until)) > cursor:
            same = spans and spans[-1][2:] == (part, nodes)
            spans.append(Span(spans.pop().start if same else cursor, end, part, nodes))
            cursor = end
    return spans

"""A stage's jobs and attempts, read off the disk in the form that the time account takes."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from campaign.base.diagnosis import Cause
from campaign.base.disk import read_record
from campaign.chain.job_status import JobStates
from campaign.journal.curves import Point, read_curve
from campaign.journal.event_log import Event, Journal
from campaign.journal.history import AttemptRecord
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.report.goodput import Job
from campaign.report.phases import Launch, Mark

_ORDERLY = (Cause.NONE, Cause.WALLTIME, Cause.PREEMPTED)
_LARGEST_STEP = 2**53


@dataclass
class Sightings:
    """What the journal's fold leaves out, and the account needs."""

    committed: defaultdict[int, list[Mark]] = field(default_factory=lambda: defaultdict(list))  # by attempt
    cut_off: set[int] = field(default_factory=set)  # attempts whose end another job had to record
    departures: dict[int, Event] = field(default_factory=dict)  # by link: the first word, as a rerun adds one


@dataclass(frozen=True)
class ChainJob:
    link: int
    id: str | None
    state: str
    reason: str
    job: Job


@dataclass(frozen=True)
class Chain:
    jobs: list[ChainJob]
    curves: dict[int, list[Point]]  # by attempt


def read_sightings(state: State) -> defaultdict[str, Sightings]:
    """Checkpoints go to attempts by the journal's order, since two jobs' clocks may differ."""
    stages: defaultdict[str, Sightings] = defaultdict(Sightings)
    running: dict[str, int] = {}
    for event in Journal(state.run.journal).read_new():
        kind, name = event["event"], event["stage"]
        if kind == "attempt-started":
            running[name] = event["attempt"]
        elif kind == "attempt-ended" and running.get(name) == event["attempt"]:
            del running[name]
            if "last_seen" in event:
                stages[name].cut_off.add(event["attempt"])
        elif kind == "checkpoint" and name in running:
            stages[name].committed[running[name]].append(Mark(event["time"], event["step"]))
        elif kind == "job-left":
            stages[name].departures.setdefault(event["link"], event)
    return stages


def read_chain(state: State, name: str, seen: Sightings, queue: JobStates, now: float) -> Chain:
    attempts = state.history.stages[name].attempts
    curves = {attempt.number: _read_points(state, name, attempt) for attempt in attempts}
    links = {link.number: link for link in state.links(name)}
    by_link: defaultdict[int, list[AttemptRecord]] = defaultdict(list)
    for attempt in attempts:
        by_link[attempt.link].append(attempt)
    reader = _Reader(state, name, seen, curves, queue, now)
    jobs = [
        reader.job(links[number], by_link[number]) if number in links else reader.launched(by_link[number])
        for number in sorted({*links, *by_link})
    ]
    return Chain(jobs, curves)


def _read_points(state: State, name: str, attempt: AttemptRecord) -> list[Point]:
    points = read_curve(state.run.curve(name, attempt.number))
    return [p for p in points if math.isfinite(p.time) and abs(p.step or 0) < _LARGEST_STEP]


def _logged(points: list[Point]) -> list[Mark]:
    """A run of losses without steps still shows when training began and ended."""
    numbered = [Mark(point.time, point.step) for point in points if point.step is not None]
    return numbered if numbered or len(points) < 3 else [Mark(points[0].time, 0), Mark(points[-1].time, 0)]


class _Reader:
    def __init__(
        self,
        state: State,
        name: str,
        seen: Sightings,
        curves: Mapping[int, list[Point]],
        queue: JobStates,
        now: float,
    ) -> None:
        self._state, self._name, self._seen = state, name, seen
        self._curves, self._queue, self._now = curves, queue, now
        self._pulse = read_record(state.run.pulse(name)) or {}

    def _job_state(self, link: JobSlot) -> str:
        info = self._queue.get((link.stage, link.number))
        if link.fate in ("withdrawn", "lost"):
            return link.fate
        if link.ending is not None or link.number in self._seen.departures:
            return "ended"
        if info is None or info.state == "queued":
            return "running" if link.fate else "queued"
        return info.state

    def job(self, link: JobSlot, attempts: list[AttemptRecord]) -> ChainJob:
        outcome, word = link.outcome or {}, self._job_state(link)
        stage = self._state.declared_in(link.intent["revision"], self._name).stage
        nodes = len(outcome.get("hosts", ())) or stage.nodes + stage.spares
        left = self._seen.departures.get(link.number, {})
        info = self._queue.get((link.stage, link.number))
        reason = left.get("reason") or link.error or outcome.get("reason") or (info and info.reason) or ""
        if link.fate != "started":
            job = Job(link.intent["time"], None, self._left_queue(link, word), nodes)
            return ChainJob(link.number, link.job, word, reason, job)
        running = word != "ended"
        launches = [self._launch(attempt, running) for attempt in attempts]
        signs = [outcome["time"], *(launch.ended for launch in launches)]
        last = attempts[-1] if attempts else None
        was_killed = last and (last.ended is None or last.number in self._seen.cut_off)
        if left and not (was_killed and left["kind"] == "signalled"):  # which a rerun of it says, much later
            signs.append(left["time"])
        if word == "running" and not was_killed:
            signs.append(self._now)  # no pulse is written between attempts
        job = Job(link.intent["time"], outcome["time"], max(signs), nodes, running, launches)
        return ChainJob(link.number, link.job, word, reason, job)

    def _left_queue(self, link: JobSlot, word: str) -> float | None:
        """None if that is not known, or if the job was only there in case its predecessor failed."""
        if word == "queued":
            return self._now
        before = max((number for number in self._seen.departures if number < link.number), default=0)
        left = self._seen.departures.get(before, {})
        if link.intent["after"] and left.get("kind") in ("done", "failed", "stopped"):
            return None
        return (link.outcome or {}).get("time") if link.job else None

    def launched(self, attempts: list[AttemptRecord]) -> ChainJob:
        """`campaign launch` works inside an allocation that was never ours to queue."""
        first, last = attempts[0], attempts[-1]
        running = last.ended is None
        launches = [self._launch(attempt, running) for attempt in attempts]
        nodes = len(first.hosts) + len(first.spares)
        job = Job(None, first.started, launches[-1].ended, nodes, running, launches)
        return ChainJob(first.link, first.job, "running" if running else "ended", "", job)

    def _launch(self, attempt: AttemptRecord, job_runs: bool) -> Launch:
        declared = self._state.declared_in(attempt.revision, self._name)
        points, committed = self._curves[attempt.number], self._seen.committed[attempt.number]
        signs = [attempt.started, attempt.ended or attempt.started]
        if attempt.ended is None or attempt.number in self._seen.cut_off:
            signs += [point.time for point in points[-1:]] + [save.time for save in committed[-1:]]
            signs += [self._pulse["time"]] if self._pulse.get("attempt") == attempt.number else []
        return Launch(
            number=attempt.number,
            started=attempt.started,
            ended=max(signs),
            nodes=len(attempt.hosts),
            ending=self._ending(attempt, job_runs),
            generation=attempt.generation,
            resumed_from=attempt.resumed_from,
            logged=_logged(points),
            committed=committed,
            save_stall=attempt.save_stall,
            expects_steps=bool(declared.stage.recipe and "steps" in declared.stage.arguments),
            resumable=max(self._state.generation(declared).checkpoints, default=None),
        )

    def _ending(
        self, attempt: AttemptRecord, job_runs: bool
    ) -> Literal["finished", "left", "failed", "running"]:
        if attempt.ended is None:
            return "running" if job_runs else "failed"
        if attempt.action == "finish":
            return "finished"
        return "left" if attempt.cause in _ORDERLY and attempt.number not in self._seen.cut_off else "failed"

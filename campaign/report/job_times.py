"""Reads from the run directory when a stage's jobs and attempts ran, in the form that `goodput.py` takes."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from campaign.base.diagnosis import Cause
from campaign.chain.job_status import JobStates
from campaign.chain.usage import JobUsage, chain_usage
from campaign.journal.event_log import EventLog
from campaign.journal.events import (
    AttemptEnded,
    AttemptStarted,
    CheckpointCommitted,
    JobLeft,
    UnreadableEvent,
    decode,
)
from campaign.journal.history import AttemptRecord
from campaign.journal.progress_file import read_progress
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.report.goodput import JobTimes
from campaign.report.phases import AttemptTimes
from campaign.report.step_times import CurveTimes, StepTime, read_curve_times

CLEAN_ENDINGS = (Cause.NONE, Cause.WALLTIME, Cause.PREEMPTED)

log = logging.getLogger(__name__)


@dataclass
class JournalDetails:
    """The events that the campaign's state does not keep, and that the accounting needs."""

    # By attempt.
    committed: defaultdict[int, list[StepTime]] = field(default_factory=lambda: defaultdict(list))
    job_exits: dict[int, JobLeft] = field(default_factory=dict)  # by slot; a rerun adds a second


@dataclass(frozen=True)
class ChainJob:
    slot: int
    id: str | None
    state: str
    reason: str
    job: JobTimes


@dataclass(frozen=True)
class Chain:
    jobs: list[ChainJob]
    curves: dict[int, CurveTimes]  # by attempt


def read_details(state: State) -> defaultdict[str, JournalDetails]:
    """By stage. Checkpoints go to attempts by the journal's order, since two jobs' clocks may differ."""
    stages: defaultdict[str, JournalDetails] = defaultdict(JournalDetails)
    running: dict[str, int] = {}
    for record in EventLog(state.run.journal).read_new():
        try:
            event = decode(record)
        except UnreadableEvent as error:
            log.debug("Skipping a journal event, which `status` counts: %s", error)
            continue
        if isinstance(event, AttemptStarted):
            running[event.stage] = event.attempt
        elif isinstance(event, AttemptEnded) and running.get(event.stage) == event.attempt:
            del running[event.stage]
        elif isinstance(event, CheckpointCommitted) and event.stage in running:
            stages[event.stage].committed[running[event.stage]].append(StepTime(event.time, event.step))
        elif isinstance(event, JobLeft):
            stages[event.stage].job_exits.setdefault(event.slot or 0, event)
    return stages


def read_chain(state: State, name: str, seen: JournalDetails, queue: JobStates, now: float) -> Chain:
    attempts = state.history.stage(name).attempts
    curves = {attempt.number: read_curve_times(state.run.curve(name, attempt.number)) for attempt in attempts}
    slots = {slot.number: slot for slot in state.slots(name)}
    by_slot: defaultdict[int, list[AttemptRecord]] = defaultdict(list)
    for attempt in attempts:
        by_slot[attempt.slot].append(attempt)
    usages = {usage.charge.slot: usage for usage in chain_usage(state, name, queue, now)}
    reader = _ChainReader(state, name, seen, curves, queue, now)
    jobs = [
        _as_charged(reader.job(slots[number], by_slot[number]), usages[number])
        if number in slots
        else reader.launched(by_slot[number])
        for number in sorted({*slots, *by_slot})
    ]
    return Chain(jobs, curves)


def _as_charged(each: ChainJob, usage: JobUsage) -> ChainJob:
    """Where the scheduler has told a job's times, they stand in place of our own records."""
    if not usage.is_exact or usage.started is None:
        return each
    ended = usage.started + usage.charge.seconds
    return replace(each, job=replace(each.job, started=usage.started, ended=ended, nodes=usage.charge.nodes))


class _ChainReader:
    """Works out each job's state and times from its slot, the journal and the scheduler's answer."""

    def __init__(
        self,
        state: State,
        name: str,
        seen: JournalDetails,
        curves: Mapping[int, CurveTimes],
        queue: JobStates,
        now: float,
    ) -> None:
        self._state, self._name, self._seen = state, name, seen
        self._curves, self._queue, self._now = curves, queue, now
        self._progress = read_progress(state.run.progress_file(name))

    def _job_state(self, slot: JobSlot) -> str:
        info = self._queue.get((slot.stage, slot.number))
        if slot.outcome in ("withdrawn", "lost"):
            return slot.outcome
        if slot.ending is not None or slot.number in self._seen.job_exits:
            return "ended"
        if info is None or info.state == "queued":
            return "running" if slot.outcome else "queued"
        return info.state

    def job(self, slot: JobSlot, attempts: list[AttemptRecord]) -> ChainJob:
        outcome, word = slot.outcome_record or {}, self._job_state(slot)
        stage = self._state.version_in(slot.intent["revision"], self._name).stage
        nodes = len(outcome.get("hosts", ())) or stage.nodes + stage.spares
        left = self._seen.job_exits.get(slot.number)
        info = self._queue.get((slot.stage, slot.number))
        reason = (left and left.reason) or slot.error or outcome.get("reason") or (info and info.reason) or ""
        if slot.outcome != "started":
            job = JobTimes(slot.intent["time"], None, self._left_queue(slot, word), nodes)
            return ChainJob(slot.number, slot.job, word, reason, job)
        running = word != "ended"
        times = [self._attempt_times(attempt, running) for attempt in attempts]
        seen_at = [outcome["time"], *(each.ended for each in times)]
        last = attempts[-1] if attempts else None
        was_killed = last and (last.ended is None or last.cut_off)
        if left and not (was_killed and left.kind == "signalled"):  # which a rerun of it says, much later
            seen_at.append(left.time)
        if word == "running" and not was_killed:
            seen_at.append(self._now)  # no progress is written between attempts
        job = JobTimes(slot.intent["time"], outcome["time"], max(seen_at), nodes, running, times)
        return ChainJob(slot.number, slot.job, word, reason, job)

    def _left_queue(self, slot: JobSlot, word: str) -> float | None:
        """None if that is not known, or if the job was only there in case its predecessor failed."""
        if word == "queued":
            return self._now
        before = max((number for number in self._seen.job_exits if number < slot.number), default=0)
        left = self._seen.job_exits.get(before)
        if slot.intent["after"] and left and left.kind in ("done", "failed", "stopped"):
            return None
        return (slot.outcome_record or {}).get("time") if slot.job else None

    def launched(self, attempts: list[AttemptRecord]) -> ChainJob:
        """`campaign launch` works inside an allocation that was never ours to queue."""
        first, last = attempts[0], attempts[-1]
        running = last.ended is None
        times = [self._attempt_times(attempt, running) for attempt in attempts]
        nodes = len(first.hosts) + len(first.spares)
        job = JobTimes(None, first.started, times[-1].ended, nodes, running, times)
        return ChainJob(first.slot, first.job, "running" if running else "ended", "", job)

    def _attempt_times(self, attempt: AttemptRecord, job_runs: bool) -> AttemptTimes:
        version = self._state.version_in(attempt.revision, self._name)
        (points, last_time), committed = self._curves[attempt.number], self._seen.committed[attempt.number]
        seen_at = [attempt.started, attempt.ended or attempt.started]
        if attempt.ended is None or attempt.cut_off:
            seen_at += [last_time or attempt.started, *(save.time for save in committed[-1:])]
            if self._progress and self._progress.attempt == attempt.number:
                seen_at.append(self._progress.time)
        return AttemptTimes(
            number=attempt.number,
            started=attempt.started,
            ended=max(seen_at),
            nodes=len(attempt.hosts),
            ending=self._ending(attempt, job_runs),
            generation=attempt.generation,
            resumed_from=attempt.resumed_from,
            logged=points,
            committed=committed,
            save_stall=attempt.save_stall,
            expects_steps=bool(version.stage.recipe and "steps" in version.stage.arguments),
            resumable=max(self._state.history.generation(version).checkpoints, default=None),
        )

    def _ending(
        self, attempt: AttemptRecord, job_runs: bool
    ) -> Literal["finished", "left", "failed", "running"]:
        if attempt.ended is None:
            return "running" if job_runs else "failed"
        if attempt.action == "finish":
            return "finished"
        return "left" if attempt.cause in CLEAN_ENDINGS and not attempt.cut_off else "failed"

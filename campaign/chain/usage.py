"""What the scheduler charges for each job: all of its nodes, from its start to its end.

The scheduler's own times are used where it tells them. Where it does not, the count errs high: a job that was
killed without a word is taken to have run until it was known to be gone, or else to its deadline.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from campaign.base.files import exists
from campaign.chain.job_status import JobStates
from campaign.journal.plans import PlanLost
from campaign.journal.progress_file import read_progress
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.policy.budget import Charge, JobPhase
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobInfo
from campaign_providers.registry import PluginError

EXIT_SECONDS = 60  # from a job's record that it leaves to its end; a twentieth of a shorter walltime
RERUN_SECONDS = 60  # a start so long after the job's own record of it is a second start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobUsage:
    """One job's charge, and the times behind it in epoch seconds."""

    charge: Charge
    submitted: float
    started: float | None = None  # None if it has not
    is_exact: bool = False  # the scheduler has told its start and its end


def stages_with_jobs(state: State) -> list[str]:
    """Removed stages too, and those that only a lost plan named."""
    return list(dict.fromkeys([*state.plans.last_generations, *state.run.stage_names()]))


def campaign_usage(state: State, jobs: JobStates, now: float) -> list[JobUsage]:
    """Every job that the campaign has had, in the order of submission."""
    usages = [usage for name in stages_with_jobs(state) for usage in chain_usage(state, name, jobs, now)]
    return sorted(usages, key=lambda usage: usage.submitted)


def chain_usage(state: State, name: str, jobs: JobStates, now: float) -> list[JobUsage]:
    """One stage's jobs, of all generations. A slot that `jobs` lacks is taken to be as the disk says."""
    slots = state.slots(name)
    if not slots:
        return list(_launches(state, name, now))
    first_attempts = {each.slot: each.started for each in reversed(state.history.stage(name).attempts)}
    taken_over, next_attempt = {}, math.inf  # by slot: when a later job began to train
    for slot in reversed(slots):
        taken_over[slot.number] = next_attempt
        next_attempt = first_attempts.get(slot.number, next_attempt)
    usages, behind, free_since = [], 0, 0.0
    for slot in slots:
        reader = _SlotReader(state, slot, jobs.get((name, slot.number)), now)
        usage = reader.usage(free_since, taken_over[slot.number])
        if usage.charge.phase in ("queued", "running"):
            usage = replace(usage, charge=replace(usage.charge, behind=behind))
            behind += 1
        if reader.left is not None:
            free_since = reader.left
        usages.append(usage)
    return usages


def _launches(state: State, name: str, now: float) -> Iterator[JobUsage]:
    """`campaign launch` runs in a job that is not ours, so only the time of its attempts is known."""
    for number, group in itertools.groupby(state.history.stage(name).attempts, lambda each: each.slot):
        attempts = list(group)
        first, last = attempts[0], attempts[-1]
        progress = read_progress(state.run.progress_file(name), last.number) if last.ended is None else None
        ended = last.ended or (progress.time if progress else last.started)
        nodes, seconds = len(first.hosts) + len(first.spares), max(0, min(ended, now) - first.started)
        yield JobUsage(Charge(name, number, nodes, "ended", seconds), first.started, first.started)


def _asked_for(state: State, slot: JobSlot) -> tuple[int, float]:
    """The nodes of the slot's job, and its walltime as its scheduler rounds that."""
    if "walltime" in slot.intent:
        return slot.intent["nodes"], slot.intent["walltime"]
    stage, step = Stage(name=slot.stage), 60
    try:
        stage = state.version_in(slot.intent["revision"], slot.stage).stage
        step = stage.site.scheduler_plugin.walltime_step
    except (PlanLost, PluginError) as error:
        log.debug("Taking defaults for what job %s asked for: %s", slot.job, error)
    return stage.nodes + stage.spares, math.ceil(stage.walltime / step) * step


def node_hours(charges: Sequence[Charge]) -> float:
    return sum(charge.spent for charge in charges) / 3600


class _SlotReader:
    """Works out one job's charge from its slot, the journal and the scheduler's answer."""

    def __init__(self, state: State, slot: JobSlot, info: JobInfo | None, now: float) -> None:
        self._state, self._slot, self._now = state, slot, now
        self._info = slot.ended_job() if slot.ending is not None else info or JobInfo("", "unknown")
        self._start = (slot.outcome_record or {}) if slot.outcome == "started" else {}
        self._asked_nodes, self._walltime = _asked_for(state, slot)
        job_exit = state.history.stage(slot.stage).job_exits.get(slot.number)
        self.left = job_exit.time if job_exit else None
        if self._start and (self._info.started or 0) > self._start["time"] + RERUN_SECONDS:
            # The scheduler and the journal tell only of the rerun, which left at once.
            self._info, self.left = replace(self._info, started=None, deadline=None, ended=None), None

    def usage(self, free_since: float, taken_over: float) -> JobUsage:
        """It cannot have started before `free_since`, and had ended by `taken_over`."""
        slot, phase, submitted = self._slot, self._phase(), self._slot.intent["time"]
        charge = Charge(slot.stage, slot.number, self._nodes(phase), phase)
        if phase == "queued":
            return JobUsage(replace(charge, seconds_left=self._walltime), submitted)
        started = self._started()
        if started is None and phase != "ended":  # in its set-up lines, since nobody knows when
            return JobUsage(replace(charge, seconds_left=self._walltime), submitted)
        if started is None:
            if not self._may_have_run():
                return JobUsage(charge, submitted)
            gone_by = slot.usage.get("noticed", min(self._now, taken_over))
            seconds = min(self._walltime, max(0, gone_by - max(submitted, free_since)))
            return JobUsage(replace(charge, seconds=seconds), submitted)
        deadline = self._info.deadline or max(self._start.get("deadline") or 0, started + self._walltime)
        until, latest = self._ends(phase, deadline, taken_over)
        charge = replace(charge, seconds=max(0, until - started), seconds_left=max(0, latest - until))
        return JobUsage(charge, submitted, started, bool(self._info.started and self._info.ended))

    def _phase(self) -> JobPhase:
        said, outcome = self._info.state, self._slot.outcome
        if said == "ended":
            return "ended"
        if self.left is not None or outcome in ("withdrawn", "lost"):  # its job leaves as soon as it starts
            return "leaving" if said == "running" else "ended"
        return "running" if outcome == "started" or said == "running" else "queued"

    def _nodes(self, phase: JobPhase) -> int:
        """A queued job may yet be resized, up to what it asked for."""
        known = max(self._info.nodes or 0, len(self._start.get("hosts", ())))
        return known if known and phase != "queued" else max(known, self._asked_nodes)

    def _started(self) -> float | None:
        """Our first line runs after the set-up lines, so the deadline tells the start better."""
        start = self._start
        if told := self._info.started or start.get("allocated"):
            return float(told)
        if not start:
            return None
        by_deadline = (start.get("deadline") or math.inf) - self._walltime
        return float(min(start["time"], max(by_deadline, self._slot.intent["time"])))

    def _may_have_run(self) -> bool:
        """For a job that ran no line of ours. A job script opens its log before its set-up lines."""
        slot = self._slot
        if not slot.intent["time"] or self.left is not None:  # a purge has taken its records
            return True
        if "logged" in slot.usage:
            return bool(slot.usage["logged"])
        return exists(self._state.run.scheduler_log(slot.stage, slot.number))

    def _ends(self, phase: JobPhase, deadline: float, taken_over: float) -> tuple[float, float]:
        """Until when it has been charged, and until when it may be."""
        now, leaving = self._now, min(EXIT_SECONDS, self._walltime / 20)
        if phase == "leaving":
            return now, min(deadline, (self.left or now) + leaving)
        if phase == "running":
            return now if self._info.state == "running" else min(now, deadline), deadline
        if self._info.ended:
            return self._info.ended, self._info.ended
        latest = deadline
        if self.left is not None:
            latest = max(self.left, min(deadline, self.left + leaving))
        elif attempts := self._attempt_ends():  # its time limit may have been lengthened
            latest = max(deadline, *attempts)
        ended = min(latest, self._slot.usage.get("noticed", min(now, taken_over)))
        return ended, ended

    def _attempt_ends(self) -> list[float]:
        attempts = self._state.history.stage(self._slot.stage).attempts
        return [each.ended or each.started for each in attempts if each.slot == self._slot.number]

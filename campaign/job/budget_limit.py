"""A running job's side of the budgets: the deadline that they set, and whether it should train at all."""

import logging
import math
from dataclasses import replace

from campaign.base import clock
from campaign.base.durations import format_duration
from campaign.base.storage import retrying
from campaign.chain.budget import current_caps, has_budget, is_cut
from campaign.chain.job_status import JobStates
from campaign.chain.usage import campaign_usage
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.policy.budget import KILL_SECONDS, job_sizes, seconds_allowed
from campaign.policy.grace import grace_seconds
from campaign.policy.job_exit import JobExit
from campaign.policy.time_limit import TimeLimit
from campaign.spec.stage import Stage
from campaign_providers.jobs import Scheduler

_AT_THE_END = "The job is reaching the end of the budget."

log = logging.getLogger(__name__)


class BudgetLimit:
    """A deadline for when a budget is lowered or the job's time limit is lengthened.

    Otherwise the walltime that the job asked for comes first. It is worked out after each look at the queue.
    """

    def __init__(self, state: State, slot: JobSlot) -> None:
        self._state, self._slot = state, slot
        self._limit: TimeLimit | None = None
        self._length = math.inf  # from the job's start to that limit

    def limit(self) -> TimeLimit | None:
        return self._limit

    def charged_since(self, scheduler: Scheduler, job: str) -> float | None:
        """When the scheduler started the job, before its set-up lines. Asked only under a budget."""
        if not has_budget(self._state.plans, self._slot.stage):
            return None
        return retrying(scheduler.status)([job])[job].started

    def update(self, jobs: JobStates) -> None:
        state, slot, now = self._state, self._slot, clock.now()
        caps = [cap for cap in current_caps(state.plans) if cap.covers(slot.stage)]
        if not caps:
            self._limit, self._length = None, math.inf
            return
        charges = [usage.charge for usage in campaign_usage(state, jobs, now)]
        own = next(each for each in charges if (each.stage, each.slot) == (slot.stage, slot.number))
        allowed = seconds_allowed(own, caps, charges)
        # A budget that is lowered, even below what is spent, still leaves the time for a save.
        stage = state.version_in(slot.intent["revision"], slot.stage).stage
        saved_by = min(self._limit.deadline if self._limit else math.inf, now + grace_seconds(stage))
        deadline = max(now + allowed, saved_by) if self._has_launched() else now + allowed
        if deadline < now + own.seconds_left - KILL_SECONDS and self._length > own.seconds + own.seconds_left:
            log.info("The budget ends this job in %s.", format_duration(round(deadline - now)))
        self._limit, self._length = TimeLimit(deadline, reason=_AT_THE_END), own.seconds + allowed

    def _has_launched(self) -> bool:
        attempts = self._state.history.stage(self._slot.stage).attempts
        return bool(attempts) and attempts[-1].slot == self._slot.number

    def reason_not_to_train(self) -> JobExit | None:
        if self._slot.intent.get("standby"):
            return JobExit(
                "budget", "This short job was queued only to continue the chain within the budget."
            )
        version = self._state.plans.stages.get(self._slot.stage)
        if self._limit and version:
            useful = job_sizes(version.stage, current_caps(self._state.plans)).useful
            if self._length + KILL_SECONDS < min(useful, self._slot.intent.get("walltime", math.inf)):
                return JobExit("budget", "Too little of the budget is left for this job.")
        return None

    def asked_walltime(self, stage: Stage) -> float:
        return float(min(stage.walltime, self._slot.intent.get("walltime", math.inf)))

    def short_walltime(self, stage: Stage) -> float | None:
        """The job's length, if the stage's usual time to save would take most of it."""
        length = min(self.asked_walltime(stage), self._length)
        return length if length < min(stage.walltime, 2 * grace_seconds(stage)) else None

    def explain(self, leaving: JobExit, stage: Stage) -> JobExit:
        """A job that had less than its walltime because of a budget counts against no retry limit."""
        is_near = self._limit is not None and self._limit.is_near(stage, clock.now())
        if leaving.kind == "walltime" and (is_near or is_cut(self._state, self._slot)):
            return replace(
                leaving, kind="budget", reason="The job has had all the time that the budget allows."
            )
        return leaving

"""Keeps the queue within the budgets of node-hours, as `policy/budget.py` decides.

There is no lock. A process claims a slot that states its job's size, reads every chain again, and submits
only if all still fits. Of two that claim at once, at least one sees the other, and gives its slot up.
"""

import functools
import logging
import random
from collections.abc import Sequence

from campaign.base import clock
from campaign.base.disk import claim
from campaign.base.durations import format_duration
from campaign.chain.job_status import JobStates, query_jobs
from campaign.chain.notify import hooks_for, notify
from campaign.chain.submit import claim_slot, submit_slot, withdraw
from campaign.chain.usage import campaign_usage, stages_with_jobs
from campaign.journal.events import BudgetSpent
from campaign.journal.plans import Plans
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.budget import (
    Cap,
    Charge,
    Grant,
    JobSizes,
    exhausted_cap,
    format_node_hours,
    grant,
    job_sizes,
    surplus,
)
from campaign.policy.hosts import excluded_hosts
from campaign.spec.stage import Budget, Stage

MOST_CLAIMS = 5  # for one job, while other processes claim the same room
WORTH_REQUEUEING = 1.25  # times the walltime that a successor has

log = logging.getLogger(__name__)


def caps_of(campaign: Budget, stages: Sequence[Stage]) -> list[Cap]:
    """The campaign's budget first. A variant or a run per checkpoint has none of its own."""
    budgets = {None: campaign} | {stage.name: stage.budget for stage in stages if "@" not in stage.name}
    return [Cap(name, budget.node_hours * 3600) for name, budget in budgets.items() if budget.node_hours]


def current_caps(plans: Plans) -> list[Cap]:
    return caps_of(plans.budget, [version.stage for version in plans.stages.values()])


def has_budget(plans: Plans, stage: str) -> bool:
    return any(cap.covers(stage) for cap in current_caps(plans))


class BudgetRoom:
    """Tells a reader which stages wait for the budget. It counts the jobs once, when first asked."""

    def __init__(self, state: State, jobs: JobStates) -> None:
        self._state, self._jobs, self._now = state, jobs, clock.now()

    @functools.cached_property
    def _charges(self) -> list[Charge]:
        return [usage.charge for usage in campaign_usage(self._state, self._jobs, self._now)]

    def is_taken(self, name: str) -> bool:
        """Whether jobs that have not ended hold the budget that the stage's next job needs."""
        state = self._state
        if not has_budget(state.plans, name) or all(each.phase == "ended" for each in self._charges):
            return False
        caps, excluded = current_caps(state.plans), excluded_hosts(state.snapshot, self._now)
        sizes = job_sizes(state.plans.stages[name].stage, caps, len(excluded))
        return grant(sizes, caps, self._charges, {}) is None


def is_cut(state: State, slot: JobSlot) -> bool:
    """Whether a budget made the slot's job shorter than its stage's walltime."""
    if "walltime" not in slot.intent:
        return False
    return bool(
        slot.intent["walltime"] < state.version_in(slot.intent["revision"], slot.stage).stage.walltime
    )


def describe_shortfall(cap: Cap, sizes: JobSizes, spent: float) -> str:
    """Why the stage gets no job. `spent` is in node-seconds."""
    whose = "The stage's budget" if cap.stage else "The campaign's budget"
    hours = [format_node_hours(each / 3600) for each in (cap.node_seconds, spent, sizes.nodes * sizes.useful)]
    nodes = "1 node" if sizes.nodes == 1 else f"{sizes.nodes} nodes"
    verdict = f"is spent: {hours[1]} are used, and the rest cannot" if spent else "cannot"
    return (
        f"{whose} of {hours[0]} node-hours {verdict} cover the shortest useful job of {sizes.stage} "
        f"({nodes} for {format_duration(sizes.useful)}, or {hours[2]})."
    )


class BudgetKeeper:
    """Serves one round of `reconcile`. For a stage with no budget it allows everything, and reads nothing.

    `jobs` is what the round knows of the scheduler. The other chains are asked about here.
    """

    def __init__(self, state: State, jobs: JobStates, own: JobSlot | None, excluded: Sequence[str]) -> None:
        self._state, self._jobs, self._own, self._excluded = state, jobs, own, excluded
        self._caps, self._now = current_caps(state.plans), clock.now()
        self._other_jobs: JobStates = {}

    @property
    def has_caps(self) -> bool:
        return bool(self._caps)

    def covers(self, name: str) -> bool:
        return any(cap.covers(name) for cap in self._caps)

    def charges(self) -> list[Charge]:
        """As the disk has them now."""
        state = self._state
        slots = [slot for name in stages_with_jobs(state) for slot in state.slots(name)]
        unasked = {slot.stage for slot in slots if slot.ending is None and not self._was_asked(slot)}
        if unasked:
            others = [slot for slot in slots if slot.stage in unasked]
            self._other_jobs |= query_jobs(state.run, others, self._own, record_ended=False)
        return [usage.charge for usage in campaign_usage(state, self._other_jobs | self._jobs, self._now)]

    def _was_asked(self, slot: JobSlot) -> bool:
        """A slot with no job yet counts in full, whatever the scheduler says."""
        key = (slot.stage, slot.number)
        return key in self._jobs or key in self._other_jobs or slot.job is None

    def _sizes(self, stage: Stage) -> JobSizes:
        return job_sizes(stage, self._caps, len(self._excluded))

    def _withdraw(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            slot = next(slot for slot in self._state.slots(charge.stage) if slot.number == charge.slot)
            if withdraw(self._state.run, slot):
                log.info("Withdrew job %s of %s, to keep within the budget.", slot.job, slot.stage)

    def withdraw_surplus(self) -> None:
        """After a budget was lowered, or a job has cost more than it asked for."""
        self._withdraw(surplus(self._caps, self.charges()))

    def next_job(self, stage: Stage, charges: Sequence[Charge] | None = None) -> Grant | None:
        charges = self.charges() if charges is None else charges
        return grant(self._sizes(stage), self._caps, charges, self._competing_stages(stage.name, charges))

    def _competing_stages(self, name: str, charges: Sequence[Charge]) -> dict[str, float]:
        """The stages that have no job and need not wait for this one's end, with the cost of a full job."""
        state = self._state
        busy = {charge.stage for charge in charges if charge.phase in ("queued", "running")}
        later, competing = {name}, {}
        for other, version in state.plans.stages.items():  # parents first
            stage = version.stage
            if name in stage.prerequisites or stage.parents & (later - {name}):
                later.add(other)
            if not stage.sweep and other not in later and other not in busy and state.status(other).can_go_on:
                competing[other] = (stage.nodes + stage.spares) * stage.walltime
        return competing

    def add_job(self, version: StageVersion, chain: list[JobSlot], after: str | None) -> JobSlot | None:
        """Claim the next slot and submit a job that fits, or else None. A slot given up joins `chain`."""
        state, stage = self._state, version.stage
        if not self.covers(stage.name):
            slot = claim_slot(state, version, len(chain) + 1, after, self._own, {})
            return slot and submit_slot(state, version, slot, self._excluded)
        for _ in range(MOST_CLAIMS):
            if (offer := self.next_job(stage)) is None:
                break
            slot = claim_slot(state, version, len(chain) + 1, after, self._own, offer._asdict())
            if slot is None:
                break
            if self._confirm(slot):
                return submit_slot(state, version, slot, self._excluded)
            slot.set_outcome("withdrawn", time=clock.now(), reason="another job took the budget first.")
            slot.record_ending()
            chain.append(slot)
            self._jobs[stage.name, slot.number] = slot.ended_job()
            clock.sleep(random.random())  # the other process may have given way too
        return None

    def _confirm(self, slot: JobSlot) -> bool:
        """For a slot that was just claimed: make room among the successors, and say whether all fits."""
        caps, charges = [cap for cap in self._caps if cap.covers(slot.stage)], self.charges()
        extra = surplus(caps, charges)
        if any(
            (each.stage, each.slot) == (slot.stage, slot.number) or not each.is_successor for each in extra
        ):
            return False
        if extra:
            self._withdraw(extra)
            charges = self.charges()
        return all(cap.unreserved(charges) >= 0 for cap in caps)

    def misfits(self, stage: Stage, waiting: Sequence[JobSlot]) -> Sequence[JobSlot]:
        """The end of the chain, from the first waiting job that had better be queued anew.

        A successor gains no priority, so it is replaced when a much longer one fits, or it needs more nodes.
        """
        if not any("walltime" in slot.intent for slot in waiting):
            return ()
        sizes = self._sizes(stage)
        if not any(is_cut(self._state, slot) or _lacks_nodes(slot, sizes) for slot in waiting):
            return ()
        charges = self.charges()
        for place, slot in enumerate(waiting):
            earlier = [each for each in charges if each.stage == slot.stage and each.slot < slot.number]
            if slot.intent.get("standby") and all(each.phase in ("leaving", "ended") for each in earlier):
                return waiting[place:]
            if "walltime" not in slot.intent or all(each.phase == "ended" for each in earlier):
                continue
            offer = self.next_job(stage, [*earlier, *(each for each in charges if each.stage != slot.stage)])
            if offer and not offer.standby:
                is_longer = offer.walltime >= WORTH_REQUEUEING * slot.intent["walltime"]
                if is_longer or slot.intent.get("standby") or _lacks_nodes(slot, sizes):
                    return waiting[place:]
        return ()

    def stop_if_spent(self, version: StageVersion) -> bool:
        """For a ready stage with no job: record it if it can never have one, and tell the user once."""
        if not self.covers(version.stage.name):
            return False
        state, sizes, charges = self._state, self._sizes(version.stage), self.charges()
        plans = state.plans
        cap = exhausted_cap(sizes, self._caps, charges)
        if cap is None or current_caps(plans) != self._caps:
            return False
        key = f"{cap.stage}'s budget.node_hours" if cap.stage else "budget.node_hours"
        reason = (
            f"{describe_shortfall(cap, sizes, cap.spent(charges))} "
            f"To go on, raise {key} and run `campaign run FILE --update`."
        )
        set_in = plans.stages[cap.stage].revision if cap.stage else plans.budget_revision
        notice = state.run.budget_notice(cap.stage, set_in)
        if hooks_for(version, "budget") and claim(notice, {"time": clock.now()}):
            step = max(state.history.generation(version).checkpoints, default=None)
            amounts = {"spent": cap.spent(charges) / 3600, "budget": cap.node_seconds / 3600}
            notify(state.run, version, "budget", {"reason": reason, "step": step, "node_hours": amounts})
        state.record(version, BudgetSpent(reason=reason, revision=plans.revision))
        return True


def _lacks_nodes(slot: JobSlot, sizes: JobSizes) -> bool:
    """Hosts have been excluded since it was queued, and it may not grow past what it has reserved."""
    return bool(slot.intent.get("nodes", sizes.nodes) < sizes.nodes)

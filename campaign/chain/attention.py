"""Gathers, from the disk and the scheduler's answers, the facts by which `policy/attention.py` decides."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from campaign.base import clock
from campaign.chain.budget import BudgetRoom
from campaign.chain.choice import passed_over
from campaign.chain.expected_repairs import is_repair_expected
from campaign.chain.job_status import JobStates, job_of
from campaign.chain.unanswered import first_unanswered
from campaign.journal.progress_file import read_progress
from campaign.journal.slots import JobSlot, has_replaced_a_job
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.attention import (
    REPLACEMENT_SECONDS,
    Alarm,
    Calm,
    Finding,
    ProgressFacts,
    Refusals,
    StageFacts,
    assess,
)
from campaign.spec.requests import may_chain


def assess_stages(state: State, jobs: JobStates, leaving: JobSlot | None = None) -> dict[str, Finding]:
    """Whether each stage needs a person. `leaving` is the caller's slot, if it is a job that is through."""
    gatherer, now = _FactGatherer(state, jobs, leaving), clock.now()
    facts = {name: gatherer.facts(version) for name, version in gatherer.stages.items()}
    return {name: assess(each, now) if each else Calm.WELL for name, each in facts.items()}


def alarms_in(findings: dict[str, Finding]) -> dict[str, Alarm]:
    return {name: finding for name, finding in findings.items() if isinstance(finding, Alarm)}


class _FactGatherer:
    """Reads every chain once, since a stage's prospects depend on the jobs of the others."""

    def __init__(self, state: State, jobs: JobStates, leaving: JobSlot | None) -> None:
        self.state, self.jobs, self.leaving, self.stages = state, jobs, leaving, state.plans.stages
        self.budget, self.passed_over = BudgetRoom(state, jobs), passed_over(state)
        self.plan_times: dict[int, float] = {}
        self.chains = {name: state.slots(name) for name in self.stages}
        live = [slot for slots in self.chains.values() for slot in slots if self.is_live(slot)]
        may_submit = [s for s in live if s.outcome == "started" and may_chain(self.stages[s.stage].stage)]
        exits = (left for name in self.stages for left in state.history.stage(name).job_exits.values())
        self.common = StageFacts(
            repair_expected=is_repair_expected(state.run),
            being_submitted=any(map(self.is_about_to_submit, may_submit))
            or any(slot.outcome is None and slot.submission is None for slot in live),
            has_jobs=any(slot.outcome is None or self.is_working(slot) for slot in live),
            has_retrying_job=any(map(self.is_working, may_submit)),
            last_job_left=max((left.time for left in exits), default=0),
        )

    def is_live(self, slot: JobSlot) -> bool:
        if self.leaving and self.leaving.folder == slot.folder:
            return False
        return slot.outcome in (None, "started") and job_of(slot, self.jobs).state != "ended"

    def is_working(self, slot: JobSlot) -> bool:
        """For a slot that is live."""
        has_left = slot.number in self.state.history.stage(slot.stage).job_exits
        return slot.outcome == "started" and not has_left and self.state.status(slot.stage).state == "ready"

    def is_about_to_submit(self, slot: JobSlot) -> bool:
        """For a job that runs. Two that leave together must not each count on the other."""
        if slot.number in self.state.history.stage(slot.stage).job_exits:
            return self.leaving is None or not may_chain(self.stages[self.leaving.stage].stage)
        return self.state.status(slot.stage).state == "done"

    def facts(self, version: StageVersion) -> StageFacts | None:
        """None for a stage that is done, waits for another, or was stopped."""
        state, name = self.state, version.stage.name
        status = state.status(name)
        if version.stage.sweep or name in self.passed_over:
            return None
        if status.state == "failed" and not state.commands.stop(name):
            return StageFacts(failure=self.failure(name, status.reason))
        if status.state == "stopped" and state.snapshot.budget_stop(name) and not state.commands.stop(name):
            return StageFacts(failure=Alarm(status.reason, "budget"))
        if status.state == "transferring":
            progress = ProgressFacts(self.ready_at(version), version.stage.notify.stalled_after)
            return StageFacts(transferring=True, progress=progress if progress.at else None)
        if status.state != "ready":
            return None
        slots = self.chains[name]
        live = [slot for slot in slots if self.is_live(slot)]
        working = next(filter(self.is_working, reversed(live)), None)
        refusals = self.refusals(version)
        # A retry that is under way is no job yet, and must not end the alarm about its refusals.
        waiting = [slot for slot in live if slot.outcome is None and (slot.job or not refusals)]
        unanswered = any(job_of(slot, self.jobs).state == "unknown" for slot in live)
        return replace(
            self.common,
            working=working is not None,
            waiting=tuple(job_of(slot, self.jobs) for slot in waiting),
            unanswered=unanswered,
            unanswered_since=self.unanswered_since(name) if unanswered else None,
            may_chain=may_chain(version.stage),
            waits_for_budget=not live and self.budget.is_taken(name),
            refusals=None if waiting else refusals,
            dropped=self.dropped(slots, waiting) if working else 0,
            replaced_at=waiting[0].intent["time"] if waiting and has_replaced_a_job(slots) else None,
            ready_at=0 if working or waiting or self.leaving else self.ready_at(version),
            progress=self.progress(version, working),
        )

    def unanswered_since(self, name: str) -> float | None:
        since = first_unanswered(self.state.run, name, self.chains[name][-1].number)
        report = read_progress(self.state.run.progress_file(name))
        return max(since, report.time) if since and report else since

    def failure(self, name: str, reason: str) -> Alarm:
        if self.state.snapshot.failure(name):
            return Alarm(
                f"It has failed: {reason} Mend that, and `campaign run FILE` continues it.", "failed"
            )
        return Alarm(f"It cannot run: {reason} Change its input, and use `campaign run FILE --update`.")

    def current_slots(self, version: StageVersion) -> list[JobSlot]:
        """Those of this generation that were claimed since a person last continued the stage."""
        continued = self.state.commands.number("continue", version.stage.name)
        return [
            slot
            for slot in self.chains[version.stage.name]
            if slot.intent.get("generation") == version.generation and slot.intent["order"] >= continued
        ]

    def refusals(self, version: StageVersion) -> Refusals | None:
        since_last_job = takewhile(lambda slot: not slot.job, reversed(self.current_slots(version)))
        failed = [slot for slot in since_last_job if slot.error]
        if not failed:
            return None
        last = failed[0]
        return Refusals(
            since=failed[-1].intent["time"],
            count=len(failed),
            error=last.error or "",
            is_final=last.was_refused,
            queue_full=last.met_full_queue,
            only_of_jobs=all(slot.intent["claimer"].get("link") for slot in failed),
        )

    def dropped(self, slots: Sequence[JobSlot], waiting: Sequence[JobSlot]) -> int:
        """A successor that has stayed in the queue for a while shows that the dropping has ended."""
        if waiting and clock.now() - waiting[-1].intent["time"] > REPLACEMENT_SECONDS:
            return 0
        ended = [slot for slot in slots if slot.job and slot not in waiting]
        return len(list(takewhile(self.was_dropped, reversed(ended))))

    def was_dropped(self, slot: JobSlot) -> bool:
        has_ended = job_of(slot, self.jobs).state == "ended"
        return has_ended and slot.outcome != "started" and not slot.was_withdrawn_by_us

    def ready_at(self, version: StageVersion) -> float:
        """Zero if it has had a job since, or if a parent has ended since, whose job queues it or tells."""
        state, name = self.state, version.stage.name
        continued = state.commands.latest("continue", name)
        if version.revision not in self.plan_times:  # a plan with a large sweep takes a while to read
            plan = state.run.plans.read_if_there(version.revision) or {}
            self.plan_times[version.revision] = plan.get("time", 0)
        times = [self.plan_times[version.revision], continued.time if continued else 0]
        for source in version.stage.inputs.values():
            if source.kind == "checkpoint" and (owner := self.stages.get(source.stage or "")):
                times.append(state.history.generation(owner).committed_at.get(source.step or 0, 0))
        parents = (self.stages[parent] for parent in version.stage.parents & self.stages.keys())
        later = [done.time for parent in parents if (done := state.history.generation(parent).done)]
        later += [slot.intent["time"] for slot in self.chains[name] if slot.job]
        return 0 if max(later, default=0) >= max(times) else float(max(times))

    def progress(self, version: StageVersion, working: JobSlot | None) -> ProgressFacts | None:
        state, stage = self.state, version.stage
        first = [slot.intent["time"] for slot in self.current_slots(version) if slot.intent["time"]][:1]
        if not first:
            return None
        attempts = state.history.attempts(version)
        report = read_progress(state.run.progress_file(stage.name), attempts[-1].number) if attempts else None
        steps = [each.ended for each in attempts if each.ended and each.step is not None]
        if report and report.step is not None:
            steps.append(report.stepped_at or report.time)  # an earlier release's job does not say
        started = (working.outcome_record or {}).get("time") if working else None
        starts = [each.started for each in (attempts[:1] if steps else attempts)]
        is_paused = bool(report and report.phase)  # such as for an evaluation, of any length
        allowed = (stage.watchdog.startup or 0, stage.watchdog.step or 0)
        return ProgressFacts(
            at=max([*first, *starts, *steps, *state.history.generation(version).committed_at.values()]),
            limit=stage.notify.stalled_after,
            running_since=started if steps and not is_paused else None,
            longest_pause=max(*allowed, *(each.longest_gap for each in attempts)),
        )

"""Bringing the queue in line with the disk: one chain for each stage that is ready, and none for the rest.

Jobs, `run` and `run --repair` all do this, at any time and side by side.
"""

import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from campaign.base import clock
from campaign.chain.budget import BudgetKeeper
from campaign.chain.choice import settle_choices
from campaign.chain.expected_repairs import note_repair
from campaign.chain.failed_jobs import jobs_without_progress
from campaign.chain.fanout import declare_runs_per_checkpoint
from campaign.chain.job_status import JobStates, query_jobs
from campaign.chain.notify import announce
from campaign.chain.stalls import report_stalls
from campaign.chain.submit import update_exclusions, withdraw
from campaign.journal.events import StageDone, StageFailure
from campaign.journal.slots import JobSlot, has_replaced_a_job
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.attention import Alarm
from campaign.policy.chain_length import (
    is_too_soon_to_repair,
    is_too_soon_to_resubmit,
    is_worth_replacing,
    jobs_wanted,
    turn_order,
)
from campaign.policy.hosts import excluded_hosts
from campaign.policy.retry_limits import retry_limit_reached
from campaign.spec.changes import alters_allocation
from campaign_providers.jobs import JobInfo


@dataclass
class ReconcileResult:
    jobs: JobStates
    asked_at: float  # when the scheduler was asked for `jobs`
    submitted: list[JobSlot] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by stage: why it lacks a job that it should have
    unanswered: bool = False
    alarms: dict[str, Alarm] = field(default_factory=dict)  # the stages that need a person


def reconcile(
    state: State,
    names: Iterable[str] | None = None,
    own: JobSlot | None = None,
    *,
    patient: bool = False,
    repair: bool = False,
) -> ReconcileResult:
    """`own` is the caller's slot, if it is a job.

    A `patient` caller comes back by itself, and backs off after failed submissions. So does a `repair`, but
    later. Any other caller that is no job is a person, who is there to read an error.
    """
    state.restore_records(if_due=True)
    state.refresh()
    declare_runs_per_checkpoint(state)
    chains = {name: state.slots(name) for name in (state.plans.last_generations if names is None else names)}
    asked_at, slots = clock.now(), [slot for slots in chains.values() for slot in slots]
    result = ReconcileResult(query_jobs(state.run, slots, own), asked_at)
    state.refresh()  # a job that the scheduler calls ended has written all that it will
    backoff = is_too_soon_to_resubmit if patient else is_too_soon_to_repair if repair else None
    reconciler = _Reconciler(state, chains, result, own, backoff)
    reconciler.free_budget()
    reconciler.extend_until_settled()
    state.refresh()  # a stop may have come while we submitted
    if sum(reconciler.trim(name) for name in chains) and (lacking := list(result.errors)):
        reconciler.extend_in_turn(lacking)  # a queue limit may leave room now
        state.refresh()
        for name in lacking:
            reconciler.trim(name)
    if repair and not result.unanswered:
        note_repair(state.run, asked_at)
    if names is None:
        result.alarms = report_stalls(state, result.jobs, asked_at, own)
    return result


def is_outdated(state: State, slot: JobSlot) -> bool:
    """Whether the slot's job is not one that its stage would ask for now."""
    version = state.plans.stages.get(slot.stage)
    if version is None or version.generation != slot.intent["generation"]:
        return True
    return slot.intent["revision"] != version.revision and alters_allocation(
        state.version_in(slot.intent["revision"], slot.stage).stage, version.stage
    )


class _Reconciler:
    """One round: submits the jobs that are missing, and withdraws those that are not wanted."""

    def __init__(
        self,
        state: State,
        chains: dict[str, list[JobSlot]],
        result: ReconcileResult,
        own: JobSlot | None,
        backoff: Callable[[Sequence[float], float], bool] | None,
    ) -> None:
        self.state, self.chains, self.result, self.own, self.backoff = state, chains, result, own, backoff
        self.excluded = excluded_hosts(state.snapshot, clock.now())
        self.own_stage = state.version_in(own.intent["revision"], own.stage).stage if own else None
        self.budget = BudgetKeeper(state, result.jobs, own, self.excluded)
        self.withdrawn: set[tuple[str, int]] = set()
        self.next_in_turn: list[StageVersion] = []  # with no job, and backing off from a full queue

    def info(self, slot: JobSlot) -> JobInfo:
        return self.result.jobs[slot.stage, slot.number]

    def is_working(self, slot: JobSlot) -> bool:
        left = slot.number in self.state.history.stage(slot.stage).job_exits
        return slot.outcome == "started" and self.info(slot).state != "ended" and not left

    def is_waiting(self, slot: JobSlot) -> bool:
        return slot.outcome is None and self.info(slot).state != "ended"

    def drop(self, slot: JobSlot) -> bool:
        key = (slot.stage, slot.number)
        if key in self.withdrawn or slot.outcome == "started" or self.info(slot).state == "ended":
            return False
        if self.own and self.own.folder == slot.folder:
            return False
        self.withdrawn.add(key)
        return withdraw(self.state.run, slot)

    def trim(self, name: str) -> int:
        """Withdraw the jobs that are not wanted, the last first, since removing one releases the next."""
        ready = self.state.status(name).state == "ready"
        for slot in self.chains[name]:
            slot.refresh()
        return sum(self.drop(slot) for slot in reversed(self.chains[name]) if slot.outcome or not ready)

    def free_budget(self) -> None:
        """Withdraw what does not fit the budgets, and first what holds a share of them to no purpose."""
        if self.budget.has_caps:
            for name in self.chains:
                self.trim(name)
            self.budget.withdraw_surplus()

    def has_job(self, name: str) -> bool:
        return any(self.is_working(slot) or self.is_waiting(slot) for slot in self.chains[name])

    def extend_until_settled(self) -> None:
        """A variant that is failed here may be the last that a stage has waited for."""
        names = list(self.chains)
        while names:
            waiting = [name for name in self.chains if self.state.status(name).state == "waiting"]
            self.extend_in_turn(names)
            names = [name for name in waiting if self.state.status(name).state == "ready"]

    def extend_in_turn(self, names: Iterable[str]) -> None:
        """Every stage gets its first job before any gets a second, since the queue may not take them all."""

        def place(name: str) -> tuple[bool, float]:
            times = (slot.intent["time"] for slot in self.chains[name] if slot.job)
            return turn_order(self.has_job(name), max(times, default=0))

        ordered = sorted(names, key=place)
        jobless = dict.fromkeys(name for name in ordered if not self.has_job(name))
        for name in jobless:
            self.extend(name, most=1)
        just_queued = {slot.stage for slot in self.result.submitted}
        for name in ordered:
            if name not in jobless or name in just_queued:
                self.extend(name)

    def extend(self, name: str, most: int | None = None) -> None:
        """Queue what a stage that is ready lacks, or fail it if it has reached a retry limit."""
        state, slots = self.state, self.chains[name]
        self.result.errors.pop(name, None)
        self.announce_if_done(name)
        if not settle_choices(state, name, self.own.job if self.own else None):
            return
        version = state.plans.stages[name]
        for slot in slots if self.budget.has_caps else ():
            slot.refresh()  # it may have been withdrawn for another stage's job
        working = any(map(self.is_working, slots))
        self.drop_useless(slots, working)
        if reason := retry_limit_reached(
            jobs_without_progress(state, version, slots, self.result.jobs), version.stage
        ):
            announce(state, version, StageFailure(reason=reason))
            return
        if any(self.info(slot).state == "unknown" and slot.outcome != "withdrawn" for slot in slots):
            self.result.unanswered = True
            return
        if jobs_wanted(version.stage, working, self.own_stage):  # so that this process can replace them
            for slot in reversed(self.budget.misfits(version.stage, list(filter(self.is_waiting, slots)))):
                self.drop(slot)
        if not self.has_job(name) and self.budget.stop_if_spent(version):
            return
        waiting = [slot for slot in slots if self.is_waiting(slot)]
        for slot in waiting:
            update_exclusions(state, slot, self.excluded, revise=self.revises(name, working))
        for _ in range(jobs_wanted(version.stage, working, self.own_stage) - len(waiting))[:most]:
            if self.is_backing_off(slots):
                if slots[-1].met_full_queue and not self.has_job(name):
                    self.next_in_turn.append(version)
                break
            while self.next_in_turn:  # if the queue has room now, that is theirs
                self.submit(self.next_in_turn.pop(0))
            if not self.submit(version):
                break

    def revises(self, name: str, working: bool) -> bool:
        """Each waiting job is left to one running job, or the calls would grow with the stages squared."""
        if self.own is None or self.own.stage == name:
            return True
        running = (other for other, slots in self.chains.items() if any(map(self.is_working, slots)))
        return not working and next(running, self.own.stage) == self.own.stage

    def announce_if_done(self, name: str) -> None:
        """For a job that was killed between committing its outputs and saying so."""
        version = self.state.plans.stages.get(name)
        if not self.own or not version or self.state.history.generation(version).done:
            return
        last = {attempt.slot for attempt in self.state.history.attempts(version)[-1:]}
        will_say = any(self.is_working(slot) for slot in self.chains[name] if slot.number in last)
        if last and not will_say and self.state.run.has_outputs(name, version.generation):
            paths = {key: str(each.path) for key, each in self.state.run.committed_outputs(version).items()}
            announce(self.state, version, StageDone(outputs=paths))

    def drop_useless(self, slots: list[JobSlot], working: bool) -> None:
        """Jobs of an older shape, and the chain's next job if it can never start."""
        waiting = [slot for slot in slots if self.is_waiting(slot)]
        if waiting and not working and is_worth_replacing(self.info(waiting[0]), has_replaced_a_job(slots)):
            waiting[0].set_outcome("lost", reason=f"it could never start ({self.info(waiting[0]).reason}).")
        elif not any(is_outdated(self.state, slot) for slot in waiting):
            return
        for slot in reversed(waiting):
            self.drop(slot)

    def submit(self, version: StageVersion) -> bool:
        """Add one job to the end of the chain. Returns whether another may follow in this round."""
        name = version.stage.name
        slots = self.chains[name]
        live = [
            slot for slot in slots if slot.outcome in (None, "started") and self.info(slot).state != "ended"
        ]
        # A job that has given way to an earlier one is about to end, and the next would give way too.
        live = [slot for slot in live if self.is_working(slot) or self.is_waiting(slot)] or live
        if live and live[-1].job is None:
            return False
        after = (
            live[-1].job if live and live[-1].intent["scheduler"] == version.stage.site.scheduler else None
        )
        if live and after is None:
            return False  # the stage has moved to another scheduler, which cannot wait for this one
        slot = self.budget.add_job(version, slots, after)
        if slot is None:
            return False
        slots.append(slot)
        kind = (slot.submission or {}).get("kind")
        known = JobInfo("", "unknown" if kind == "unanswered" else "ended")
        if slot.job:
            known = JobInfo(slot.job, "queued")
        self.result.jobs[name, slot.number] = known
        if slot.error is None:
            self.result.submitted.append(slot)
            return True
        self.result.errors[name] = slot.error
        self.result.unanswered |= kind == "unanswered"
        if slot.was_refused and not live and self.is_bad_request(version):
            announce(self.state, version, StageFailure(reason=f"The scheduler refused its job: {slot.error}"))
        return False

    def is_bad_request(self, version: StageVersion) -> bool:
        """Whether a refusal should fail the stage: `run` or a driver asks for a job of a kind never accepted.

        Any other may pass, as when an account is overdrawn for a day or a compute node may not submit.
        """
        if self.own or self.backoff is is_too_soon_to_repair:
            return False
        slots = self.chains[version.stage.name]
        return not any(slot.job and not is_outdated(self.state, slot) for slot in slots)

    def is_backing_off(self, slots: list[JobSlot]) -> bool:
        failures = []
        for slot in reversed(slots):
            if not slot.error:
                break
            if slot.intent["claimer"]["host"] == socket.gethostname():
                failures.append(slot.intent["time"])
        return self.backoff is not None and self.backoff(failures, clock.now())

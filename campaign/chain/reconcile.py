"""Bringing the queue in line with the disk: one chain for each stage that is ready, and none for the rest.

Jobs, `run` and `run --repair` all do this, at any time and side by side.
"""

import logging
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field

from campaign.base import clock
from campaign.chain.fanout import declare_runs_per_checkpoint
from campaign.chain.job_status import JobStates, query_jobs
from campaign.chain.notify import announce
from campaign.chain.submit import add_slot, update_exclusions, withdraw
from campaign.journal.events import StageDone, StageFailure
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.budget import NoProgressJob, retry_budget_exceeded
from campaign.policy.chain_length import is_too_soon_to_resubmit, jobs_wanted
from campaign.policy.hosts import excluded_hosts
from campaign.policy.job_exit import BLAMELESS
from campaign.spec.changes import alters_allocation
from campaign_providers.jobs import JobInfo

log = logging.getLogger(__name__)


@dataclass
class ReconcileResult:
    jobs: JobStates
    submitted: list[JobSlot] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by stage: why it lacks a job that it should have
    unanswered: bool = False


def reconcile(
    state: State, names: Iterable[str] | None = None, own: JobSlot | None = None, *, patient: bool = False
) -> ReconcileResult:
    """`own` is the caller's slot, if it is a job. A `patient` caller backs off after failed submissions."""
    state.restore_records(if_due=True)
    state.refresh()
    declare_runs_per_checkpoint(state)
    names = list(state.plans.last_generations if names is None else names)
    chains = {name: state.slots(name) for name in names}
    result = ReconcileResult(
        query_jobs(state.run, [slot for slots in chains.values() for slot in slots], own)
    )
    state.refresh()  # a job that the scheduler calls ended has written all that it will
    reconciler = _Reconciler(state, chains, result, own, patient)
    for name in names:
        reconciler.extend(name)
    state.refresh()  # a stop may have come while we submitted
    if sum(reconciler.trim(name) for name in names):
        for name in list(result.errors):  # a queue limit may leave room now
            reconciler.extend(name)
            state.refresh()
            reconciler.trim(name)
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
        patient: bool,
    ) -> None:
        self.state, self.chains, self.result, self.own, self.patient = state, chains, result, own, patient
        self.excluded = excluded_hosts(state.snapshot, clock.now())
        self.own_stage = state.version_in(own.intent["revision"], own.stage).stage if own else None
        self.withdrawn: set[tuple[str, int]] = set()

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

    def extend(self, name: str) -> None:
        """Queue what a stage that is ready lacks, or fail it if its retry budget is spent."""
        state, slots = self.state, self.chains[name]
        self.result.errors.pop(name, None)
        self.announce_if_done(name)
        if state.status(name).state != "ready":
            return
        version = state.plans.stages[name]
        working = any(map(self.is_working, slots))
        self.drop_useless(slots, working)
        if reason := retry_budget_exceeded(self.jobs_without_progress(version), version.stage):
            announce(state, version, StageFailure(reason=reason))
            return
        if any(self.info(slot).state == "unknown" and slot.outcome != "withdrawn" for slot in slots):
            self.result.unanswered = True
            return
        waiting = [slot for slot in slots if self.is_waiting(slot)]
        for slot in waiting:
            update_exclusions(state, slot, self.excluded)
        for _ in range(jobs_wanted(version.stage, working, self.own_stage) - len(waiting)):
            if not self.submit(version, alone=not working and not waiting):
                break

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
        if waiting and not working and self.info(waiting[0]).stuck and not self.info(waiting[0]).held:
            waiting[0].set_outcome("lost", reason=f"it could never start ({self.info(waiting[0]).reason}).")
        elif not any(is_outdated(self.state, slot) for slot in waiting):
            return
        for slot in reversed(waiting):
            self.drop(slot)

    def submit(self, version: StageVersion, alone: bool) -> bool:
        """Add one job to the end of the chain. Returns whether another may follow in this round."""
        name = version.stage.name
        slots = self.chains[name]
        live = [
            slot for slot in slots if slot.outcome in (None, "started") and self.info(slot).state != "ended"
        ]
        if (live and live[-1].job is None) or (self.patient and self.too_soon(slots)):
            return False
        after = (
            live[-1].job if live and live[-1].intent["scheduler"] == version.stage.site.scheduler else None
        )
        if live and after is None:
            return False  # the stage has moved to another scheduler, which cannot wait for this one
        slot = add_slot(self.state, version, len(slots) + 1, after, self.excluded, self.own)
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
        # What a compute node is refused, a login node may be granted, so only the latter's refusal is final.
        if kind == "refused" and alone and not live and self.own is None:
            announce(self.state, version, StageFailure(reason=f"The scheduler refused its job: {slot.error}"))
        return False

    def too_soon(self, slots: list[JobSlot]) -> bool:
        failures = []
        for slot in reversed(slots):
            if not slot.error:
                break
            if slot.intent["claimer"]["host"] == socket.gethostname():
                failures.append(slot.intent["time"])
        return is_too_soon_to_resubmit(failures, clock.now())

    def jobs_without_progress(self, version: StageVersion) -> list[NoProgressJob]:
        state, name = self.state, version.stage.name
        since, continued = (
            state.history.generation(version).progress_slot,
            state.commands.number("continue", name),
        )
        without_progress = []
        for slot in self.chains[name][since:]:
            left = state.history.stage(name).job_exits.get(slot.number)
            kind = left.kind if left else None
            if (
                slot.intent["generation"] == version.generation
                and {**slot.intent, **(slot.outcome_record or {})}["order"] >= continued
                and (slot.outcome == "lost" or (slot.outcome == "started" and not self.is_working(slot)))
                and kind not in BLAMELESS
            ):
                timed_out = "walltime" in (kind, self.info(slot).ending)
                without_progress.append(
                    NoProgressJob(timed_out, left.reason if left else self.exit_reason(slot))
                )
        return without_progress

    def exit_reason(self, slot: JobSlot) -> str:
        """Why a job that left no word of its own has ended."""
        if reason := (slot.outcome_record or {}).get("reason"):
            return str(reason)
        info = self.info(slot)
        said = f"job {slot.job} ended ({info.ending or info.reason or 'the scheduler does not say why'})"
        try:
            with open(self.state.run.scheduler_log(slot.stage, slot.number), "rb") as file:
                file.seek(max(0, file.seek(0, 2) - 300))
                last = file.read().decode(errors="replace").strip().splitlines()[-1]
        except (OSError, IndexError) as error:
            log.debug("Job %s left no output: %r", slot.job, error)
            return f"{said}."
        return f'{said} with "{last}".'

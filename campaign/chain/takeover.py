"""How one job takes over from another."""

import logging
import threading

from campaign.base import clock, liveness
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.chain.job_status import query_jobs, scheduler_of
from campaign.journal.events import AttemptEnded
from campaign.journal.lease import Lease, Superseded, newest_lease
from campaign.journal.progress_file import read_progress
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.policy.job_exit import OWN_FAILURE_CODE, STORAGE_FAILURE_CODE
from campaign_providers.jobs import JobInfo, SchedulerError

OVERLAP_SECONDS = 20  # for which a job that was released early waits for its predecessor to be gone
LONGEST_PAUSE = 30

log = logging.getLogger(__name__)


def holder_of(state: State, stage: str, lease: Lease) -> JobSlot | None:
    """The slot of the job that took the lease, if a job of the chain did."""
    number = lease.slot
    if number is None and lease.number and lease.holder.get("lost"):  # then the last job to train held it
        number = max((attempt.slot for attempt in state.history.stage(stage).attempts), default=None)
    return next((slot for slot in state.slots(stage) if slot.number == number), None) if number else None


def take_lease(state: State, own: JobSlot, signalled: threading.Event) -> tuple[Lease, bool] | None:
    """The new lease, and whether the last one was released. None if its holder still runs.

    A scheduler that does not answer frees no lease.
    """
    began, pause = clock.monotonic(), 0.5
    while True:
        liveness.tick()
        last = newest_lease(state.run.leases(own.stage))
        holder = holder_of(state, own.stage, last)
        if holder and holder.number > own.number:
            return None
        released = last.released
        info = None if released or not holder else query_jobs(state.run, [holder])[own.stage, holder.number]
        if info is None or info.state == "ended":
            try:
                lease = last.take_next(own.number, own.job)
            except Superseded:
                log.debug("Another process took lease %d first.", last.number + 1)
            else:
                close_open_attempt(state, own.stage, _why_it_ended(holder.job if holder else None, info))
                return lease, released
        elif info.state != "unknown" and clock.monotonic() - began > OVERLAP_SECONDS:
            return None
        pause = min(1.5 * pause, LONGEST_PAUSE)
        if clock.wait(signalled, pause):
            return None


def _why_it_ended(job: str | None, info: JobInfo | None) -> Diagnosis:
    """Why an attempt ended with its job, from what the scheduler says of that."""
    how, code = (info.ending, info.exit_code) if info else (None, None)
    evidence = (info.reason,) if info and info.reason else ()
    if code == STORAGE_FAILURE_CODE:
        return Diagnosis("storage", Cause.STORAGE, f"Job {job} left during a storage outage.", (), evidence)
    if code == OWN_FAILURE_CODE:
        return Diagnosis(
            "software", Cause.INTERNAL, f"Job {job} failed in campaign's own code.", (), evidence
        )
    return Diagnosis(
        "hardware" if how == "node-failure" else "scheduler",
        Cause.WALLTIME if how == "walltime" else Cause.PREEMPTED,
        f"Job {job} ended under it ({how or 'killed'}).",
        evidence=evidence,
    )


def close_open_attempt(state: State, stage: str, why: Diagnosis) -> None:
    """Record the end of the stage's last attempt, if its job did not get to do so."""
    state.refresh()
    attempts = state.history.stage(stage).attempts
    if not attempts or attempts[-1].ended is not None:
        return
    attempt = attempts[-1]
    progress = read_progress(state.run.progress_file(stage), attempt.number)
    ended = AttemptEnded(
        attempt=attempt.number,
        last_seen=progress.time if progress else attempt.started,
        scope=why.scope,
        cause=why.cause.value,
        blame=why.blame,
        reason=why.reason,
        evidence=why.evidence,
        action="handover",
        decision="the successor takes over",
        step=progress.step if progress else None,
        longest_gap=0,
        counts=False,
    )
    state.record(state.version_in(attempt.revision, stage), ended)


def waiting_successors(state: State, own: JobSlot) -> list[JobSlot]:
    """The later jobs of its chain that are submitted and have not started."""
    return [
        slot for slot in state.slots(own.stage) if slot.number > own.number and slot.job and not slot.outcome
    ]


def release_successor(state: State, own: JobSlot) -> None:
    """A job with a dead node takes minutes to leave the queue, and its successor need not wait for that."""
    for slot in waiting_successors(state, own)[:1]:
        try:
            scheduler_of(state.run, slot).release(slot.job or "")
        except SchedulerError as error:
            log.info("Job %s will wait until this one has left the queue: %s", slot.job, error)

"""How one job takes over from another."""

import contextlib
import threading
import time

from campaign.base.diagnosis import Cause
from campaign.base.disk import read_record
from campaign.chain.job_status import query_jobs, scheduler_of
from campaign.journal.lease import Lease, Superseded, newest_lease
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign_providers.jobs import JobInfo, SchedulerError

OVERLAP_SECONDS = 20  # for which a job that was released early waits for its predecessor to be gone
LONGEST_PAUSE = 30


def take_lease(state: State, own: JobSlot, signalled: threading.Event) -> tuple[Lease, bool] | None:
    """The new lease, and whether the last one was released. None if its holder still runs.

    A scheduler that does not answer frees no lease.
    """
    began, pause = time.monotonic(), 0.5
    while True:
        last = newest_lease(state.run.leases(own.stage))
        holder = state.links(own.stage)[last.holder["link"] - 1] if last.number else None
        if holder and holder.number > own.number:
            return None
        released = last.released
        info = None if released or not holder else query_jobs(state.run, [holder])[own.stage, holder.number]
        if info is None or info.state == "ended":
            with contextlib.suppress(Superseded):
                lease = last.succeed({"link": own.number, "job": own.job})
                close_open_attempt(state, own.stage, info)
                return lease, released
        elif info.state != "unknown" and time.monotonic() - began > OVERLAP_SECONDS:
            return None
        if signalled.wait(pause := min(1.5 * pause, LONGEST_PAUSE)):
            return None


def close_open_attempt(state: State, stage: str, info: JobInfo | None, lost_head: str | None = None) -> None:
    """Record the end of an attempt whose job did not live to do so."""
    state.refresh()
    attempts = state.history.stages[stage].attempts
    if not attempts or attempts[-1].ended is not None:
        return
    attempt, how = attempts[-1], info.ending if info else None
    pulse = read_record(state.run.pulse(stage)) or {}
    pulse = pulse if pulse.get("attempt") == attempt.number else {}
    scope, cause, reason = (
        "scheduler",
        Cause.PREEMPTED,
        f"Job {attempt.job} ended under it ({how or 'killed'}).",
    )
    if lost_head:
        scope, cause, reason = "hardware", Cause.BAD_HOST, f"The head node {lost_head} stopped answering."
    elif how == "node-failure":
        scope = "hardware"
    elif how == "walltime":
        cause = Cause.WALLTIME
    state.record(
        "attempt-ended",
        state.declared_in(attempt.revision, stage),
        attempt=attempt.number,
        last_seen=pulse.get("time", attempt.started),
        scope=scope,
        cause=cause.value,
        blame=[lost_head] if lost_head else [],
        reason=reason,
        evidence=[info.reason] if info and info.reason else [],
        action="handover",
        decision="the successor takes over",
        step=pulse.get("step"),
        longest_gap=0,
        counts=False,
    )


def release_successor(state: State, own: JobSlot) -> None:
    """A job with a dead node takes minutes to leave the queue, and its successor need not wait for that."""
    waiting = [link for link in state.links(own.stage)[own.number :] if link.job and not link.fate]
    for link in waiting[:1]:
        with contextlib.suppress(SchedulerError):
            scheduler_of(state.run, link).release(link.job or "")

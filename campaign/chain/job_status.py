"""What the scheduler says of the chains' slots."""

import logging
import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import psutil

from campaign.base import clock
from campaign.base.disk import Record
from campaign.base.files import exists
from campaign.base.storage import retrying
from campaign.chain.teams import if_hidden
from campaign.journal.layout import RunDir
from campaign.journal.slots import JobSlot
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobInfo, Scheduler, SchedulerError

SUBMISSION_SECONDS = 300  # after which a claim with no job is abandoned, whoever holds it
SECOND_LOOK_SECONDS = 2.0  # a controller that has just woken may answer before it has read its backlog
LATE_JOB_SECONDS = 120  # for which a job is still looked for after its slot was withdrawn

JobStates = dict[tuple[str, int], JobInfo]

log = logging.getLogger(__name__)


def scheduler_of(run: RunDir, slot: JobSlot) -> Scheduler:
    return scheduler_client(slot.intent["scheduler"], run.local_jobs, slot.intent["account"])


def this_process() -> Record:
    return {"host": socket.gethostname(), "pid": os.getpid(), "since": psutil.Process().create_time()}


def may_be_alive(claimer: Record) -> bool:
    """For what `this_process` has returned. One on another host may always be."""
    if claimer["host"] != socket.gethostname():
        return True
    try:
        process = psutil.Process(claimer["pid"])
        return bool(abs(process.create_time() - claimer["since"]) < 2 and process.status() != "zombie")
    except psutil.Error:
        return False


def _still_submitting(slot: JobSlot) -> bool:
    if slot.submission or abs(clock.now() - slot.intent["time"]) > SUBMISSION_SECONDS:
        return False
    return may_be_alive(slot.intent["claimer"])


def job_of(slot: JobSlot, jobs: JobStates) -> JobInfo:
    """`jobs` may be a little old: a slot that it lacks is taken to be as the disk says."""
    known = jobs.get((slot.stage, slot.number))
    if slot.ending is not None:
        return slot.ended_job()
    if known is None or (known.state == "queued" and slot.outcome == "started"):
        return JobInfo(slot.job or "", "running" if slot.outcome == "started" else "queued")
    return known


@retrying
def query_jobs(
    run: RunDir, slots: Sequence[JobSlot], own: JobSlot | None = None, *, record_ended: bool = True
) -> JobStates:
    """Ask about every slot that has not ended, in one query per scheduler.

    With `record_ended`, what is learnt is written down, so that nobody asks again. `own` is known to run.
    """
    found: JobStates = {}
    batches: defaultdict[str, list[JobSlot]] = defaultdict(list)
    for slot in slots:
        if slot.ending is not None:
            found[slot.stage, slot.number] = slot.ended_job()
        elif own and own.folder == slot.folder:
            found[slot.stage, slot.number] = JobInfo(slot.job or "", "running")
        elif slot.job:
            batches[slot.intent["scheduler"]].append(slot)
        else:
            orphaned = any(_claimed_by(slot, other) and _has_ended(other, own) for other in slots)
            found[slot.stage, slot.number] = _look_for(run, slot, record_ended, orphaned)
    for batch in batches.values():
        answers = scheduler_of(run, batch[0]).status([slot.job or "" for slot in batch])
        for slot in batch:
            info = if_hidden(run, slot, answers[slot.job or ""])
            if info.name not in (None, slot.name):  # the id has gone to a stranger's job
                info = JobInfo(info.id, "ended")
            found[slot.stage, slot.number] = info
    if record_ended:
        try:
            _record_ended(run, [slot for batch in batches.values() for slot in batch], slots, found)
        except PermissionError as error:  # a teammate may look without the right to write here
            log.debug("Cannot record which jobs have ended: %s", error)
    return found


def _claimed_by(slot: JobSlot, other: JobSlot) -> bool:
    return bool(slot.intent["claimer"].get("link") == [other.stage, other.number])


def _has_ended(slot: JobSlot, own: JobSlot | None) -> bool:
    """A job of a chain knows that those before it have ended, once it has taken the lease."""
    return slot.ending is not None or bool(own and own.stage == slot.stage and own.number > slot.number)


def _record_ended(run: RunDir, asked: list[JobSlot], slots: Sequence[JobSlot], found: JobStates) -> None:
    for slot in asked:
        info = found[slot.stage, slot.number]
        if info.state != "ended":
            continue
        # A successor that vanishes while its predecessor runs counts against no retry limit.
        covered = any(
            old.stage == slot.stage
            and old.number < slot.number
            and found[old.stage, old.number].state != "ended"
            for old in slots
        )
        slot.set_outcome("withdrawn" if covered else "lost")
        slot.record_usage(
            nodes=info.nodes,
            started=info.started,
            ended=info.ended,
            noticed=clock.now(),
            logged=slot.outcome == "started" or exists(run.scheduler_log(slot.stage, slot.number)),
        )
        slot.record_ending(ending=info.ending, exit_code=info.exit_code, reason=info.reason)


def _look_for(run: RunDir, slot: JobSlot, record_ended: bool, orphaned: bool) -> JobInfo:
    """A slot with no job id: its submission is under way, timed out, or was cut short by a kill."""
    if not orphaned and _still_submitting(slot):
        return JobInfo("", "queued", reason="being submitted")
    scheduler = scheduler_of(run, slot)
    try:
        jobs = scheduler.find(slot.name)
        if not jobs and record_ended and slot.outcome is None:
            clock.sleep(SECOND_LOOK_SECONDS)
            jobs = scheduler.find(slot.name)
    except SchedulerError as error:
        return JobInfo("", "ended" if slot.outcome else "unknown", reason=str(error))
    if not record_ended:
        return jobs[0] if jobs else JobInfo("", "ended")
    if jobs:
        slot.record_submission(job=jobs[0].id, excluded=None)
        return jobs[0]
    slot.set_outcome("withdrawn", time=clock.now())
    if slot.job:  # its job has started meanwhile
        return replace(scheduler.status([slot.job])[slot.job], name=None)
    if clock.now() - (slot.outcome_record or {}).get("time", 0) > LATE_JOB_SECONDS:
        slot.record_ending()
    return JobInfo("", "ended")

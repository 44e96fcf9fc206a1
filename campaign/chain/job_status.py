"""What the scheduler says of the chains' links."""

import contextlib
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import psutil

from campaign.base.disk import Record
from campaign.journal.layout import RunDir
from campaign.journal.slots import JobSlot
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobInfo, Scheduler, SchedulerError

SUBMISSION_SECONDS = 300  # after which a claim with no job is abandoned, whoever holds it
SECOND_LOOK_SECONDS = 2.0  # a controller that has just woken may answer before it has read its backlog
LATE_JOB_SECONDS = 120  # for which a job is still looked for after its link was withdrawn

JobStates = dict[tuple[str, int], JobInfo]


def scheduler_of(run: RunDir, link: JobSlot) -> Scheduler:
    return scheduler_client(link.intent["scheduler"], run.local_jobs, link.intent["account"])


def this_process() -> Record:
    return {"host": socket.gethostname(), "pid": os.getpid(), "since": psutil.Process().create_time()}


def _still_submitting(link: JobSlot) -> bool:
    claimer = link.intent["claimer"]
    if link.submission or abs(time.time() - link.intent["time"]) > SUBMISSION_SECONDS:
        return False
    if claimer["host"] != socket.gethostname():
        return True
    try:
        process = psutil.Process(claimer["pid"])
        return bool(abs(process.create_time() - claimer["since"]) < 2 and process.status() != "zombie")
    except psutil.Error:
        return False


def query_jobs(
    run: RunDir, links: Iterable[JobSlot], own: JobSlot | None = None, *, settle: bool = True
) -> JobStates:
    """Ask about every link that has not ended, in one query per scheduler.

    With `settle`, what is learnt is written down, so that nobody asks again. `own` is known to run.
    """
    found: JobStates = {}
    batches: defaultdict[str, list[JobSlot]] = defaultdict(list)
    links = list(links)
    for link in links:
        if link.ending is not None:
            found[link.stage, link.number] = JobInfo(link.job or "", "ended", **link.ending)
        elif own and own.folder == link.folder:
            found[link.stage, link.number] = JobInfo(link.job or "", "running")
        elif link.job:
            batches[link.intent["scheduler"]].append(link)
        else:
            orphaned = any(_claimed_by(link, other) and _has_ended(other, own) for other in links)
            found[link.stage, link.number] = _look_for(run, link, settle, orphaned)
    for batch in batches.values():
        answers = scheduler_of(run, batch[0]).status([link.job or "" for link in batch])
        for link in batch:
            info = answers[link.job or ""]
            if info.name not in (None, link.name):  # the id has gone to a stranger's job
                info = JobInfo(info.id, "ended")
            found[link.stage, link.number] = info
    if settle:
        with contextlib.suppress(PermissionError):  # a teammate may look without the right to write here
            _settle([link for batch in batches.values() for link in batch], links, found)
    return found


def _claimed_by(link: JobSlot, other: JobSlot) -> bool:
    return bool(link.intent["claimer"].get("link") == [other.stage, other.number])


def _has_ended(link: JobSlot, own: JobSlot | None) -> bool:
    """A job of a chain knows that those before it have ended, once it has taken the lease."""
    return link.ending is not None or bool(own and own.stage == link.stage and own.number > link.number)


def _settle(asked: list[JobSlot], links: list[JobSlot], found: JobStates) -> None:
    for link in asked:
        info = found[link.stage, link.number]
        if info.state != "ended":
            continue
        # A successor that vanishes while its predecessor runs is no sign of a futile chain.
        covered = any(
            old.stage == link.stage
            and old.number < link.number
            and found[old.stage, old.number].state != "ended"
            for old in links
        )
        link.seal("withdrawn" if covered else "lost")
        link.record_ending(ending=info.ending, exit_code=info.exit_code, reason=info.reason)


def _look_for(run: RunDir, link: JobSlot, settle: bool, orphaned: bool) -> JobInfo:
    """A link with no job id: its submission is under way, timed out, or was cut short by a kill."""
    if not orphaned and _still_submitting(link):
        return JobInfo("", "queued", reason="being submitted")
    scheduler = scheduler_of(run, link)
    try:
        jobs = scheduler.find(link.name)
        if not jobs and settle and link.fate is None:
            time.sleep(SECOND_LOOK_SECONDS)
            jobs = scheduler.find(link.name)
    except SchedulerError as error:
        return JobInfo("", "ended" if link.fate else "unknown", reason=str(error))
    if not settle:
        return jobs[0] if jobs else JobInfo("", "ended")
    if jobs:
        link.record_submission(job=jobs[0].id, excluded=None)
        return jobs[0]
    link.seal("withdrawn", time=time.time())
    if link.job:  # its job has started meanwhile
        return replace(scheduler.status([link.job])[link.job], name=None)
    if time.time() - (link.outcome or {}).get("time", 0) > LATE_JOB_SECONDS:
        link.record_ending()
    return JobInfo("", "ended")

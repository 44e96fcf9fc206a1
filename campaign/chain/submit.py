"""Adding a slot to a chain, and taking one away. Each records its intent, acts, and records the result."""

import logging
import sys
from collections.abc import Mapping, Sequence

from campaign.base import clock
from campaign.base.disk import make_folder
from campaign.base.storage import may_pass, retrying
from campaign.chain.job_status import scheduler_of, this_process
from campaign.journal.layout import RunDir, job_name
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.requests import job_request
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobRequest, Scheduler, SchedulerError, Unanswered

log = logging.getLogger(__name__)


def slot_request(
    run: RunDir,
    stage: Stage,
    base_env: Mapping[str, str],
    number: int,
    name: str,
    after: str | None = None,
    exclude: Sequence[str] = (),
) -> JobRequest:
    return job_request(
        stage,
        name=name,
        command=(sys.executable, "-P", "-m", "campaign.chain.job", str(run.path), stage.name, str(number)),
        log=run.scheduler_log(stage.name, number),
        workdir=run.path,
        after=after,
        exclude=exclude,
        base_env=base_env,
    )


def add_slot(
    state: State,
    version: StageVersion,
    number: int,
    after: str | None,
    exclude: Sequence[str],
    own: JobSlot | None,
) -> JobSlot | None:
    """Claim the slot and submit its job. None if somebody else has claimed it first."""
    run, stage = state.run, version.stage
    intent = {
        "name": job_name(run.name, run.tag, stage.name, number),
        "run": str(run.path),
        "scheduler": stage.site.scheduler,
        "account": stage.site.account,
        "generation": version.generation,
        "revision": version.revision,
        "order": state.commands.last,
        "after": after,
        "claimer": {**this_process(), "link": own and [own.stage, own.number]},
        "time": clock.now(),
    }
    claims = run.slots(stage.name)
    if not claims.claim(number, intent):
        return None
    slot = JobSlot(stage.name, number, claims.path(number), intent)
    request = slot_request(run, stage, version.base_env, number, slot.name, after, exclude)
    make_folder(request.log.parent)
    try:
        job = _submit(scheduler_of(run, slot), request)
    except SchedulerError as error:
        slot.record_submission(error=str(error), kind=error.kind, time=clock.now())
        if error.kind != "unanswered" and slot.set_outcome("withdrawn"):
            slot.record_ending()
    else:
        slot.record_submission(job=job, excluded=list(exclude))
    return slot


def _submit(scheduler: Scheduler, request: JobRequest) -> str:
    """A storage error may have come before the job was queued or after, so it leaves that open."""
    try:
        return scheduler.submit(request)
    except OSError as error:
        if not may_pass(error):
            raise
        raise Unanswered(f"the storage failed during the submission ({error})") from error


def withdraw(run: RunDir, slot: JobSlot) -> bool:
    """Make sure that the slot's job never trains, and take it off the queue. False if it has started."""
    try:
        slot.set_outcome("withdrawn", time=clock.now())
    except PermissionError as error:  # a teammate's; the job will see the stop and leave
        log.debug("Cannot mark job %s as withdrawn: %s", slot.job, error)
    slot.refresh()
    if slot.outcome == "started":
        return False
    cancel(run, slot)
    return True


def cancel(run: RunDir, slot: JobSlot) -> None:
    """Only a job with both the slot's id and its unique name is ever cancelled."""
    if slot.job:
        try:
            retrying(scheduler_of(run, slot).cancel)(slot.job, slot.name)
        except SchedulerError as error:  # the next round finds it still there
            log.debug("Cannot cancel job %s just now: %s", slot.job, error)


def update_exclusions(state: State, slot: JobSlot, exclude: Sequence[str]) -> None:
    """Have a waiting job avoid these hosts, if it does not yet."""
    if slot.job and (slot.submission or {}).get("excluded") != list(exclude):
        version = state.plans.stages[slot.stage]
        request = slot_request(
            state.run,
            version.stage,
            version.base_env,
            slot.number,
            slot.name,
            slot.intent["after"],
            exclude,
        )
        try:
            retrying(scheduler_of(state.run, slot).exclude)(slot.job, request)
            slot.record_submission(job=slot.job, excluded=list(exclude))
        except (SchedulerError, PermissionError) as error:  # the job leaves them out in any case
            log.debug("Cannot pass the exclusions on to job %s just now: %s", slot.job, error)

"""Adding a link to a chain, and taking one away. Each records its intent, acts, and records the result."""

import contextlib
import sys
import time
from collections.abc import Mapping, Sequence

from campaign.chain.job_status import scheduler_of, this_process
from campaign.journal.layout import RunDir
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.requests import job_request
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobRequest, SchedulerError, Unanswered

_LONGEST_LABEL = 100


def job_name(campaign: str, tag: str, stage: str, number: int) -> str:
    return f"{f'{campaign}.{stage}'.replace('@', '.')[:_LONGEST_LABEL]}.{number}.{tag}"


def link_request(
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


def add_link(
    state: State,
    declared: StageVersion,
    number: int,
    after: str | None,
    exclude: Sequence[str],
    own: JobSlot | None,
) -> JobSlot | None:
    """Claim the link and submit its job. None if somebody else has claimed it first."""
    run, stage = state.run, declared.stage
    intent = {
        "name": job_name(run.name, run.tag, stage.name, number),
        "run": str(run.path),
        "scheduler": stage.site.scheduler,
        "account": stage.site.account,
        "generation": declared.generation,
        "revision": declared.revision,
        "order": state.orders.last,
        "after": after,
        "claimer": {**this_process(), "link": own and [own.stage, own.number]},
        "time": time.time(),
    }
    claims = run.links(stage.name)
    if not claims.claim(number, intent):
        return None
    link = JobSlot(stage.name, number, claims.path(number), intent)
    request = link_request(run, stage, declared.base_env, number, link.name, after, exclude)
    request.log.parent.mkdir(exist_ok=True)
    try:
        job = scheduler_of(run, link).submit(request)
    except SchedulerError as error:
        link.record_submission(error=str(error), kind=type(error).__name__.lower(), time=time.time())
        if not isinstance(error, Unanswered) and link.seal("withdrawn"):
            link.record_ending()
    else:
        link.record_submission(job=job, excluded=list(exclude))
    return link


def withdraw(run: RunDir, link: JobSlot) -> bool:
    """Make sure that the link's job never trains, and take it off the queue. False if it has started."""
    with contextlib.suppress(PermissionError):  # a teammate's; the job will see the stop and leave
        link.seal("withdrawn", time=time.time())
    link.refresh()
    if link.fate == "started":
        return False
    cancel(run, link)
    return True


def cancel(run: RunDir, link: JobSlot) -> None:
    """Only a job with both the link's id and its unique name is ever cancelled."""
    if link.job:
        with contextlib.suppress(SchedulerError):  # the next survey finds it still there
            scheduler_of(run, link).cancel(link.job, link.name)


def update_exclusions(state: State, link: JobSlot, exclude: Sequence[str]) -> None:
    if link.job and (link.submission or {}).get("excluded") != list(exclude):
        declared = state.declared[link.stage]
        request = link_request(
            state.run,
            declared.stage,
            declared.base_env,
            link.number,
            link.name,
            link.intent["after"],
            exclude,
        )
        with contextlib.suppress(
            SchedulerError, PermissionError
        ):  # tried again later, and the job leaves them out in any case
            scheduler_of(state.run, link).exclude(link.job, request)
            link.record_submission(job=link.job, excluded=list(exclude))

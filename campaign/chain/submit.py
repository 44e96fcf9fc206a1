"""Adding a slot to a chain, and taking one away. Each records its intent, acts, and records the result."""

import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from campaign.base import clock
from campaign.base.disk import Record, make_folder
from campaign.base.storage import may_pass, retrying
from campaign.chain.job_setup import setup_hooks
from campaign.chain.job_status import scheduler_of, this_process
from campaign.chain.teams import require_access
from campaign.journal.layout import RunDir, job_name
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.node.names import short_host
from campaign.spec.requests import job_request
from campaign_providers.jobs import JobRequest, QueueFull, Scheduler, SchedulerError, Unanswered

log = logging.getLogger(__name__)


def slot_request(
    run: RunDir,
    version: StageVersion,
    number: int,
    name: str,
    after: str | None = None,
    exclude: Sequence[str] = (),
) -> JobRequest:
    stage = version.stage
    request = job_request(
        stage,
        name=name,
        command=(sys.executable, "-P", "-m", "campaign.chain.job", str(run.path), stage.name, str(number)),
        log=run.scheduler_log(stage.name, number),
        workdir=run.path,
        after=after,
        exclude=exclude,
        base_env=version.base_env,
    )
    return replace(request, mail=stage.notify.mail, umask=run.umask, hooks=setup_hooks(run, version, number))


def _request(state: State, version: StageVersion, slot: JobSlot, exclude: Sequence[str]) -> JobRequest:
    after = slot.intent["after"]
    request = slot_request(state.run, version, slot.number, slot.name, after, exclude)
    return _as_reserved(_with_last_jobs_hosts(request, state), slot)


def _as_reserved(request: JobRequest, slot: JobSlot) -> JobRequest:
    """Under a budget, a job may be no longer and no larger than its slot says."""
    if "walltime" not in slot.intent:
        return request
    walltime, nodes = min(request.walltime, slot.intent["walltime"]), slot.intent["nodes"]
    shortest = request.min_walltime if request.min_walltime and request.min_walltime < walltime else None
    most = min(nodes, request.max_nodes or nodes)
    return replace(request, walltime=walltime, min_walltime=shortest, max_nodes=most)


def _with_last_jobs_hosts(request: JobRequest, state: State) -> JobRequest:
    """Say which excluded hosts the campaign's latest job was given, and which of them it lost.

    A scheduler tends to repeat its choice. If they left that job too few nodes to start training, the next
    has to be ready for all.
    """
    slots = (slot for name in state.plans.stages for slot in state.slots(name)) if request.exclude else ()
    started = [(slot.outcome_record or {}, slot) for slot in slots if slot.outcome == "started"]
    if not started:
        return request
    record, slot = max(started, key=lambda pair: pair[0].get("time", 0))
    history = state.history.stage(slot.stage)
    left = history.job_exits.get(slot.number)
    if left and left.kind == "short" and not any(attempt.slot == slot.number for attempt in history.attempts):
        return replace(request, likely_hosts=request.exclude)

    def excluded_among(hosts: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(map(short_host, hosts)).intersection(request.exclude)))

    given, lost = excluded_among(record.get("hosts", ())), excluded_among(slot.read_lost_hosts())
    return replace(request, likely_hosts=given, lost_hosts=lost)


def claim_slot(
    state: State, version: StageVersion, number: int, after: str | None, own: JobSlot | None, reserved: Record
) -> JobSlot | None:
    """None if somebody else has claimed it first.

    `reserved` is the job's share of a budget: `nodes`, `walltime`, and whether it is a `standby`.
    """
    run, stage = state.run, version.stage
    if own is None:
        require_access(state)
    intent = {
        **reserved,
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
    return JobSlot(stage.name, number, claims.path(number), intent)


def submit_slot(state: State, version: StageVersion, slot: JobSlot, exclude: Sequence[str]) -> JobSlot:
    """Submit the job of a slot that this process has claimed, and record how that went."""
    run = state.run
    request = _request(state, version, slot, exclude)
    make_folder(request.log.parent)
    try:
        job = _submit(scheduler_of(run, slot), request)
    except SchedulerError as error:
        is_full = isinstance(error, QueueFull)
        slot.record_submission(error=str(error), kind=error.kind, queue_full=is_full, time=clock.now())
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


def update_exclusions(state: State, slot: JobSlot, exclude: Sequence[str], *, revise: bool) -> None:
    """Have a waiting job avoid these hosts. With `revise`, also fit it to the nodes now in service."""
    version = state.plans.stages[slot.stage]
    stage, submission = version.stage, slot.submission or {}
    has_changed = submission.get("excluded") != list(exclude)
    may_vary = not stage.site.is_local and bool(exclude or stage.spares or stage.min_nodes)
    if slot.job and (has_changed or (revise and (may_vary or stage.site.scheduler_plugin.revises_jobs))):
        try:
            retrying(scheduler_of(state.run, slot).exclude)(slot.job, _request(state, version, slot, exclude))
            if has_changed:
                slot.record_submission(**submission | {"job": slot.job, "excluded": list(exclude)})
        except (SchedulerError, PermissionError) as error:  # the job leaves them out in any case
            log.debug("Cannot pass the exclusions on to job %s just now: %s", slot.job, error)

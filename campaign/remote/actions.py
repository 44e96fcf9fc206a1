"""What a site does for each request: the same as the command of that name."""

import logging
import time

from campaign.base.errors import BadInput, CampaignError
from campaign.chain import control
from campaign.journal.index import add_to_index
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.plan.apply import PlanChanged, declare, propose_plan, require_startable
from campaign.plan.branch import branch
from campaign.remote import site_paths
from campaign.remote.bundle import holds, unpack
from campaign.remote.idempotency import CampaignBaseline, IdempotencyKey, IdempotentCommands
from campaign.remote.protocol import Request
from campaign.report.preview import preview
from campaign.spec.load import load_plan
from campaign.spec.requests import warnings

NOTICE_SECONDS = 2  # for a running job to see an urgent stop, end its ranks and say why

log = logging.getLogger(__name__)


def read_baseline(request: Request) -> CampaignBaseline:
    try:
        directory = site_paths.run_directory(request)
        return CampaignBaseline.of(
            site_paths.open_campaign(directory) if is_run_directory(directory) else None
        )
    except (CampaignError, OSError) as error:
        log.debug("Cannot read the campaign before the request: %s", error)
        return CampaignBaseline()  # if it is tried again, it cannot tell which stops have come since


def run(request: Request, key: IdempotencyKey) -> tuple[State, list[str]]:
    directory, baseline = site_paths.run_directory(request), key.baseline
    existing = site_paths.open_campaign(directory) if is_run_directory(directory) else None
    if request.landed:
        site_paths.verified_transfer(request.landed)
    if request.files is not None:
        workdir, name = site_paths.workdir(request), request.name or ""
        if existing is None or not baseline.is_outdated(existing):
            unpack(request.files, workdir, name, directory)
        elif not holds(workdir / name, request.files):  # or another delivery of this request has frozen them
            raise _changed_since()
    file = site_paths.campaign_file(request)
    plan = load_plan(file, request.profile, site_paths.overrides(request))
    preview(plan, directory)  # refuses what no job script can say
    if existing is None:
        require_startable(plan.stages.values())
    new_plan = propose_plan(plan, file, directory)
    state = _with_key(State(RunDir.create(directory, plan.name), "remote"), key)
    add_to_index(state.run)
    try:
        start = declare(state, new_plan, request.update and not baseline.is_outdated(state))
    except PlanChanged:
        if request.update:
            raise _changed_since() from None
        raise
    lines = [*start.changes, *start.effects]
    if start.froze:
        lines.append(f"Froze {file.name} and its source in {state.run.path}.")
        lines += [f"warning: {warning}" for warning in warnings(plan)]
    continued = [
        name for name in start.continued if not (state.commands.stop(name) or state.snapshot.failure(name))
    ]
    if continued:
        lines.append(f"Continuing {', '.join(continued)}.")
    return state, lines


def _changed_since() -> BadInput:
    return BadInput("the campaign was changed after this request first came: send it again under a new key")


def add_branch(request: Request, key: IdempotencyKey) -> tuple[State, list[str]]:
    state = _open(request, key)
    artifact = request.artifact or ""
    if request.landed:
        artifact = str(site_paths.verified_transfer(request.landed))
    like, name = request.like or "", request.branch or ""
    added = branch(state, artifact, like, name, request.set, request.input)
    return state, [f"Added {name}, like {like}, from {artifact}." if added else f"{name} is there already."]


def stop(request: Request, key: IdempotencyKey) -> tuple[State, list[str]]:
    state = _open(request, key)
    stages = [state.stage_named(name).stage.name for name in request.stages] or None
    live = control.stop(state, stages, request.now)
    if request.now and any(slot.outcome == "started" for slot, _ in live):
        time.sleep(NOTICE_SECONDS)
        control.clear_queue(state, stages, cancel_running=True)
    return state, [f"Stopped {', '.join(request.stages) or state.run.name}."]


def _open(request: Request, key: IdempotencyKey) -> State:
    return _with_key(site_paths.open_campaign(site_paths.run_directory(request)), key)


def _with_key(state: State, key: IdempotencyKey) -> State:
    state.run.commands = IdempotentCommands(state, key)
    return state

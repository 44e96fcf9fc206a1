"""What a site does for each request: the same as the command of that name."""

import time

from campaign.base.errors import BadInput, CampaignError
from campaign.chain import control
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.plan.apply import PlanChanged, declare, propose_plan, require_startable
from campaign.plan.branch import branch
from campaign.remote import places
from campaign.remote.bundle import holds, unpack
from campaign.remote.ledger import FirstSight, GuardedCommands, Ticket
from campaign.remote.protocol import Request
from campaign.report.preview import preview
from campaign.spec.load import load_plan
from campaign.spec.requests import warnings

NOTICE_SECONDS = 2  # for a running job to see an urgent stop, end its ranks and say why


def look(request: Request) -> FirstSight:
    try:
        directory = places.run_directory(request)
        return FirstSight.of(places.open_campaign(directory) if is_run_directory(directory) else None)
    except (CampaignError, OSError):
        return FirstSight()  # if it is tried again, it cannot tell which stops have come since


def run(request: Request, ticket: Ticket) -> tuple[State, list[str]]:
    directory, sight = places.run_directory(request), ticket.sight
    existing = places.open_campaign(directory) if is_run_directory(directory) else None
    if request.landed:
        places.verified_landing(request.landed)
    if request.files is not None:
        workdir, name = places.workdir(request), request.name or ""
        if existing is None or not sight.is_outdated(existing):
            unpack(request.files, workdir, name, directory)
        elif not holds(workdir / name, request.files):  # it was not a twin of this request that froze them
            raise _overtaken()
    file = places.campaign_file(request)
    plan = load_plan(file, request.profile, places.overrides(request))
    preview(plan, directory)  # refuses what no job script can say
    if existing is None:
        require_startable(plan.stages.values())
    new_plan = propose_plan(plan, file, directory)
    state = _guarded(State(RunDir.create(directory, plan.name), "remote"), ticket)
    try:
        start = declare(state, new_plan, request.update and not sight.is_outdated(state))
    except PlanChanged:
        if request.update:
            raise _overtaken() from None
        raise
    lines = [*start.changes, *start.effects]
    if start.froze:
        lines.append(f"Froze {file.name} and its source in {state.run.path}.")
        lines += [f"warning: {warning}" for warning in warnings(plan)]
    if continued := [
        name for name in start.continued if not (state.commands.stop(name) or state.snapshot.failure(name))
    ]:
        lines.append(f"Continuing {', '.join(continued)}.")
    return state, lines


def _overtaken() -> BadInput:
    return BadInput("the campaign was changed after this request first came: send it again under a new key")


def add_branch(request: Request, ticket: Ticket) -> tuple[State, list[str]]:
    state = _open(request, ticket)
    artifact = request.artifact or ""
    if request.landed:
        artifact = str(places.verified_landing(request.landed))
    like, name = request.like or "", request.branch or ""
    added = branch(state, artifact, like, name, request.set, request.input)
    return state, [f"Added {name}, like {like}, from {artifact}." if added else f"{name} is there already."]


def stop(request: Request, ticket: Ticket) -> tuple[State, list[str]]:
    state = _open(request, ticket)
    stages = [state.stage_named(name).stage.name for name in request.stages] or None
    live = control.stop(state, stages, request.now)
    if request.now and any(slot.outcome == "started" for slot, _ in live):
        time.sleep(NOTICE_SECONDS)
        control.clear_queue(state, stages, cancel_running=True)
    return state, [f"Stopped {', '.join(request.stages) or state.run.name}."]


def _open(request: Request, ticket: Ticket) -> State:
    return _guarded(places.open_campaign(places.run_directory(request)), ticket)


def _guarded(state: State, ticket: Ticket) -> State:
    state.run.commands = GuardedCommands(state, ticket)
    return state

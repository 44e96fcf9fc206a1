"""`campaign run`: freeze a campaign file, queue its jobs, and follow them."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import say

if TYPE_CHECKING:
    from campaign.chain.reconcile import ReconcileResult
    from campaign.journal.state import State


def run(
    file: options.File,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the first jobs are queued.")] = False,
    profile: options.Profile = None,
    overrides: options.Set = None,
    update: Annotated[
        bool, typer.Option("--update", help="Apply changes to the file or the source.")
    ] = False,
    rerun: Annotated[
        list[str] | None,
        typer.Option(
            "--rerun", metavar="STAGE", help="Start this stage and those after it again from step 0."
        ),
    ] = None,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="For cron: only submit what is missing. Lifts no stop or failure."),
    ] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
    quiet: Annotated[
        bool,
        typer.Option("--quiet", help="With --repair: print, and exit 1, only for a new need of attention."),
    ] = False,
) -> None:
    """Start a campaign, reattach to it, or continue it after a stop or a failure. Ctrl-C only detaches."""
    from campaign.chain.reconcile import reconcile
    from campaign.cli.follow import follow
    from campaign.cli.status import finish
    from campaign.remote.transfers import advance_transfers
    from campaign.report.status import describe

    if repair and (update or rerun):
        raise BadInput("--repair changes nothing, so it does not go with --update or --rerun")
    if quiet and (as_json or not repair):
        raise BadInput("--quiet is for a timer, so it needs --repair and does not go with --json")
    state = _started_campaign(file, profile, overrides or [], directory, as_json) if repair else None
    if quiet and state is None:  # a timer does not know the --profile and --set that the user meant
        raise BadInput(f"{file} has not been started yet: use `campaign run` first")
    state = state or _apply_file(file, profile, overrides or [], directory, update, rerun or [], as_json)
    if repair:
        _find_clients(state)
    for line in advance_transfers(state):
        say(line, as_json)
    report = reconcile(state, repair=repair)
    if quiet:
        _finish_quietly(state, report)
    for slot in report.submitted:
        say(f"Queued job {slot.job} for {slot.stage}.", as_json)
    for stage, error in report.errors.items():
        say(f"Could not queue a job for {stage}: {error}", as_json)
    status = describe(state, report.jobs)
    if not (detach or repair):
        status = follow(state, status, as_json)
    finish(status, as_json)


def _find_clients(state: "State") -> None:
    """Cron's PATH often lacks the scheduler's clients, which the PATH of the first `run` had."""
    from campaign.chain.hook_environment import with_frozen_path

    for version in state.plans.stages.values():
        command = version.stage.site.scheduler_plugin.submit_command
        if command and not shutil.which(command):
            os.environ["PATH"] = with_frozen_path(os.environ.get("PATH", os.defpath), version)


def _finish_quietly(state: "State", report: "ReconcileResult") -> NoReturn:
    """Cron mails whatever is printed, and scrontab a failure, so each episode causes one mail."""
    from campaign.chain.stalls import is_news

    news = {name: alarm for name, alarm in report.alarms.items() if is_news(state.run, name, "output", alarm)}
    for name, alarm in news.items():
        say(f"{name} in {state.run.path} needs attention: {alarm.reason}")
    raise typer.Exit(int(bool(news)))


def _started_campaign(
    file: Path, profile: str | None, overrides: list[str], directory: Path | None, as_json: bool
) -> "State | None":
    """A repair goes by what was frozen, so it works while the file is being edited. None if nothing was."""
    from campaign.plan.source_repair import repair_sources, require_code
    from campaign.spec.load import load_plan

    if directory is None:
        try:
            plan = load_plan(file, profile, overrides)
            directory = plan.folder / "runs" / plan.name
        except BadInput as error:
            try:
                directory = options.only_campaign(file.parent)
            except BadInput:
                raise error from None
    state = options.open_campaign(directory)
    repairs = repair_sources(state)
    require_code(repairs)
    for line in (line for repair in repairs for line in repair.lines()):
        say(line, as_json)
    return state if state.plans.stages else None


def _apply_file(
    file: Path,
    profile: str | None,
    overrides: list[str],
    directory: Path | None,
    update: bool,
    rerun: list[str],
    as_json: bool,
) -> "State":
    from campaign.journal.layout import RunDir, is_run_directory
    from campaign.plan.apply import declare, propose_plan, require_startable
    from campaign.report.preview import preview
    from campaign.spec.load import load_plan

    plan = load_plan(file, profile, overrides)
    directory = directory or plan.folder / "runs" / plan.name
    warnings = preview(plan, directory)["warnings"]  # it refuses what no job script can say
    if not is_run_directory(directory):
        require_startable(plan.stages.values())
    new_plan = propose_plan(plan, file, directory, rerun)
    state = options.open_campaign(RunDir.create(directory, plan.name).path, needs_plans=False)
    start = declare(state, new_plan, update)
    lines = [*start.changes, *start.effects]
    if start.froze:
        count = len(new_plan.source.hashes)
        copy = state.run.sources / (state.plans.latest_source("file") or "")
        files = "file" if count == 1 else "files"
        listed = f" ({', '.join(new_plan.source.hashes)})" if 0 < count <= 6 else ""
        lines.append(f"Froze {file.name} and {count} source {files}{listed} in {copy}.")
        lines += [f"warning: {warning}" for warning in warnings]
    if start.continued:
        lines.append(f"Continuing {', '.join(start.continued)}.")
    for line in lines:
        say(line, as_json)
    return state

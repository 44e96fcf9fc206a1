"""`campaign forecast`: reads the assumptions from its flags, and prints the simulation's result."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say

if TYPE_CHECKING:
    from campaign.journal.state import State
    from campaign.spec.stage import Stage


def _duration(flag: str, meaning: str) -> Any:
    return typer.Option(flag, metavar="TIME", help=meaning)


def forecast(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The campaign file.")] = None,
    nodes: Annotated[
        int | None, typer.Option(help="Nodes that train; with a FILE, in its largest stage.")
    ] = None,
    node_mtbf: Annotated[
        str | None, _duration("--node-mtbf", "Between one node's failures: the site's prior, or 3y.")
    ] = None,
    trace_file: Annotated[
        Path | None,
        typer.Option("--trace", metavar="FILE", help="Faults to replay: a CSV, or InfiniteHBD's JSON."),
    ] = None,
    trace_nodes: Annotated[
        int | None, typer.Option(help="Nodes that the trace watched, failed or not.", min=1, max=10**7)
    ] = None,
    trainer: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="own, ordered, mirror or replicas: what the largest stage can do."),
    ] = None,
    own_interval: Annotated[
        str | None, _duration("--own-interval", "Between the saves of a trainer that takes no advice: 1h.")
    ] = None,
    failure_save_cost: Annotated[
        str | None, _duration("--failure-save-cost", "Of a whole save after a failure: the checkpoint cost.")
    ] = None,
    checkpoint_cost: Annotated[
        str | None, _duration("--checkpoint-cost", "For which a save stalls training: 10s.")
    ] = None,
    restart_cost: Annotated[
        str | None, _duration("--restart-cost", "From one attempt's end to the next one's first step: 2m.")
    ] = None,
    queue_wait: Annotated[str | None, _duration("--queue-wait", "A job's mean wait: 1h.")] = None,
    work: Annotated[
        list[str] | None,
        typer.Option(metavar="[STAGE=]TIME", help="Training time if nothing fails: 30 walltimes."),
    ] = None,
    site: Annotated[str | None, typer.Option(help="Without a FILE: the site whose queues apply.")] = None,
    walltime: Annotated[
        str | None, _duration("--walltime", "Of a job: the file's, the queue's longest, or 24h.")
    ] = None,
    spares: Annotated[
        int | None, typer.Option(help="Spares to simulate: the file's, or as advised.", min=0)
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same forecast.")] = 0,
    profile: options.Profile = None,
    overrides: options.Set = None,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="A run to take costs from: runs/NAME beside the FILE.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Simulate failures, and give the MTBF, checkpoint interval, spares, jobs and goodput to expect."""
    from campaign.forecast.abilities import KINDS
    from campaign.forecast.assumptions import Assumptions
    from campaign.forecast.request import JobShape, read_duration, read_work, reshape, stage_for_nodes
    from campaign.forecast.summary import ForecastRequest, make_forecast
    from campaign.forecast.text import describe
    from campaign.forecast.trace import read_trace
    from campaign.report.measured_costs import measure_stages

    if trainer not in (None, *KINDS):
        raise BadInput(f"--trainer must be one of {', '.join(KINDS)}, not {trainer}")
    if trace_file and node_mtbf:
        raise BadInput("a trace has its own failure rate: drop --node-mtbf or --trace")
    if trace_nodes and not trace_file:
        raise BadInput("--trace-nodes needs --trace")
    if file is None and (profile or overrides):
        raise BadInput("--profile and --set need a campaign file")
    if site and (file or directory):
        raise BadInput(f"a campaign file names its own site: pass --set site.name={site} instead")
    typed = {
        "save": read_duration("--checkpoint-cost", checkpoint_cost, least=0),
        "failure_save": read_duration("--failure-save-cost", failure_save_cost, least=0),
        "own_interval": read_duration("--own-interval", own_interval),
        "restart": read_duration("--restart-cost", restart_cost, least=0),
        "queue_wait": read_duration("--queue-wait", queue_wait, least=0),
    }
    trace = read_trace(trace_file, trace_nodes) if trace_file else None
    mtbf = trace.node_mtbf if trace else read_duration("--node-mtbf", node_mtbf)
    shape = JobShape(nodes, spares, read_duration("--walltime", walltime))
    stages, folder, state = _open(file, profile, overrides or [], directory)
    stages = reshape(stages, shape) if stages else [stage_for_nodes(shape, site, mtbf)]
    given = Assumptions.of_site(stages[0].site)
    request = ForecastRequest(
        stages,
        given.replaying(trace) if trace else replace(given, node_mtbf=mtbf or given.node_mtbf),
        read_work(work or (), stages),
        seed,
        typed={name: seconds for name, seconds in typed.items() if seconds is not None},
        measured=measure_stages(state, stages) if state else {},
        trainer=trainer,
        folder=folder,
    )
    report = make_forecast(request)
    if as_json:
        print_json(report)
    else:
        say(describe(report))


def _open(
    file: Path | None, profile: str | None, overrides: list[str], directory: Path | None
) -> "tuple[list[Stage], Path, State | None]":
    """The file's stages or else the run's, the folder of their scripts, and the run if there is one."""
    from campaign.journal.layout import is_run_directory
    from campaign.spec.load import load_plan

    if file is not None:
        plan = load_plan(file, profile, overrides)
        usual = plan.folder / "runs" / plan.name
        directory = directory or (usual if is_run_directory(usual) else None)
        return (
            list(plan.running.values()),
            plan.folder,
            options.open_campaign(directory) if directory else None,
        )
    if directory is None:
        return [], Path(), None
    state = options.open_campaign(directory)
    versions = [
        each for each in state.plans.stages.values() if each.origin != "every" and not each.stage.sweep
    ]
    if not versions:
        raise BadInput(f"{directory} has no stages: give its campaign file")
    return [version.stage for version in versions], Path(versions[0].folder), state

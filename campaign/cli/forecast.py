"""`campaign forecast`: reads the assumptions from its flags, and prints the simulation's result."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say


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
    as_json: options.Json = False,
) -> None:
    """Simulate failures, and give the MTBF, checkpoint interval, spares, jobs and goodput to expect."""
    from campaign.forecast.assumptions import Assumptions
    from campaign.forecast.request import JobShape, read_duration, read_work, reshape, stage_for_nodes
    from campaign.forecast.summary import ForecastRequest, make_forecast
    from campaign.forecast.text import describe
    from campaign.spec.load import load_plan

    typed = {
        "node_mtbf": read_duration("--node-mtbf", node_mtbf),
        "save": read_duration("--checkpoint-cost", checkpoint_cost, least=0),
        "restart": read_duration("--restart-cost", restart_cost, least=0),
        "queue_wait": read_duration("--queue-wait", queue_wait, least=0),
    }
    assumed: dict[str, Any] = {name: seconds for name, seconds in typed.items() if seconds is not None}
    shape = JobShape(nodes, spares, read_duration("--walltime", walltime))
    if file is None:
        if profile or overrides:
            raise BadInput("--profile and --set need a campaign file")
        stages = [stage_for_nodes(shape, site, typed["node_mtbf"])]
    elif site:
        raise BadInput(f"a campaign file names its own site: pass --set site.name={site} instead")
    else:
        stages = reshape(list(load_plan(file, profile, overrides or ()).stages.values()), shape)
    given = replace(Assumptions.of_site(stages[0].site), **assumed)
    report = make_forecast(ForecastRequest(stages, given, read_work(work or (), stages), seed))
    if as_json:
        print_json(report)
    else:
        say(describe(report))

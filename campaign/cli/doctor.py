"""`campaign doctor`: tries a site with two short jobs, and prints each check's result."""

from pathlib import Path
from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say


def doctor(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Try this campaign file's site and Python.")
    ] = None,
    site: Annotated[
        str | None, typer.Option(help="A built-in site or a site file; by default the one found.")
    ] = None,
    profile: options.Profile = None,
    overrides: options.Set = None,
    nodes: Annotated[
        int,
        typer.Option(
            min=1,
            help="Two also try the network and a swap. "
            "If left out, two are taken on a site that is known to have them.",
        ),
    ] = 1,
    min_bandwidth: Annotated[
        float, typer.Option(min=0, metavar="GB/S", help="Fail if an all-reduce over the nodes is slower.")
    ] = 0,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for the queue.")] = "30m",
    directory: Annotated[
        Path | None, typer.Option("--dir", help="A folder that compute nodes see; by default here.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Try a site's whole stack with two short jobs, and report what works. Exits 1 if anything does not."""
    from campaign.base.durations import parse_duration
    from campaign.doctor.examine import examine
    from campaign.doctor.stage import DoctorOptions
    from campaign.doctor.verdict import verdict_lines

    source = context.get_parameter_source("nodes")
    given = None if source is None or source.name == "DEFAULT" else nodes
    asked = DoctorOptions(file, site, profile, overrides or (), given, min_bandwidth * 1e9)
    verdict = examine(asked, parse_duration(timeout), directory or Path(), lambda line: say(line, as_json))
    if as_json:
        print_json(verdict)
    else:
        for line in verdict_lines(verdict):
            say(line)
    raise typer.Exit(int(not verdict["ok"]))

"""`campaign doctor`: tries a site with two short jobs, and prints each check's result."""

from pathlib import Path
from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say


def doctor(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Try the site of this campaign file.")
    ] = None,
    site: Annotated[
        str | None, typer.Option(help="A built-in site or a site file; by default the one found.")
    ] = None,
    profile: options.Profile = None,
    overrides: options.Set = None,
    nodes: Annotated[int, typer.Option(min=1, help="Two or more also try the network between them.")] = 1,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for the queue.")] = "30m",
    directory: Annotated[
        Path | None, typer.Option("--dir", help="A folder that compute nodes see; by default here.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Try a site with a tiny chain of two jobs, and report what works. Exits 1 if anything does not."""
    from campaign.base.durations import parse_duration
    from campaign.doctor import examine

    seconds = parse_duration(timeout)
    report = examine(
        file,
        site,
        profile,
        overrides or [],
        nodes,
        seconds,
        directory or Path(),
        lambda line: say(line, as_json),
    )
    if as_json:
        print_json(report)
    else:
        for check in report["checks"]:
            word = {True: "ok", False: "FAILED", None: "not tried"}[check["ok"]]
            detail = f": {check['detail']}" if check["detail"] else ""
            say(f"{word:<9} {check['name']}{detail}")
    raise typer.Exit(int(not report["ok"]))

"""`campaign hosts`: shows suspect and excluded hosts, and excludes or clears them by hand."""

import time
from pathlib import Path
from typing import Annotated

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say

app = typer.Typer(help="Show suspect and excluded hosts with their evidence, or change the list.")

Hosts = Annotated[
    list[str] | None, typer.Argument(metavar="HOST...", help="Names, or ranges such as n[1-4].")
]


@app.callback(invoke_without_command=True)
def hosts(context: typer.Context, directory: options.Dir = None, as_json: options.Json = False) -> None:
    context.obj = (directory, as_json)
    if context.invoked_subcommand is None:
        _show(directory, as_json)


@app.command()
def exclude(
    context: typer.Context,
    names: Hosts = None,
    reason: Annotated[str, typer.Option(help="For the record.")] = "Excluded by hand.",
    lasting: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Let it lapse after this.")
    ] = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Keep these hosts out of later attempts and jobs."""
    from campaign.base.durations import parse_duration

    if not names:
        raise BadInput("name the hosts to exclude")
    until = time.time() + parse_duration(lasting) if lasting else None
    _record_command(
        directory or context.obj[0], as_json or context.obj[1], names, {"reason": reason, "until": until}
    )


@app.command()
def clear(
    context: typer.Context,
    names: Hosts = None,
    every: Annotated[bool, typer.Option("--all", help="Clear every host.")] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Forget what is held against these hosts."""
    if bool(names) == every:
        raise BadInput("name the hosts to clear, or pass --all")
    _record_command(directory or context.obj[0], as_json or context.obj[1], names, None)


def _record_command(
    directory: Path | None, as_json: bool, names: list[str] | None, exclusion: dict[str, object] | None
) -> None:
    from campaign.chain.control import apply_exclusions
    from campaign.journal.commands import append_command
    from campaign.node.names import short_host
    from campaign.spec.hostfile import expand_hosts

    state = options.open_campaign(directory)
    chosen = [short_host(host) for host in expand_hosts(names)] if names else None
    append_command(state.run.commands, "exclude" if exclusion else "clear", chosen, **exclusion or {})
    apply_exclusions(state)
    _show(directory, as_json)


def _show(directory: Path | None, as_json: bool) -> None:
    from campaign.report.hosts import describe_hosts

    report = describe_hosts(options.open_campaign(directory))
    if as_json:
        print_json(report)
        return
    if not report["hosts"]:
        say("No host is excluded or suspect.")
    for host, record in report["hosts"].items():
        until = f" until {_when(record['until'])}" if record["until"] else ""
        condition = f"excluded{until}" if record["excluded"] else "in use"
        say(f"{host}: {condition}, suspicion {record['suspicion']:.2g}")
        for incident in record["incidents"]:
            where = (
                f"by {incident['by']}"
                if incident["by"]
                else f"in job {incident['job']} of {incident['stage']}"
            )
            say(f"  {_when(incident['time'])} {incident['verdict']} {where}: {incident['reason']}")
            for line in incident["evidence"]:
                say(f"    | {line}")


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))

"""`campaign explain`: prints the diagnosis of an attempt or of any log file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say


def explain(
    target: Annotated[str, typer.Argument(metavar="STAGE|LOG", help="A stage, or any log file.")],
    attempt: Annotated[int | None, typer.Option(help="By default, the stage's last one that failed.")] = None,
    exit_code: Annotated[int | None, typer.Option(help="Of the command that wrote the log.")] = None,
    hostfile: Annotated[Path | None, typer.Option(help="The hosts of the log's ranks, in order.")] = None,
    ranks_per_node: Annotated[int, typer.Option(min=1)] = 1,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Say why an attempt ended, whom that blames, and on what evidence."""
    from campaign.report.explain import explain_attempt, explain_log
    from campaign.spec.hostfile import read_hosts

    is_file = Path(target).exists() and not Path(target).is_dir()
    if exit_code is not None or hostfile or "/" in target or "." in target or (is_file and not directory):
        report = explain_log(
            Path(target), exit_code, read_hosts(hostfile) if hostfile else [], ranks_per_node
        )
    else:
        try:
            state = options.open_campaign(directory)
        except BadInput as error:
            raise BadInput(f"{target} is not a file, and {error}") from None
        report = explain_attempt(state, target, attempt)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    if report.get("number"):
        say(f"Attempt {report['number']} of {report['stage']}, in job {report['job']}:")
    say(report["reason"])
    say(f"scope: {report['scope']}")
    say(f"blame: {', '.join(report['blame']) or 'no host'}")
    if report.get("action"):
        say(f"action: {report['action']}, as {report['decision']}")
    for line in report["evidence"]:
        say(f"  | {line}")
    if report.get("log"):
        say(f"log: {report['log']}")

"""`campaign replay`: runs the loss guard over a past run's curve, and prints its verdicts."""

from pathlib import Path
from typing import Annotated, Any

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say


def replay(
    curve: Annotated[
        Path, typer.Argument(metavar="CURVE", help="A CSV export, JSON Lines, or a trainer's log.")
    ],
    column: Annotated[str | None, typer.Option(help="The loss's column, where several may be.")] = None,
    step_column: Annotated[str | None, typer.Option(help="The step's column, if it is not found.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="K=V", help="A guard setting, such as patience=500.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what the loss guard would have done with a past run."""
    from campaign.report.columns import Choice
    from campaign.report.curves import read_curve
    from campaign.report.replay import replay_curve
    from campaign.spec.guard import guard_settings

    settings = guard_settings(overrides or [])
    report = replay_curve(read_curve(curve, Choice(column, step_column)), settings)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    source = f"the column {report['column']}" if report["column"] else "the log"
    steps = f"steps {report['first_step']} to {report['last_step']}"
    say(f"{report['readings']:,} readings from {source}, {steps}.")
    if not report["numbered"]:
        say("It gives no steps, so each reading counts as one.")
    for verdict in report["verdicts"]:
        action = verdict["action"] if verdict["to_step"] is None else f"rollback to {verdict['to_step']}"
        say(f"step {verdict['step']}: {action}. {verdict['reason']}")
    if not any(verdict["action"] == "rollback" for verdict in report["verdicts"]):
        say("The guard would not have rolled back.")

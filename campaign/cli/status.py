"""`campaign status`: prints where a campaign stands, once or until it ends."""

import sys
import time
from typing import Annotated, Any, NoReturn

import typer

from campaign.cli import options
from campaign.cli.printing import print_json

WATCH_SECONDS = 1
QUEUE_SECONDS = 30  # between two questions to the scheduler while watching


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the campaign ends.")] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Show where a campaign stands. Exits 1 if it has failed, is stopped, or needs attention."""
    from campaign.cli.view import print_status
    from campaign.report.status import SETTLED, ask_and_report, describe

    state = options.open_campaign(directory)
    jobs, asked, shown = ask_and_report(state), time.monotonic(), None
    report = describe(state, jobs)
    while watch and report["state"] not in SETTLED:
        stages = report["stages"].values()
        changes = [report["attention"], *((s["state"], s["step"], len(s["attempts"])) for s in stages)]
        if sys.stdout.isatty() and not as_json:
            print("\x1b[H\x1b[J", end="")
            print_status(report)
        elif changes != shown and not as_json:
            print_status(report)
        shown = changes
        time.sleep(WATCH_SECONDS)
        state.refresh()
        if time.monotonic() - asked > QUEUE_SECONDS:
            jobs, asked = ask_and_report(state), time.monotonic()
        report = describe(state, jobs)
    finish(describe(state, ask_and_report(state)) if watch else report, as_json)


def finish(report: dict[str, Any], as_json: bool) -> NoReturn:
    from campaign.cli.view import print_status

    if as_json:
        print_json(report)
    else:
        print_status(report)
    raise typer.Exit(exit_code(report))


def exit_code(report: dict[str, Any]) -> int:
    """A site that runs an earlier release reports no `attention`."""
    return int(report["state"] in ("failed", "stopped", "stalled") or bool(report.get("attention")))

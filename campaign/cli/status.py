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
    """Show where a campaign stands. Exits 1 if it has failed, is stopped or has stalled."""
    from campaign.cli.view import print_status
    from campaign.report.status import SETTLED, ask_scheduler, describe

    state = options.open_campaign(directory)
    jobs, asked, shown = ask_scheduler(state), time.monotonic(), None
    report = describe(state, jobs)
    while watch and report["state"] not in SETTLED:
        changes = [
            (stage["state"], stage["step"], len(stage["attempts"])) for stage in report["stages"].values()
        ]
        if sys.stdout.isatty() and not as_json:
            print("\x1b[H\x1b[J", end="")
            print_status(report)
        elif changes != shown and not as_json:
            print_status(report)
        shown = changes
        time.sleep(WATCH_SECONDS)
        state.refresh()
        if time.monotonic() - asked > QUEUE_SECONDS:
            jobs, asked = ask_scheduler(state), time.monotonic()
        report = describe(state, jobs)
    finish(describe(state, ask_scheduler(state)) if watch else report, as_json)


def finish(report: dict[str, Any], as_json: bool) -> NoReturn:
    from campaign.cli.view import print_status

    if as_json:
        print_json(report)
    else:
        print_status(report)
    raise typer.Exit(int(report["state"] in ("failed", "stopped", "stalled")))

"""`campaign logs`: prints a stage's job logs in order, and can follow them."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json

FOLLOW_SECONDS = 0.25
FINAL_OUTPUT_SECONDS = 1


def logs(
    stage: Annotated[str, typer.Argument(metavar="STAGE")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the stage ends.")
    ] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Print a stage's output, across its attempts and jobs."""
    state = options.open_campaign(directory)
    state.stage_named(stage)
    offsets: dict[Path, int] = {}

    def files() -> list[Path]:
        """By job; of each, first what its script printed."""
        found = [
            path
            for name in state.plans.members_of(stage)
            for path in state.run.log(name, 0).parent.glob("job-*")
        ]
        return sorted(found, key=lambda path: (path.parent, path.stem, path.suffix == ".log"))

    def print_new() -> None:
        for path in files():
            with open(path, "rb") as log:
                log.seek(offsets.get(path, 0))
                while block := log.read(1 << 20):
                    sys.stdout.buffer.write(block)
                offsets[path] = log.tell()
        sys.stdout.buffer.flush()

    if as_json:
        lines = [line for path in files() for line in path.read_text(errors="replace").splitlines()]
        print_json({"stage": stage, "files": list(map(str, files())), "lines": lines})
        return
    print_new()
    while follow and state.status(stage).can_go_on:
        time.sleep(FOLLOW_SECONDS)
        state.refresh()
        if not state.status(stage).can_go_on:
            time.sleep(FINAL_OUTPUT_SECONDS)
        print_new()

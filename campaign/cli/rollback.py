"""`campaign rollback`: asks for a rollback, and waits until the later checkpoints are set aside."""

import time
from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say

LONGEST_WAIT_SECONDS = 60


def rollback(
    stage: Annotated[str, typer.Argument(metavar="STAGE")],
    to: Annotated[int, typer.Option(min=0, metavar="STEP", help="The last step to trust.")],
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Set the checkpoints after a step aside, and go on from the last one before them. Deletes nothing."""
    from campaign.chain.stage_run import StageRun
    from campaign.checkpoints.rollback import order_rollback, roll_back_if_idle

    state = options.open_campaign(directory)
    run = StageRun(state, state.running_stage(stage))
    resume = order_rollback(run, to)
    steps, give_up, pause = run.generation.rollbacks[-1].steps, time.monotonic() + LONGEST_WAIT_SECONDS, 0.1
    while run.generation.pending_rollback is not None and time.monotonic() < give_up:
        roll_back_if_idle(run, lambda line: say(line, as_json))
        pause = min(2 * pause, 5)
        time.sleep(pause)
        state.refresh()
    if as_json:
        print_json({"stage": stage, "to_step": resume or 0, "set_aside": steps})
        return
    later = "" if state.status(stage).state == "ready" else " once `campaign run` continues it"
    say(f"{stage} goes on from {'the start' if resume is None else f'step {resume}'}{later}.")

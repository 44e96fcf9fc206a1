"""`campaign stop`: records the stop, and waits for the jobs to save and leave the queue."""

import time
from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say

NOTICE_SECONDS = 2  # for a running job to see an urgent stop, end its ranks and say why
SLACK_SECONDS = 90


def stop(
    stages: Annotated[list[str] | None, typer.Argument(metavar="[STAGE]...", help="By default, all.")] = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a last checkpoint.")] = False,
    wait: Annotated[bool, typer.Option(help="Return only when the jobs have left the queue.")] = True,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """End the chain after a last checkpoint. `campaign run` continues it."""
    from campaign.chain import control
    from campaign.chain.teams import other_user
    from campaign.policy.grace import grace_seconds
    from campaign.report.status import current_status

    state = options.open_campaign(directory, needs_plans=False)
    names = [member for name in stages or state.plans.stages for member in state.plans.members_of(name)]
    chosen = [state.stage_named(name).stage for name in names]
    live = control.stop(state, stages or None, now)
    began, pause = time.monotonic(), 0.1
    timeout = SLACK_SECONDS / 3 if now else SLACK_SECONDS + max(map(grace_seconds, chosen), default=0)
    if wait and not now and any(slot.outcome == "started" for slot, _ in live):
        say("Waiting for a last checkpoint. The stop holds even if you press Ctrl-C.", as_json)
    while control.will_leave_soon(live) and (wait or now) and time.monotonic() - began < timeout:
        pause = min(1.5 * pause, 5)
        time.sleep(pause)
        overdue = now and time.monotonic() - began > NOTICE_SECONDS
        live = control.clear_queue(state, stages or None, cancel_running=overdue)
        # A teammate's job may only be hidden, and then its end shows on the disk.
        is_silent = all(info.state == "unknown" and not other_user(slot.folder) for slot, info in live)
        if is_silent or (overdue and not wait):
            break
    for slot, info in live:
        whose = f", which only {user} can cancel," if (user := other_user(slot.folder)) else ""
        job = f"Job {slot.job or slot.name} of {slot.stage}{whose}"
        say(f"{job} is still {info.state}; it will see the stop.", as_json)
    if as_json:
        print_json(current_status(state))
    else:
        say(f"Stopped {', '.join(stages) if stages else state.run.name}. `campaign run` continues it.")

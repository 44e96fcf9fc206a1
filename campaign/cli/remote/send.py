import time
from typing import Annotated

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say
from campaign.cli.remote.shared import someone_is_there

LONGEST_PAUSE_SECONDS = 30


def send(
    artifact: Annotated[
        str, typer.Argument(metavar="ARTIFACT", help="Such as checkpoint-729-hf or pretrain@9000.")
    ],
    url: Annotated[
        str,
        typer.Argument(metavar="globus://COLLECTION/PATH", help="With a final /, the folder to put it in."),
    ],
    wait: Annotated[bool, typer.Option(help="Otherwise the next `run --repair` sees it through.")] = True,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Copy an artifact and its manifest to a collection. It appears there whole or not at all."""
    from campaign.remote.errors import Unreachable
    from campaign.remote.sending import begin_send, describe_end, tend_send
    from campaign.remote.trips import connect

    if not url.startswith("globus://"):
        raise BadInput(f"expected globus://COLLECTION/PATH, not {url}")
    state = options.open_campaign(directory)
    mover = connect(someone_is_there() and not as_json)
    trip = begin_send(state, artifact, url, mover)
    told: set[str] = set()
    pause = 0.3
    while trip.outcome is None:
        try:
            lines = list(tend_send(state, trip, mover))
        except Unreachable as error:
            if not wait:
                raise
            lines = [f"{artifact} has to wait: {error}."]
        for line in (line for line in lines if line not in told):
            say(line, as_json)
        told.update(lines)
        if trip.outcome or not wait:
            break
        time.sleep(pause := min(1.5 * pause, LONGEST_PAUSE_SECONDS))
    if trip.outcome and describe_end(trip) not in told:
        say(describe_end(trip), as_json)
    failure = (trip.outcome or {}).get("failure")
    if as_json:
        word = "failed" if failure else "done" if trip.outcome else "transferring"
        print_json({"state": word, "url": trip.intent["url"], "task": trip.task, "reason": failure})
    raise typer.Exit(int(bool(failure)))

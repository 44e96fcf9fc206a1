"""`campaign remote send`: transfers an artifact to a Globus collection, and waits for it."""

import time
from typing import Annotated

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say
from campaign.cli.remote.shared import is_interactive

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
    from campaign.remote.sending import advance_send, begin_send, describe_outcome
    from campaign.remote.transfer_attempts import connect

    if not url.startswith("globus://"):
        raise BadInput(f"expected globus://COLLECTION/PATH, not {url}")
    state = options.open_campaign(directory)
    globus = connect(is_interactive() and not as_json)
    attempt = begin_send(state, artifact, url, globus)
    told: set[str] = set()
    pause = 0.3
    while attempt.outcome is None:
        try:
            lines = list(advance_send(state, attempt, globus))
        except Unreachable as error:
            if not wait:
                raise
            lines = [f"{artifact} has to wait: {error}."]
        for line in (line for line in lines if line not in told):
            say(line, as_json)
        told.update(lines)
        if attempt.outcome or not wait:
            break
        pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)
        time.sleep(pause)
    if attempt.outcome and describe_outcome(attempt) not in told:
        say(describe_outcome(attempt), as_json)
    failure = (attempt.outcome or {}).get("failure")
    if as_json:
        word = "done" if attempt.outcome else "transferring"
        print_json(
            {
                "state": "failed" if failure else word,
                "url": attempt.intent["url"],
                "task": attempt.task,
                "reason": failure,
            }
        )
    raise typer.Exit(int(bool(failure)))

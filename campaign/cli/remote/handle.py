"""`campaign remote handle`: what the function on a Globus Compute endpoint runs, on the site."""

import json
import os
import sys
from typing import Annotated

import typer


def handle(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """The site's end of a call: one JSON request on standard input, one JSON reply on standard output."""
    from campaign.remote import handler
    from campaign.remote.protocol import LARGEST_REQUEST

    # Whatever else prints, such as a user's module on import or a child process, goes to standard error.
    with open(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        reply = handler.handle(sys.stdin.buffer.read(LARGEST_REQUEST + 1) if sys.stdin else b"")
        print(json.dumps(reply), file=channel)
    raise typer.Exit(reply["code"])

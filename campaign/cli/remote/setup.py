"""`campaign remote login` and `register`: what is done once before the other remote commands."""

from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say
from campaign.cli.remote.shared import connect


def login(
    collections: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COLLECTION]...", help="To consent to, besides those in globus.yaml."),
    ] = None,
) -> None:
    """Log in to Globus Compute and Transfer through a browser. The login is kept for later commands."""
    from campaign.remote.config import load_config
    from campaign.remote.errors import require_extra

    config = load_config()
    ids = {name: config.collection_id(name) for name in (*config.collections, *(collections or ()))}
    require_extra()
    from campaign.remote.login import log_in
    from campaign.remote.transfer_client import GlobusTransfer

    log_in()
    say("Logged in.")
    globus = GlobusTransfer(interactive=True)
    for name, collection in ids.items():
        problem = globus.problem_with(collection)
        say(f"{name}: {problem or 'can be reached'}.")


def register(
    group: Annotated[
        str | None, typer.Option(metavar="ID", help="Let this Globus group call it too.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone call it, as themselves.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Make a new id even if there is one.")] = False,
    as_json: options.Json = False,
) -> None:
    """Register the function that endpoints run, once, and print its id, for allow-lists and Flows."""
    from campaign.remote.registry import known_id

    known = None if again or group or public else known_id()
    function_id = known or connect(as_json).register(group, public)
    if as_json:
        print_json({"function_id": function_id})
    else:
        say(function_id)

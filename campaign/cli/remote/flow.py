"""`campaign remote flow`: writes a Globus Flow's definition and input schema."""

import json
from pathlib import Path
from typing import Annotated

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say
from campaign.cli.remote.shared import EndpointName, SiteDir, Update, given


def flow(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="The campaign file on the site.")
    ] = None,
    endpoint: EndpointName = None,
    slot: Annotated[
        str | None, typer.Option("--input", metavar="STAGE.NAME", help="The input that the data becomes.")
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Branch from what is transferred, like this stage.")
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="NEW", help="The branch's name.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Only repair; for a Timer.")] = False,
    transfer: Annotated[bool, typer.Option(help="Transfer something first.")] = True,
    profile: options.Profile = None,
    overrides: options.Set = None,
    update: Update = False,
    directory: SiteDir = None,
    out: Annotated[Path | None, typer.Option(help="The folder to write to; by default ./flow.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a Globus Flow and its input schema. What is not given here becomes an input of the Flow."""
    from campaign.base.disk import write_text
    from campaign.remote.config import load_config
    from campaign.remote.flow import Flow
    from campaign.remote.registry import known_id

    if like and (repair or not transfer):
        raise BadInput(
            "--like branches from what is transferred, so it goes with neither --repair nor --no-transfer"
        )
    config = load_config()
    chosen = config.endpoint(endpoint) if endpoint or len(config.endpoints) == 1 else None
    action = "branch" if like else "run"
    request = given(
        action="repair" if repair else action,
        file=file,
        dir=directory,
        profile=profile,
        set=overrides,
        update=update,
        input=slot,
        like=like,
        branch=name,
    )
    made = Flow(request, transfer and not repair, chosen, (chosen.function if chosen else None) or known_id())
    documents = {"definition": made.definition(), "input_schema": made.input_schema()}
    if out or not as_json:
        out = out or Path("flow")
        out.mkdir(parents=True, exist_ok=True)
        for kind, document in documents.items():
            write_text(out / f"{kind}.json", json.dumps(document, indent=2) + "\n")
        create = f"globus flows create TITLE {out}/definition.json --input-schema {out}/input_schema.json"
        say(f"Wrote the Flow. To deploy it: {create}", as_json)
    if as_json:
        print_json(documents)

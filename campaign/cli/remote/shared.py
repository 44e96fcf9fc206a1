"""What the remote commands share."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from campaign.cli.printing import say

if TYPE_CHECKING:
    from campaign.remote.client import Compute

EndpointName = Annotated[
    str | None, typer.Option("--endpoint", metavar="ID", help="Its id, or its name in globus.yaml.")
]
SiteDir = Annotated[str | None, typer.Option("--dir", metavar="DIR", help="The run directory on the site.")]
Update = Annotated[bool, typer.Option("--update", help="Adopt changes to the file or the source.")]


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def connect(as_json: bool) -> "Compute":
    from campaign.remote.errors import require_extra

    require_extra()
    from campaign.remote.client import Compute

    return Compute(is_interactive() and not as_json, lambda line: say(line, as_json=True))


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}

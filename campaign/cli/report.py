"""`campaign report`: writes the HTML page, or prints the same data as JSON."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from campaign.base.errors import BadInput, CampaignError
from campaign.cli import options
from campaign.cli.printing import print_json, say

PAGE = "report.html"


def report(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"Where to write it; {PAGE} in the run directory."
        ),
    ] = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Write one self-contained HTML page: timeline, metrics, lineage, hosts and node-hours."""
    from campaign.report.summary import summarize

    state = options.open_campaign(directory)
    if as_json and output is None:
        print_json(summarize(state))
        return
    if importlib.util.find_spec("jinja2") is None:
        raise CampaignError("the page needs Jinja2: pip install jinja2. `--json` works without it")
    from campaign.report.page.render import render

    path = output or state.run.path
    path = path / PAGE if path.is_dir() else path
    summary = summarize(state)
    _write(path, render(summary), state.run.path)
    if as_json:
        print_json({**summary, "page": str(path.absolute())})
    else:
        say(str(path))


def _write(path: Path, page: str, run_dir: Path) -> None:
    """The page shows commands and arguments, so it is no more readable than the run directory."""
    from campaign.base.disk import write_text
    from campaign.base.permissions import allowed_bits

    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be renamed over
            path.write_text(page, encoding="utf-8")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path.resolve(), page, 0o666 & allowed_bits(run_dir, path.resolve().parent))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; choose another place with --output") from None

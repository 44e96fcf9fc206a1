"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from campaign.base.errors import BadInput

if TYPE_CHECKING:
    from campaign.journal.state import State

File = Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file.")]
Dir = Annotated[
    Path | None,
    typer.Option("--dir", help="The run directory: runs/NAME beside the file, or the only one under ./runs."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Profile = Annotated[str | None, typer.Option("--profile", help="Apply one of the file's profiles.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="K=V", help="Override a key, such as sft.with.lr=1e-5.")
]


def only_campaign(folder: Path) -> Path:
    from campaign.journal.layout import is_run_directory

    found = sorted(path for path in (folder / "runs").glob("*") if is_run_directory(path))
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInput(
            f"there are several campaigns: choose one with --dir, among {', '.join(map(str, found))}"
        )
    if is_run_directory(folder):
        return folder
    raise BadInput(f"there is no campaign under {folder / 'runs'}: name its run directory with --dir")


def open_campaign(directory: Path | None, needs_plans: bool = True) -> "State":
    from campaign.journal.index import add_to_index
    from campaign.journal.layout import RunDir
    from campaign.journal.state import State

    run = RunDir(directory or only_campaign(Path()))
    try:
        run.expect(run.name)
    except PermissionError:
        raise BadInput(f"you may not read {run.path}: its owner can open it with chmod") from None
    is_owner = run.path.stat().st_uid == os.getuid()
    # The owner's jobs have to read what a teammate writes here, whichever group that belongs to.
    os.umask(run.umask if is_owner else 0o002)
    if is_owner:
        add_to_index(run)
    state = State(run)
    if needs_plans:
        state.plans.require_whole()
    return state

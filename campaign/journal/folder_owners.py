"""Who writes to a checkpoint folder that a user has named. It can lie outside any run directory."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from campaign.base.disk import Numbered
from campaign.journal.layout import RunDir, is_run_directory


class Owner(NamedTuple):
    run: RunDir
    stage: str


def owners_of(folder: Path) -> Numbered:
    """Beside the folder and not in it, where a trainer may list its checkpoints."""
    folder = folder.resolve()
    return Numbered(folder.parent / f".{folder.name}.campaign")


def owner(claims: Numbered, number: int) -> Owner | None:
    """None if there is no such claim, or its campaign is gone."""
    claim = claims.read(number) if number else None
    if claim and is_run_directory(Path(claim["run"])):
        return Owner(RunDir(Path(claim["run"])), claim["stage"])
    return None


def campaign_writing_in(path: Path) -> RunDir | None:
    """The one whose checkpoint folder holds this path."""
    for claims in map(owners_of, path.parents[:-1]):
        with contextlib.suppress(PermissionError):
            if found := owner(claims, claims.last()):
                return found.run
    return None

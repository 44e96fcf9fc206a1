"""Who writes to a checkpoint folder that a user has named. It can lie outside any run directory."""

import logging
from pathlib import Path
from typing import NamedTuple

from campaign.base.disk import Numbered
from campaign.journal.layout import RunDir, is_run_directory

log = logging.getLogger(__name__)


class Owner(NamedTuple):
    run: RunDir
    stage: str


def claims_name(folder_name: str) -> str:
    return f".{folder_name}.campaign"


def owners_of(folder: Path) -> Numbered:
    """The claims on a folder. They lie beside it, since a trainer may misread anything inside."""
    folder = folder.resolve()
    return Numbered(folder.parent / claims_name(folder.name))


def owner(claims: Numbered, number: int) -> Owner | None:
    """None if there is no such claim, or its campaign is gone."""
    claim = claims.read_if_there(number) if number else None
    if claim and is_run_directory(Path(claim["run"])):
        return Owner(RunDir(Path(claim["run"])), claim["stage"])
    return None


def owner_above(path: Path) -> Owner | None:
    """The stage that last claimed the nearest claimed folder around this path."""
    for claims in map(owners_of, path.parents[:-1]):
        try:
            if found := owner(claims, claims.last()):
                return found
        except PermissionError as error:
            log.debug("Cannot tell who writes in %s: %s", claims.folder, error)
    return None

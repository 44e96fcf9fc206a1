"""The two ways in which a checkpoint leaves its place: deleted, or set aside. Trainers use them too."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from campaign.base.disk import make_folder, remove, rename, scratch_name, sync
from campaign.base.files import names_in, status_of

SET_ASIDE_FOLDER = ".set-aside"  # in a checkpoint folder that the user named
COPIES_FOLDER = ".copies"  # in a checkpoint folder: our copies of a checkpoint that the trainer overwrites

_DELETED = "pruned"


def delete_checkpoint(path: Path) -> None:
    """It is first renamed out of sight, so that a kill leaves no half checkpoint under its name."""
    hidden = scratch_name(path.with_name(_DELETED))
    rename(path, hidden)
    remove(hidden)


def finish_deletions(folder: Path) -> None:
    """Delete what is left of deletions that were cut short."""
    for name in names_in(folder):
        if name.startswith(f".{_DELETED}."):
            remove(folder / name)


def move_aside(path: Path, aside: Path, name: str | None = None) -> Path:
    """Move a checkpoint into the folder `aside`, under a name that is free there. Returns where it lies."""
    make_folder(aside)
    names = _numbered(name or path.name)
    place = next(aside / each for each in names if not status_of(aside / each, follow_symlinks=False))
    rename(path, place)
    sync(path.parent)
    return place


def last_set_aside(aside: Path, name: str) -> Path | None:
    """Where `move_aside` last put something of this name."""
    taken = list(itertools.takewhile(names_in(aside).__contains__, _numbered(name)))
    return aside / taken[-1] if taken else None


def _numbered(name: str) -> Iterator[str]:
    """NAME, NAME.2, NAME.3 and so on."""
    return itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))

"""The two ways in which a checkpoint leaves its place: deleted, or set aside. Trainers use them too."""

import itertools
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


def move_aside(path: Path, shelf: Path, name: str | None = None) -> Path:
    """Move a checkpoint into `shelf`, where no trainer looks, and over nothing. Returns where it lies."""
    name = name or path.name
    make_folder(shelf)
    names = itertools.chain([name], (f"{name}.{turn}" for turn in itertools.count(2)))
    place = next(shelf / each for each in names if not status_of(shelf / each, follow_symlinks=False))
    rename(path, place)
    sync(path.parent)
    return place


def last_set_aside(shelf: Path, name: str) -> Path | None:
    """Where `move_aside` last put something of this name."""
    names = itertools.chain([name], (f"{name}.{turn}" for turn in itertools.count(2)))
    taken = list(itertools.takewhile(names_in(shelf).__contains__, names))
    return shelf / taken[-1] if taken else None

"""Makes a save that the job has ordered, and adds the script's own saves to the stage's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable

from .link import say, warn
from .saves import SaveFolders

AddUp = Callable[["list[float]"], "list[float]"]
ORDERED_SAVE = "ordered save"  # the topic of a warning


def write_ordered_save(
    folders: SaveFolders, name: str, write: Callable[[str], object], add_up: AddUp, leader: bool
) -> bool:
    """Collective. All ranks learn whether each part has gone well before they begin the next."""
    path = folders.scratch(name)
    parts: list[Callable[[], object]] = [
        lambda: os.makedirs(os.path.dirname(path), exist_ok=True),
        lambda: write(path),
        lambda: folders.commit(path) if leader else None,
    ]
    for part in parts:
        failure = ""
        try:
            part()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        if add_up([float(bool(failure))])[0]:  # it raises if the cause is a rank that has died
            if failure:
                say(f"{name} was not saved, and training goes on.")
                warn(ORDERED_SAVE, f"{name} could not be saved: {failure}"[:500])
            if leader:
                folders.discard_unfinished()
            return False
    return True


class OwnSaves:
    """The leader's. An error of the file system here costs the link, and never the script's save."""

    def __init__(self, folders: SaveFolders) -> None:
        self._folders = folders
        # The last two that followed finite steps. The later may be of the very update that goes wrong.
        self._good = [os.path.basename(path) for path in [folders.verified()] if path]

    def keep_last_good(self, name: str, is_finite: bool) -> None:
        """The guard needs some steps to be sure of a NaN, in which the script may rotate its saves out."""
        for good in () if is_finite else self._good:
            _try(self._folders.outlast_retention, good)
        self._good = [*self._good[-1:], name] if is_finite else []

    def begin(self, path: str, name: str) -> bool:
        return _try(self._folders.before_own_save, path, name)

    def end(self, path: str, name: str) -> bool:
        return _try(self._folders.after_own_save, path, name)


def _try(link: Callable[..., None], path: str, *name: str) -> bool:
    try:
        link(path, *name)
    except OSError as error:
        say(f"{path} could not be added to the stage's checkpoints: {error}")
        return False
    return True

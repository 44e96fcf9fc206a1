"""Lists a checkpoint folder, wholly or by a glob, and stays out of what belongs to other stages."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from campaign.base.files import entries_in, is_folder_entry
from campaign.checkpoints.series import TEMPORARY_NAME
from campaign.journal.folder_owners import claims_name
from campaign.journal.layout import IDENTITY, is_run_directory
from campaign.spec.checkpoint_pattern import ANY_FOLDERS, name_matcher

DEPTH = 4

log = logging.getLogger(__name__)


class FolderLister:
    """`is_foreign` is asked about each folder that has a stage's claim beside it."""

    def __init__(self, root: Path, is_foreign: Callable[[Path], bool] = lambda claimed: True) -> None:
        self.root, self._is_foreign = root, is_foreign

    def walk(self, enters: Callable[[Path], bool] = lambda folder: True) -> Iterator[os.DirEntry[str]]:
        """The entries that are not hidden, shallow ones first. Links to folders are not followed."""
        folders = [self.root]
        for _ in range(DEPTH):
            deeper = []
            for entry in (entry for folder in folders for entry in self._entries(folder)):
                if not entry.name.startswith("."):
                    yield entry
                    if entry.is_dir(follow_symlinks=False) and enters(Path(entry.path)):
                        deeper.append(Path(entry.path))
            folders = deeper

    def glob(self, parts: Sequence[str], step: int | None = None) -> list[tuple[Path, int | None]]:
        """The matches, each with the number that stands for `{step}`. That must be `step`, if given."""
        return sorted(set(self._glob(self.root, parts, step, DEPTH)))

    def _glob(
        self, folder: Path, parts: Sequence[str], step: int | None, depth: int
    ) -> Iterator[tuple[Path, int | None]]:
        part, rest = parts[0], parts[1:]
        if part == ANY_FOLDERS:
            yield from self._glob(folder, rest, step, depth)
        for entry in self._entries(folder):
            match = name_matcher(part).fullmatch(entry.name)
            if not match or (TEMPORARY_NAME.search(entry.name) and not TEMPORARY_NAME.search(part)):
                continue
            steps = {*map(int, match.groups()), step} - {None}
            if len(steps) > 1:
                continue
            path, found = Path(entry.path), next(iter(steps), None)
            if part == ANY_FOLDERS:
                if depth and entry.is_dir(follow_symlinks=False):
                    yield from self._glob(path, parts, found, depth - 1)
            elif not rest:
                yield path, found
            elif is_folder_entry(entry):
                yield from self._glob(path, rest, found, depth)

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            entries = entries_in(folder)
        except PermissionError as error:  # such as lost+found
            if folder == self.root:
                raise
            log.debug("Not looking for checkpoints in %s: %s", folder, error)
            return []
        names = {entry.name for entry in entries}
        if folder != self.root and IDENTITY in names and is_run_directory(folder):
            return []
        return [
            entry
            for entry in entries
            if claims_name(entry.name) not in names or not self._is_foreign(Path(entry.path))
        ]

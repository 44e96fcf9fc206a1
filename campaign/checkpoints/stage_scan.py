"""Scans a stage's checkpoint folder with what the journal and the folders' claims say of it."""

import logging
from collections.abc import Mapping
from pathlib import Path

from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.layouts import FolderScan, FoundCheckpoint
from campaign.checkpoints.series import series_of
from campaign.journal.folder_owners import Owner, owner, owners_of

log = logging.getLogger(__name__)


class StageScanner:
    """Stays out of folders that other stages have claimed, and keeps to this stage's own series."""

    def __init__(self, run: StageRun) -> None:
        self.foreign: dict[Path, Owner] = {}  # the folders that were left out
        self._run = run
        self._unclaimed: set[Path] = set()

    def new(self) -> FolderScan:
        """Looks only into what is not committed."""
        return self._scan(self._run.generation.checkpoints)

    def everything(self) -> list[FoundCheckpoint]:
        return self._scan({}).others

    def _scan(self, committed: Mapping[int, str]) -> FolderScan:
        run, generation = self._run, self._run.generation
        own = {
            series_of(name) for step, name in generation.checkpoints.items() if step not in generation.adopted
        }
        return layouts.scan_around(
            run.checkpoint_folder, run.stage.checkpoints.layout, committed, own, self._is_foreign
        )

    def _is_foreign(self, folder: Path) -> bool:
        """For a folder with claims beside it. They may be this stage's own, or a deleted campaign's."""
        if folder not in self.foreign and folder not in self._unclaimed:
            claims = owners_of(folder)
            try:
                other = owner(claims, claims.last())
            except PermissionError as error:
                log.debug("Taking %s for somebody else's: %s", folder, error)
                return True
            if other and (other.run.path, other.stage) != (self._run.dir.path, self._run.name):
                self.foreign[folder] = other
            else:
                self._unclaimed.add(folder)
        return folder in self.foreign

"""Scans a stage's checkpoint folder with what the journal and the folders' claims say of it."""

import logging
from collections.abc import Mapping
from math import inf
from pathlib import Path

from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.layouts import FolderScan, FoundCheckpoint
from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.overwritten import Copies, is_overwritten
from campaign.checkpoints.plain_names import PlainSave, guessed_saves, marked_saves, matching_saves
from campaign.checkpoints.plain_saves import is_declared, judge_save, judge_saves
from campaign.checkpoints.series import is_named_like_a_copy, is_ordered, series_of
from campaign.journal.folder_owners import Owner, owner, owners_of
from campaign.spec.checkpoint_pattern import CheckpointPattern

log = logging.getLogger(__name__)


class StageScanner:
    """Stays out of folders that other stages have claimed, and keeps to this stage's own series.

    The stage's pattern or marker says what a checkpoint is, or else the frameworks' layouts do. Plain files
    are guessed to be checkpoints only while there is no sign of any other kind, as they may be exports.
    """

    def __init__(self, run: StageRun) -> None:
        self.foreign: dict[Path, Owner] = {}  # the folders that were left out
        self._run = run
        self._unclaimed: set[Path] = set()
        self._saw_layout = False
        self.lister = FolderLister(run.checkpoint_folder, self._is_foreign)

    def new(self) -> FolderScan:
        """Looks only into what is not committed."""
        return self._scan(self._run.generation.checkpoints)

    def everything(self) -> list[FoundCheckpoint]:
        return self._scan({}).others

    def judge_committed(self, step: int) -> FoundCheckpoint | None:
        """Look into a checkpoint that `new` passes over. None if it has gone."""
        run, name = self._run, self._run.generation.checkpoints.get(step)
        if name is None:
            return None
        path, settings = run.checkpoint_folder / name, run.stage.checkpoints
        if is_overwritten(run) and path.is_relative_to((copies := Copies(run)).folder):
            return copies.found(step)
        if is_declared(settings) or step in run.generation.guessed:
            for save in self._plain_saves():
                if path in save.members:
                    rest = tuple(member for member in save.members if member != path)
                    return judge_save(PlainSave(step, path, rest), settings, None, is_newest=False)
        return layouts.judge_committed(path, step, settings.layout)

    def _plain_saves(self) -> list[PlainSave]:
        pattern, marker = self._run.stage.checkpoints.pattern, self._run.stage.checkpoints.marker
        if pattern:
            return matching_saves(self.lister, CheckpointPattern.parse(pattern), marker)
        return marked_saves(self.lister, marker) if marker else guessed_saves(self.lister)

    def _scan(self, committed: Mapping[int, str]) -> FolderScan:
        run, settings = self._run, self._run.stage.checkpoints
        if is_declared(settings):
            return self._scan_as_declared(committed)
        guessed = committed.keys() & run.generation.guessed
        scan = self._scan_layouts({step: name for step, name in committed.items() if step not in guessed})
        self._saw_layout |= bool(scan.committed) or any(not each.flaw for each in scan.others)
        saves = self._plain_saves() if self._may_guess() else []
        # A first save in a known layout rules them out even while it is torn.
        torn = (each.path.relative_to(run.checkpoint_folder) for each in scan.others)
        depths = [len(path.parts) for path in torn if not is_named_like_a_copy(str(path))]
        if saves and len(saves[0].path.relative_to(run.checkpoint_folder).parts) < min(depths, default=inf):
            files = judge_saves(run.checkpoint_folder, saves, settings, committed)
            named = {member for save in saves for member in save.members}
            kept = [each for each in files.committed if each.path in named]
            unlisted = set(committed.values()) - {committed[each.step] for each in kept}
            return FolderScan(kept, files.others, unlisted)
        return scan._replace(unlisted=scan.unlisted | {committed[step] for step in guessed})

    def _may_guess(self) -> bool:
        run = self._run
        generations = [run.generation]
        if run.stage.checkpoints.path:  # then its earlier runs have left their exports there
            generations += run.state.history.stage(run.name).generations.values()
        has_layout = self._saw_layout or any(each.has_layout for each in generations)
        return not (has_layout or run.stage.recipe or run.stage.checkpoints.layout != layouts.AUTO)

    def _scan_as_declared(self, committed: Mapping[int, str]) -> FolderScan:
        run, folder = self._run, self._run.checkpoint_folder
        if is_overwritten(run):
            scan = Copies(run).scan(committed)
        else:
            scan = judge_saves(folder, self._plain_saves(), run.stage.checkpoints, committed)
        if not any(attempt.trainer for attempt in run.attempts):
            return scan
        # What an adapter has saved or linked counts too, whatever its name.
        added = [
            each
            for each in self._scan_layouts(committed).others
            if is_ordered(each.path.relative_to(folder).as_posix()) or each.path.is_symlink()
            if all(each.path != other.path for other in scan.others)
        ]
        return scan._replace(others=sorted([*scan.others, *added], key=lambda each: each.step))

    def _scan_layouts(self, committed: Mapping[int, str]) -> FolderScan:
        run, generation = self._run, self._run.generation
        others = {*generation.adopted, *generation.guessed}
        own = {series_of(name) for step, name in generation.checkpoints.items() if step not in others}
        return layouts.scan(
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

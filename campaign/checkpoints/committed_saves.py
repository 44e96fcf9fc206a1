"""Notices what becomes of committed checkpoints: the trainer may save one again, add to it or delete it."""

import logging
from typing import NamedTuple

from campaign.base import clock
from campaign.base.disk import remove
from campaign.base.files import exists, status_of
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import withdraw_copy
from campaign.checkpoints.layouts import FolderScan, FoundCheckpoint
from campaign.checkpoints.linked_saves import deleted_by_script
from campaign.checkpoints.retention import is_being_pruned
from campaign.checkpoints.stage_scan import StageScanner
from campaign.checkpoints.verification import fingerprint
from campaign.journal.events import CheckpointLost
from campaign.journal.lease import Lease

GROWTH_SECONDS = 120  # for which the newest plain save is watched for growth after its commit
LINK_SECONDS = 60  # between two looks whether the saves that are linked to are still there
RETENTION_SECONDS = 3  # after a commit, by when the script has deleted its older saves

log = logging.getLogger(__name__)


class _WatchedSave(NamedTuple):
    checkpoint: FoundCheckpoint
    size: int  # at its commit
    until: float


class CommittedSaves:
    """Serves one attempt's committer: records the losses, and names the checkpoints to commit again."""

    def __init__(self, run: StageRun, lease: Lease, scanner: StageScanner) -> None:
        self._run, self._lease, self._scanner = run, lease, scanner
        self._folder = run.checkpoint_folder
        self._seals: dict[int, tuple[FoundCheckpoint, int]] = {}  # by step, with when each was completed
        self._watched: _WatchedSave | None = None
        self._links_due = 0.0
        self._has_new_commit = False  # since the links were last looked at

    def add(self, checkpoint: FoundCheckpoint, sealed_ns: int) -> None:
        self._seals[checkpoint.step] = (checkpoint, sealed_ns)
        self._has_new_commit = True

    def watch_growth(self, checkpoint: FoundCheckpoint, size: int) -> None:
        """A plain save has no end that we can be sure of, so a trainer that stalled may add to it."""
        self._watched = _WatchedSave(checkpoint, size, clock.monotonic() + GROWTH_SECONDS)

    def grown(self, ranks_stopped: bool) -> FoundCheckpoint | None:
        """The watched save, if it is whole and has more in it than at its commit."""
        if self._watched is None or (not ranks_stopped and clock.monotonic() > self._watched.until):
            return None
        known, size, _ = self._watched
        try:
            files = fingerprint(known.path, known.companions)
        except FileNotFoundError as error:
            log.debug("The trainer has deleted %s: %s", known.path.name, error)
            files = frozenset()
        again = self._scanner.judge_committed(known.step)
        has_grown = again != known or sum(file_size for _, file_size, *_ in files) > size
        return again if again and again.is_plain and not again.flaw and has_grown else None

    def rewritten(self, step: int, since_ns: int | None = None) -> FoundCheckpoint | None:
        """That step's checkpoint, if it has been saved again since it was last seen, or since `since_ns`.

        The file that the trainer writes last is then newer, which damage does not bring about.
        """
        known, sealed = self._seals.get(step, (None, since_ns))
        known = known or self._scanner.judge_committed(step)
        if known is None:
            return None
        status = status_of(known.seal) if known.seal != known.path else None
        if status is None:
            self._seals.setdefault(step, (known, sealed or 0))
        elif sealed is None:
            self._seals[step] = (known, status.st_mtime_ns)
        elif status.st_mtime_ns > sealed and (again := self._scanner.judge_committed(step)):
            return None if again.flaw else again
        return None

    def withdraw_guesses(self, scan: FolderScan) -> None:
        """Files that we took for checkpoints, and that the scan no longer counts, stay where they are."""
        run, generation = self._run, self._run.generation
        for step in generation.checkpoints.keys() & generation.guessed:
            name = generation.checkpoints[step]
            if name in scan.unlisted and exists(self._folder / name):
                self._lease.check()
                remove(run.manifest_file(step))
                withdraw_copy(run, step)
                run.record(CheckpointLost(step=step, reason="it is no checkpoint after all", mistaken=True))
                self._seals.pop(step, None)
                self._watched = None

    def record_deleted(self, scan: FolderScan) -> None:
        """A folder that is missing as a whole may only be unmounted, so it says nothing of what it held."""
        if not scan.unlisted or not exists(self._folder):
            return
        for step, name in self._run.generation.checkpoints.items():
            path = self._folder / name
            if name in scan.unlisted and not is_being_pruned(path) and not exists(path):
                self._lease.check()
                self._run.state.refresh()  # somebody's prune may have recorded it
                if step in self._run.generation.checkpoints:
                    self._run.record(CheckpointLost(step=step, reason="it was deleted"))

    def drop_dead_links(self, ranks_stopped: bool) -> None:
        """If a look is due: after a commit, once more soon after it, and then seldom."""
        if not (ranks_stopped or self._has_new_commit or clock.monotonic() > self._links_due):
            return
        self._links_due = clock.monotonic() + (RETENTION_SECONDS if self._has_new_commit else LINK_SECONDS)
        self._has_new_commit = False
        for step in deleted_by_script(self._run):
            link = self._folder / self._run.generation.checkpoints[step]
            self._lease.check()
            self._run.record(CheckpointLost(step=step, reason="it was deleted"))
            remove(link)

"""Verifies each checkpoint that the trainer writes, and records it as safe to resume from."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from campaign.artifacts.checksums import total_size
from campaign.artifacts.manifest import COMPANIONS, describe, write_manifest
from campaign.artifacts.types import TYPES
from campaign.base import clock
from campaign.base.disk import RECORD, Record
from campaign.base.files import status_of
from campaign.base.permissions import share_with_group
from campaign.base.polling import poll_interval
from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.committed_saves import CommittedSaves
from campaign.checkpoints.held_copies import CannotHold, hold_checkpoint
from campaign.checkpoints.layouts import FolderScan, FoundCheckpoint
from campaign.checkpoints.logged_steps import LoggedSteps
from campaign.checkpoints.overwritten import Copier, is_overwritten
from campaign.checkpoints.retention import awaited_steps, prune
from campaign.checkpoints.stage_scan import StageScanner
from campaign.checkpoints.unrecognised import UnrecognisedSaves
from campaign.checkpoints.verification import CannotCheck, Fingerprint, Verifier, fingerprint
from campaign.journal.events import CheckpointCommitted, CheckpointsCleared
from campaign.journal.lease import Lease, Superseded
from campaign.journal.provenance import provenance
from campaign.node.threads import report_failure, start_thread

LONGEST_PAUSE_SECONDS = 3  # between two looks at a folder in which nothing happens
GUESS_SECONDS = 3  # for a save in a known layout to follow the first plain file, and show it an export
UNSEEN_SECONDS = 120  # for which an attempt may have gone on saving after its job was last seen

log = logging.getLogger(__name__)


class CheckpointCommitter:
    """Serves one attempt: on the main thread before and after it, and on its own while the ranks run.

    `CommittedSaves` follows a checkpoint from its commit on.
    """

    def __init__(self, run: StageRun, lease: Lease, verifier: Verifier, input_lineage: Record) -> None:
        self.commits = 0
        self.saved_on_failure: int | None = None  # the step that the surviving ranks are saving
        self.saving = False  # the newest checkpoint is half written
        self._run, self._lease, self._verifier, self._input_lineage = run, lease, verifier, input_lineage
        self._folder, self.scanner = run.checkpoint_folder, StageScanner(run)
        self.unchecked: dict[Path, str] = {}  # on which the stage's own check could not be run, and why
        self._lease_taken = status_of(lease.folder / RECORD)  # for a time on the file system's own clock
        self._inherited = dict(run.generation.checkpoints)
        self._trusted_until: Callable[[], int | None] = lambda: None
        self._committed = CommittedSaves(run, lease, self.scanner)
        self._unsettled: dict[Path, Fingerprint] = {}
        self._rejected: dict[Path, tuple[Fingerprint, str]] = {}
        self.steps = LoggedSteps(run)
        self.unrecognised = UnrecognisedSaves(run, self.scanner.lister, self.steps)
        self.copier = Copier(run, lease, self.steps) if is_overwritten(run) else None
        self._guess_from: float | None = None
        self._seen: list[FoundCheckpoint] = []
        self._changed_at = clock.monotonic()
        self._wake, self._closing = threading.Event(), False
        self._started = False

    def start(self, trusted_until: Callable[[], int | None], first: Callable[[], None]) -> None:
        """Commit in the background from now on, after doing `first` there.

        While the guard doubts the steps after `trusted_until()`, nothing is pruned or branched from.
        """
        self._trusted_until, self._changed_at = trusted_until, clock.monotonic()
        self.unrecognised.expect_resume()
        self.steps.begin()
        self._started = True
        self._thread = start_thread("checkpoints", lambda: self._watch(first))

    def expect_save(self) -> None:
        """Look often again, as when the trainer has been asked to save."""
        self._changed_at = clock.monotonic()
        self._wake.set()

    def stop(self) -> None:
        self._closing = True
        self._wake.set()
        if self._started:
            self._thread.join()

    def finish(self, first_step: int | None) -> None:
        """Once the ranks are gone: commit their last saves, and any older step that they saved again."""
        self.stop()
        began = self._lease_taken
        for step, name in self._inherited.items():
            if step <= (first_step or 0) or self._run.generation.checkpoints.get(step) != name:
                continue
            if began and (again := self._committed.rewritten(step, began.st_mtime_ns)):
                self._commit(again, ranks_stopped=True)
        self.commit_new(ranks_stopped=True)

    def _watch(self, first: Callable[[], None]) -> None:
        def commit() -> None:
            self.commit_new(ranks_stopped=False)

        work = first
        while not self._closing:
            began = clock.monotonic()
            try:
                work()
            except Superseded:
                return
            except Exception as error:
                report_failure("checkpoints", error)
            work, now = commit, clock.monotonic()
            pause = poll_interval(now - self._changed_at, 0.1, LONGEST_PAUSE_SECONDS)
            if began > self._changed_at:  # nothing was committed, so the time went on looking
                pause = max(pause, min(30, 10 * (now - began)))
            clock.wait(self._wake, pause)
            self._wake.clear()

    def commit_new(self, ranks_stopped: bool) -> FolderScan:
        """Commit every whole checkpoint that is new, and prune. Returns what lay there before."""
        run, commits = self._run, self.commits
        if self.copier and run.generation.pending_rollback is None and self.copier.look(ranks_stopped):
            self._changed_at = clock.monotonic()
        scan = self.scanner.new()
        if run.generation.pending_rollback is not None:
            return scan
        if scan.others != self._seen:
            self._seen, self._changed_at = scan.others, clock.monotonic()
        newest = scan.committed[-1] if scan.committed else None
        last = scan.others[-1] if scan.others else None
        self.saving = bool(last and last.flaw and (not newest or last.step > newest.step))
        self.saving |= bool(self.copier and self.copier.flaw)
        self._committed.withdraw_guesses(scan)
        if again := self._committed.grown(ranks_stopped):
            self._commit(again, ranks_stopped)
        if newest and self._started and (again := self._committed.rewritten(newest.step)):
            self._commit(again, ranks_stopped)
        for checkpoint in scan.others:
            if not checkpoint.flaw and self._is_new(checkpoint):
                self._commit(checkpoint, ranks_stopped)
        self._committed.record_deleted(scan)
        self._committed.drop_dead_links(ranks_stopped)
        if self._started:  # before that, the guard has not had its say
            self._clear_doubts()
        if self.copier and self.copier.flaw:
            self.unrecognised.look_at_original(self.copier)
        else:
            self.unrecognised.look(scan.others, ranks_stopped)
        if self.commits > commits:
            prune(run, guard_doubts=self._trusted_until() is not None if self._started else None)
        return scan

    @property
    def sees_saves(self) -> bool:
        """Whether anything in the folder is taken for a checkpoint, whole or not."""
        return bool(self.saving or self._seen or self._run.generation.checkpoints)

    def rejection_reason(self, checkpoint: FoundCheckpoint) -> str | None:
        """Why it was not committed."""
        rejected = self._rejected.get(checkpoint.path)
        return checkpoint.flaw or (rejected[1] if rejected else None)

    def examine_again(self) -> None:
        """Forget the rejections, so that the next look does not rest on earlier reads."""
        self._rejected.clear()
        self.unchecked.clear()

    def _is_new(self, checkpoint: FoundCheckpoint) -> bool:
        """Not a second folder of a step that has one, nor somebody's own copy of one that we pruned."""
        generation = self._run.generation
        loss = generation.lost.get(checkpoint.step)
        was_pruned = loss and loss.pruned and checkpoint.step < max(generation.checkpoints, default=0)
        return checkpoint.step not in generation.checkpoints and not was_pruned

    def _has_settled(self, checkpoint: FoundCheckpoint, files: Fingerprint) -> bool:
        """Without a marker, other ranks may still be writing when the first has finished."""
        if checkpoint.layout == layouts.MARKER or checkpoint.copy_of:
            return True
        now = clock.monotonic()
        if checkpoint.layout == layouts.GUESSED and self._guess_from is None:
            self._guess_from = now if self._run.generation.checkpoints else now + GUESS_SECONDS
        if self._unsettled.get(checkpoint.path) != files:
            self._unsettled[checkpoint.path], self._changed_at = files, now
            return False
        return checkpoint.layout != layouts.GUESSED or now >= (self._guess_from or 0)

    def _commit(self, checkpoint: FoundCheckpoint, ranks_stopped: bool) -> None:
        path = checkpoint.path
        for member in (path, *checkpoint.companions):
            share_with_group(member, self._run.dir.umask)
        try:
            seal, files = status_of(checkpoint.seal), fingerprint(path, checkpoint.companions)
            if seal is None or self._rejected.get(path, (None, ""))[0] == files:
                return
            if not ranks_stopped and not self._has_settled(checkpoint, files):
                return
            sums = self._verifier.examine(self._run, checkpoint, files, self._previous(checkpoint.step))
            if isinstance(sums, str):
                self._rejected[path] = (files, sums)
                log.warning("%s is not trusted, because %s.", path.name, sums)
                return
            if not files <= fingerprint(path, checkpoint.companions):
                return
        except FileNotFoundError as error:
            log.debug("The trainer has deleted %s: %s", path.name, error)
            return
        except CannotCheck as error:
            log.log(logging.DEBUG if path in self.unchecked else logging.WARNING, "%s", error)
            self.unchecked[path] = str(error)
            return
        self.unchecked.pop(path, None)
        artifact = TYPES[checkpoint.type](path, self._run.name, checkpoint.step)
        made_by = provenance(self._run.state, self._run.version, self._input_lineage)
        own, beside = sums
        manifest = describe(artifact, own, made_by) | ({COMPANIONS: beside} if beside else {})
        self._record(checkpoint, manifest, seal.st_mtime)
        if checkpoint.is_plain and not checkpoint.copy_of and self._started:
            self._committed.watch_growth(checkpoint, total_size(own) + total_size(beside))
        self._committed.add(checkpoint, seal.st_mtime_ns)
        self._rejected.pop(path, None)
        self._unsettled.pop(path, None)
        self.commits, self._changed_at = self.commits + 1, clock.monotonic()

    def _previous(self, step: int) -> Path | None:
        committed = self._run.generation.checkpoints
        before = max((old for old in committed if old < step), default=None)
        return None if before is None else self._folder / committed[before]

    def _record(self, checkpoint: FoundCheckpoint, manifest: Record, sealed_at: float) -> None:
        run, step, staged = self._run, checkpoint.step, self._lease.staged("manifest.json")
        self._lease.check()
        write_manifest(staged, manifest)
        self._lease.commit(staged, run.manifest_file(step))
        awaited = bool(awaited_steps(run, [step]))
        copy = self.copier.made.get(step) if self.copier and checkpoint.copy_of else None
        run.record(
            CheckpointCommitted(
                step=step,
                path=checkpoint.path.relative_to(self._folder).as_posix(),
                doubted=awaited and self._is_doubted(step),
                adopted=not self._was_written_by_this_stage(copy.written_at if copy else sealed_at),
                guessed=checkpoint.layout == layouts.GUESSED,
                repeated=bool(copy and copy.repeated),
                on_failure=step == self.saved_on_failure,
                trained_for=self.steps.seconds,
            )
        )
        if awaited or awaited_steps(run, [step]):
            try:
                hold_checkpoint(run, step, self._verifier.hasher)
            except CannotHold as error:
                log.warning("%s", error)

    def _was_written_by_this_stage(self, sealed_at: float) -> bool:
        """What is written while our ranks run is ours. So is what the last attempt left uncommitted."""
        if self._started:
            return self._lease_taken is None or sealed_at >= self._lease_taken.st_mtime - 1
        if not self._run.attempts:
            return False
        last = self._run.attempts[-1]
        ended = (last.ended or last.started) + (UNSEEN_SECONDS if last.cut_off else 0)
        return last.started <= sealed_at <= ended

    def _is_doubted(self, step: int) -> bool:
        return (until := self._trusted_until()) is not None and step > until

    def _clear_doubts(self) -> None:
        doubted = sorted(self._run.generation.doubted)
        if steps := tuple(step for step in doubted if not self._is_doubted(step)):
            self._lease.check()
            self._run.record(CheckpointsCleared(steps=steps))

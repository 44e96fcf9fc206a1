"""Commits a stage's checkpoints as they appear."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from campaign.artifacts.checksums import OWN_SUMS, Sums, file_names, find_damage, sum_files
from campaign.artifacts.manifest import describe, make_durable
from campaign.artifacts.types import TYPES
from campaign.base.disk import Record, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.chain.environment import as_argv, standing_environment, workdir
from campaign.checkpoints import layouts
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.nan_scan import find_nan
from campaign.checkpoints.retention import PRUNED, awaited_steps, prune
from campaign.checkpoints.truncation import visible_damage
from campaign.job.context import Post
from campaign.journal.lease import Superseded
from campaign.journal.provenance import provenance
from campaign.plan.inputs import InputUnusable, hold_checkpoint

log = logging.getLogger(__name__)

CHECK_SECONDS = 1800  # for the user's own check of a checkpoint

Fingerprint = list[tuple[str, int, int]]


def _fingerprint(path: Path) -> Fingerprint:
    stats = ((name, (path / name).stat()) for name in file_names(path))
    return [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]


class CheckpointCommitter:
    """Serves one attempt."""

    def __init__(self, post: Post, descent: Record) -> None:
        self.committed = 0
        self.saving = False  # a checkpoint is half written
        self.folder = post.state.checkpoint_folder(post.declared)
        self._post, self._descent = post, descent
        self._generation = post.state.generation(post.declared)
        self._trusted_until: Callable[[], int | None] = lambda: None
        self._seals: dict[int, int] = {}  # when each trusted checkpoint was completed
        self._unsettled: dict[Path, Fingerprint] = {}
        self._refused: dict[Path, tuple[Fingerprint, str]] = {}
        self._never_whole: set[int] = set()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="checkpoints", daemon=True)

    @property
    def trusted(self) -> dict[int, str]:
        return dict(self._generation.checkpoints)

    @property
    def newest(self) -> int:
        return self._generation.highest or 0

    def scan(self) -> list[FoundCheckpoint]:
        return layouts.scan(self.folder, self._post.declared.stage.checkpoints.layout)

    def is_trusted(self, checkpoint: FoundCheckpoint) -> bool:
        return self._generation.checkpoints.get(checkpoint.step) == self._relative(checkpoint)

    def objection(self, checkpoint: FoundCheckpoint) -> str | None:
        """Why it was not committed."""
        return checkpoint.flaw or self._refused.get(checkpoint.path, ([], None))[1]

    def _relative(self, checkpoint: FoundCheckpoint) -> str:
        return checkpoint.path.relative_to(self.folder).as_posix()

    def start(self, trusted_until: Callable[[], int | None]) -> None:
        """While the guard doubts the steps after `trusted_until()`, nothing is pruned or branched from."""
        self._trusted_until = trusted_until
        self._thread.start()

    def finish(self) -> None:
        """Once the ranks are gone: commit what they completed at the last moment."""
        self._done.set()
        self._thread.join()
        self.sweep(quiet=True)

    def _watch(self) -> None:
        least = 0.1 if self._post.declared.stage.site.scheduler == "local" else 1
        pause, complaint = least, ""
        while not self._done.wait(pause):
            began = time.thread_time()
            try:
                self.sweep(quiet=False)
            except Superseded:
                return
            except (OSError, CampaignError) as error:
                if complaint != (complaint := f"Cannot commit checkpoints just now: {error}"):
                    log.info(complaint)
            pause = min(30, max(least, 10 * (time.thread_time() - began)))

    def sweep(self, quiet: bool) -> list[FoundCheckpoint]:
        """`quiet`: no rank runs, so what lies there will not change. Returns what lies there."""
        post, found, before = self._post, self.scan(), self.committed
        if self._generation.pending_rollback is not None:
            return found
        self.saving = bool(found and found[-1].flaw) or any(post.lease.staging.glob("*step-*"))
        previous = None
        for checkpoint in (checkpoint for checkpoint in found if not checkpoint.flaw):
            try:
                if self._is_due(checkpoint, quiet):
                    self._commit(checkpoint, previous)
            except FileNotFoundError:
                continue  # the trainer's own clean-up
            previous = checkpoint.path
        for step, relative in self.trusted.items():
            if not (self.folder / relative).exists():
                post.lease.check()
                post.record("checkpoint-lost", step=step, reason="it was deleted")
        if self._thread.ident is not None:  # before that, the guard has not had its say
            self._clear_doubts()
            self._notice_unrecognised(found)
        if self.committed > before and self._trusted_until() is None:
            prune(post.state, post.declared)
            return [checkpoint for checkpoint in found if checkpoint.path.exists()]
        return found

    def _is_doubted(self, step: int) -> bool:
        return (until := self._trusted_until()) is not None and step > until

    def _clear_doubts(self) -> None:
        if steps := [step for step in sorted(self._generation.doubted) if not self._is_doubted(step)]:
            self._post.lease.check()
            self._post.record("checkpoints-cleared", steps=steps)
            self._post.tend_chain()

    def _notice_unrecognised(self, found: list[FoundCheckpoint]) -> None:
        """One checkpoint that is not whole is torn. Several, and no other, are of a kind that we misread."""
        if self._generation.highest is None and not self._generation.unrecognised:
            self._never_whole |= {checkpoint.step for checkpoint in found if checkpoint.flaw}
            if len(self._never_whole) > 1 and found and all(checkpoint.flaw for checkpoint in found):
                reason = f"{found[0].path.name} cannot be resumed from, as {found[0].flaw}"
                self._post.record("checkpoints-unrecognised", reason=reason)
                log.info(f"No checkpoint has become whole so far: {reason}.")

    def _is_due(self, checkpoint: FoundCheckpoint, quiet: bool) -> bool:
        if self.is_trusted(checkpoint):
            # A trainer may save the same step twice. Its seal then changes, which damage does not do.
            sealed = checkpoint.seal.stat().st_mtime_ns
            if (
                self._seals.setdefault(checkpoint.step, sealed) == sealed
                or checkpoint.seal == checkpoint.path
            ):
                return False
        elif checkpoint.step in self._generation.checkpoints:
            return False  # a second folder of a step that has one
        elif self._generation.lost.get(checkpoint.step) == PRUNED and checkpoint.step < max(
            self._generation.checkpoints, default=0
        ):
            return False  # somebody's own copy of it
        if quiet or checkpoint.layout == "marker":
            return True
        # Without a marker, other ranks may still be writing when the first has finished.
        earlier = self._unsettled.get(checkpoint.path)
        self._unsettled[checkpoint.path] = _fingerprint(checkpoint.path)
        return earlier == self._unsettled[checkpoint.path]

    def _examine(self, path: Path, previous: Path | None) -> Sums | str:
        """The sums of its files, or why it cannot be trusted."""
        try:
            own = (read_record(path / OWN_SUMS) or {}).get("files", {})
        except CampaignError:
            own = {}  # another program's file of that name
        guard = self._post.declared.stage.guard
        damage = find_damage(path, own, read=False) or visible_damage(path, previous)
        if fault := damage or (guard.enabled and find_nan(path)) or self._users_check(path):
            return fault
        if not own:  # our own checkpointer has done this, and has summed its shards
            make_durable(path)
        return {**own, **sum_files(path, set(file_names(path)) - set(own))}

    def _users_check(self, path: Path) -> str | None:
        state, declared = self._post.state, self._post.declared
        if not (command := declared.stage.guard.check):
            return None
        try:
            done = subprocess.run(
                as_argv(command),
                cwd=workdir(state, declared),
                env={**os.environ, **standing_environment(state, declared), "CAMPAIGN_CHECKPOINT": str(path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=CHECK_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"the stage's check could not be run ({error})"
        said = "".join(f" ({line})" for line in done.stdout[-300:].decode(errors="replace").splitlines()[-1:])
        return f"the stage's check exited with {done.returncode}{said}" if done.returncode else None

    def _commit(self, checkpoint: FoundCheckpoint, previous: Path | None) -> None:
        post, path, step = self._post, checkpoint.path, checkpoint.step
        state, declared = post.state, post.declared
        sealed, fingerprint = checkpoint.seal.stat().st_mtime_ns, _fingerprint(path)
        if self._refused.get(path, ([], ""))[0] == fingerprint:
            return
        sums = self._examine(path, previous)
        if isinstance(sums, str):
            self._refused[path] = (fingerprint, sums)
            log.info(f"{path.name} is not trusted, because {sums}.")
            return
        if not set(fingerprint) <= set(_fingerprint(path)):
            return
        artifact = TYPES[checkpoint.type](path, declared.stage.name, step)
        staged = post.lease.staging / "manifest.json"
        post.lease.check()
        write_record(staged, describe(artifact, sums, provenance(state, declared, self._descent)))
        post.lease.commit(
            staged, state.run.checkpoint_manifest(declared.stage.name, declared.generation, step)
        )
        awaited = bool(awaited_steps(state, declared, [step]))
        doubt = {"doubted": True} if awaited and self._is_doubted(step) else {}
        post.record("checkpoint", step=step, path=self._relative(checkpoint), **doubt)
        self._seals[step] = sealed
        self._refused.pop(path, None)
        self._unsettled.pop(path, None)
        if awaited or awaited_steps(state, declared, [step]):
            try:
                hold_checkpoint(state, declared, step)
            except InputUnusable as error:
                log.info(str(error))
        self.committed += 1

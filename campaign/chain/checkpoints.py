"""Commits a stage's checkpoints as they appear, and chooses the one to resume from."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from campaign.artifacts import layouts
from campaign.artifacts.checksums import OWN_SUMS, Sums, file_names, find_damage, sum_files
from campaign.artifacts.inspection import visible_damage
from campaign.artifacts.layouts import Found
from campaign.artifacts.manifest import describe, make_durable
from campaign.artifacts.types import TYPES
from campaign.base.disk import Record, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.chain.inputs import InputUnusable, hold_checkpoint
from campaign.chain.provenance import provenance
from campaign.chain.retention import awaited_steps, prune, set_aside
from campaign.journal.declarations import Declaration
from campaign.journal.lease import Lease, Superseded
from campaign.journal.state import State

# Our own checkpointer verifies as it loads, spread over the ranks, so the head need not read a large one.
LARGEST_SELF_VERIFYING_READ = 2 << 30

Fingerprint = list[tuple[str, int, int]]


class NothingToResume(CampaignError):
    pass


def _fingerprint(path: Path) -> Fingerprint:
    stats = ((name, (path / name).stat()) for name in file_names(path))
    return [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]


class CheckpointKeeper:
    def __init__(
        self,
        state: State,
        declared: Declaration,
        lease: Lease,
        descent: Record,
        note: Callable[[str], None],
    ) -> None:
        self.committed = 0
        self.saving = False  # a checkpoint is half written
        self._state, self._declared, self._lease, self._descent, self._note = (
            state,
            declared,
            lease,
            descent,
            note,
        )
        self._folder = state.checkpoint_folder(declared)
        self._seals: dict[int, int] = {}  # when each trusted checkpoint was completed
        self._unsettled: dict[Path, Fingerprint] = {}
        self._damaged: dict[Path, tuple[Fingerprint, str]] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="checkpoints", daemon=True)

    @property
    def trusted(self) -> dict[int, str]:
        return dict(self._state.generation(self._declared).checkpoints)

    def _scan(self) -> list[Found]:
        return layouts.scan(self._folder, self._declared.stage.checkpoints.layout)

    def resume_point(self) -> Found | None:
        """Set aside what is torn or damaged, and return the newest checkpoint that is whole."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._clear_older_generation()
        self.sweep(quiet=True)
        found, trusted = self._scan(), self.trusted
        generation = self._state.generation(self._declared)
        never_whole = generation.highest is None
        if never_whole and len(found) > 1:
            raise NothingToResume(
                f"{self._folder} holds {len(found)} checkpoints and none is whole ({found[-1].path.name}: "
                f"{self._objection(found[-1])}), so it would start from step 0: have the trainer write "
                f"`.complete` last, or pass `--rerun {self._declared.stage.name}` to start afresh."
            )
        resume = None
        for checkpoint in reversed(found):
            is_trusted = trusted.get(checkpoint.step) == self._relative(checkpoint)
            if resume and (is_trusted or not checkpoint.flaw or checkpoint.step in generation.lost):
                continue
            if not is_trusted and not self._objection(checkpoint):
                continue  # a second folder of a step that has one
            if objection := self._objection(checkpoint) or self._damage(checkpoint):
                self.set_aside(checkpoint, objection)
            else:
                resume = checkpoint
        if resume:
            layouts.point_at(resume)
        elif not never_whole:
            step, why = max(generation.lost.items())
            raise NothingToResume(
                f"No checkpoint is left to resume from (step {step}: {why}), and it will not start "
                f"from step 0 unasked: restore one into {self._folder}, "
                f"or pass `--rerun {self._declared.stage.name}`."
            )
        elif found:
            layouts.point_at_nothing(found[-1])
        return resume

    def _clear_older_generation(self) -> None:
        """A rerun shares a folder that the user named, and must not resume from the run before."""
        declared = self._declared
        if declared.generation > 1 and declared.stage.checkpoints.path and not self._state.attempts(declared):
            for checkpoint in self._scan():
                self.set_aside(checkpoint, "it belongs to an earlier run of this stage")
                layouts.point_at_nothing(checkpoint)

    def _objection(self, checkpoint: Found) -> str | None:
        return checkpoint.flaw or self._damaged.get(checkpoint.path, ([], None))[1]

    def _damage(self, checkpoint: Found) -> str | None:
        declared = self._declared
        path = self._state.run.checkpoint_manifest(declared.stage.name, declared.generation, checkpoint.step)
        sums = (read_record(path) or {"files": {}})["files"]
        large = sum(entry["size"] for entry in sums.values()) > LARGEST_SELF_VERIFYING_READ
        return find_damage(checkpoint.path, sums, read=not (large and OWN_SUMS in sums))

    def set_aside(self, checkpoint: Found, why: str) -> None:
        self._lease.check()
        place = set_aside(self._state, self._declared, checkpoint.step, checkpoint.path, why)
        self._damaged.pop(checkpoint.path, None)
        self._seals.pop(checkpoint.step, None)
        self._note(f"Set {checkpoint.path.name} aside, because {why}. It now lies in {place}.")

    def _relative(self, checkpoint: Found) -> str:
        return checkpoint.path.relative_to(self._folder).as_posix()

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Once the ranks are gone: commit what they completed at the last moment."""
        self._done.set()
        self._thread.join()
        self.sweep(quiet=True)

    def _watch(self) -> None:
        pause, complaint = 0.2, ""
        while not self._done.wait(pause):
            began = time.thread_time()
            try:
                self.sweep(quiet=False)
            except Superseded:
                return
            except (OSError, CampaignError) as error:
                if complaint != (complaint := f"Cannot commit checkpoints just now: {error}"):
                    self._note(complaint)
            least = 0.2 if self._declared.stage.site.scheduler == "local" else 1
            pause = min(30, max(least, 20 * (time.thread_time() - began)))

    def sweep(self, quiet: bool) -> None:
        """`quiet`: no rank runs, so what lies there will not change."""
        found, trusted, before = self._scan(), self.trusted, self.committed
        self.saving = any(checkpoint.flaw for checkpoint in found[-1:]) or any(
            self._lease.staging.glob("*step-*")
        )
        for checkpoint in found:
            relative = self._relative(checkpoint)
            if checkpoint.flaw or trusted.setdefault(checkpoint.step, relative) != relative:
                continue
            try:
                if self._is_new(checkpoint) and (quiet or self._has_settled(checkpoint)):
                    self._commit(
                        checkpoint, [old.path for old in found if old.step < checkpoint.step and not old.flaw]
                    )
            except FileNotFoundError:
                continue  # the trainer's own clean-up
        for step, relative in self.trusted.items():
            if not (self._folder / relative).exists():
                self._lease.check()
                self._state.record("checkpoint-lost", self._declared, step=step, reason="it was deleted")
        if self.committed > before:
            prune(self._state, self._declared)

    def _is_new(self, checkpoint: Found) -> bool:
        """A trainer may save the same step twice. Its seal then changes, which damage does not do."""
        if checkpoint.step not in self._state.generation(self._declared).checkpoints:
            return True
        sealed = checkpoint.seal.stat().st_mtime_ns
        return (
            self._seals.setdefault(checkpoint.step, sealed) != sealed and checkpoint.seal != checkpoint.path
        )

    def _has_settled(self, checkpoint: Found) -> bool:
        """Without a marker, other ranks may still be writing when the first has finished."""
        if checkpoint.layout == "marker":
            return True
        earlier, self._unsettled[checkpoint.path] = (
            self._unsettled.get(checkpoint.path),
            _fingerprint(checkpoint.path),
        )
        return earlier == self._unsettled[checkpoint.path]

    def _sums(self, path: Path) -> tuple[Sums, str | None]:
        """Our own checkpointer has summed its files already, and made them durable."""
        try:
            own = read_record(path / OWN_SUMS)
        except CampaignError:
            own = None  # another program's file of that name
        if own and "files" in own:
            if damage := find_damage(path, own["files"], read=False):
                return {}, damage
            return own["files"] | sum_files(path, set(file_names(path)) - set(own["files"])), None
        make_durable(path)
        return sum_files(path), None

    def _commit(self, checkpoint: Found, older: list[Path]) -> None:
        state, declared, path = self._state, self._declared, checkpoint.path
        sealed, fingerprint = checkpoint.seal.stat().st_mtime_ns, _fingerprint(path)
        if self._damaged.get(path, ([], ""))[0] == fingerprint:
            return
        sums, damage = self._sums(path)
        if damage := damage or visible_damage(path, older[-1] if older else None):
            self._damaged[path] = (fingerprint, damage)
            self._note(f"{path.name} is not trusted, because {damage}.")
            return
        if _fingerprint(path) != fingerprint:
            return
        artifact = TYPES[checkpoint.type](path, declared.stage.name, checkpoint.step)
        staged = self._lease.staging / "manifest.json"
        self._lease.check()
        write_record(staged, describe(artifact, sums, provenance(state, declared, self._descent)))
        self._lease.commit(
            staged, state.run.checkpoint_manifest(declared.stage.name, declared.generation, checkpoint.step)
        )
        state.record("checkpoint", declared, step=checkpoint.step, path=self._relative(checkpoint))
        self._seals[checkpoint.step] = sealed
        self._damaged.pop(path, None)
        self._unsettled.pop(path, None)
        if awaited_steps(state, declared, [checkpoint.step]):
            try:
                hold_checkpoint(state, declared, checkpoint.step)
            except InputUnusable as error:
                self._note(str(error))
        self.committed += 1

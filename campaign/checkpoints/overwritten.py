"""Keeps copies of a checkpoint that the trainer overwrites, and puts one back when the original is bad.

Each whole save is copied to `.copies/step-N/`, where N is the step that the trainer had logged by then. The
copies are the stage's checkpoints: they are verified, pruned and set aside like any others.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from campaign.artifacts.checksums import LOCAL_HASHER, Hasher
from campaign.artifacts.manifest import make_durable, manifest_damage, read_manifest
from campaign.base import clock
from campaign.base.disk import (
    Record,
    copy,
    discard,
    make_folder,
    read_record,
    remove,
    rename,
    scratch_name,
    write_record,
)
from campaign.base.files import files_under, names_in
from campaign.base.storage import is_full, retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import DECLARED, FolderScan, FoundCheckpoint
from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.logged_steps import LoggedSteps, step_at
from campaign.checkpoints.plain_names import PlainSave
from campaign.checkpoints.plain_saves import by_marker, files_of, judge_saves, less_than
from campaign.checkpoints.removal import COPIES_FOLDER
from campaign.checkpoints.set_aside import set_aside
from campaign.checkpoints.truncation import plain_damage, shows_its_end
from campaign.journal.lease import Lease
from campaign.spec.checkpoint_pattern import CheckpointPattern, has_step

# A save that has less in it than the one before is whole all the same if the trainer logs steps for this
# long after it, or leaves it alone for this long.
WENT_ON_SECONDS, QUIET_SECONDS = 1, 60

_COPY = re.compile(r"step-(\d+)")
_NOTE = "original.json"  # in the folder of copies: the original's files when they last equalled a copy

Stamps = dict[str, list[int]]  # each file's size and time, by its path in the checkpoint folder

log = logging.getLogger(__name__)


def is_overwritten(run: StageRun) -> bool:
    pattern = run.stage.checkpoints.pattern
    return pattern is not None and not has_step(pattern)


class NewCopy(NamedTuple):
    written_at: float  # by the trainer
    repeated: bool  # the trainer had logged no new highest step


class Copies:
    """The original and its copies, as they lie on the disk."""

    def __init__(self, run: StageRun) -> None:
        self._run, self._marker = run, run.stage.checkpoints.marker
        self.root, self.folder = run.checkpoint_folder, run.checkpoint_folder / COPIES_FOLDER
        self.pattern = CheckpointPattern.parse(run.stage.checkpoints.pattern or "")

    def members(self, root: Path) -> list[Path]:
        """What the pattern matches in the checkpoint folder or in a copy, and then a marker beside that."""
        paths = [path for path, _ in FolderLister(root).glob(self.pattern.parts)]
        if not paths or not self._marker:
            return paths
        markers = [path for path, _ in FolderLister(paths[0].parent).glob(self._marker.split("/"))]
        return [path for path in paths if path not in markers] + markers

    @retrying
    def stamps(self, members: list[Path]) -> Stamps:
        statuses = ((file, file.stat()) for file in files_of(members))
        return {str(file.relative_to(self.root)): [each.st_size, each.st_mtime_ns] for file, each in statuses}

    def steps(self) -> list[int]:
        return sorted(int(match[1]) for name in names_in(self.folder) if (match := _COPY.fullmatch(name)))

    def place(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def scan(self, committed: Mapping[int, str]) -> FolderScan:
        new = (self.found(step) for step in self.steps() if step not in committed)
        known = judge_saves(self.root, [], self._run.stage.checkpoints, committed)
        return known._replace(others=[found for found in new if found])

    def found(self, step: int) -> FoundCheckpoint | None:
        """A copy appears by rename, so it is whole. It is the one file or folder that the pattern names."""
        place = self.place(step)
        if not (members := self.members(place)):
            return None
        found = FoundCheckpoint(step, place, DECLARED, place, None, copy_of=self.root)
        if not self.pattern.is_one_name:
            return found
        path, beside = members[0], tuple(each for each in members[1:] if each.parent == members[0].parent)
        return replace(
            found, path=path, seal=path, companions=beside, copy_of=self.root / path.relative_to(place)
        )

    def put_back(self, lease: Lease, step: int | None, why: str, hasher: Hasher = LOCAL_HASHER) -> None:
        """Make the original equal the copy of that step, or set it aside if there is no such copy."""
        found, originals = None if step is None else self.found(step), self.members(self.root)
        if found and self._equals_original(found, originals, hasher):
            return
        lease.check()
        make_folder(self.folder)
        rewritten = self.read_note().get("rewritten", [])
        write_record(self.folder / _NOTE, {"step": None})  # after a kill, what lies there is no new save
        scratch = scratch_name(self.folder / "original")
        try:
            source = self.place(found.step) if found else None
            names = _copy_all(self.members(source), source, scratch) if source else []
            for path in originals:
                place = set_aside(self._run, max(self.steps(), default=0), path, why)
                log.warning("Set %s aside, because %s. It now lies in %s.", path.name, why, place)
            for name in names:
                make_folder((self.root / name).parent)
                rename(scratch / name, self.root / name)
        finally:
            discard(scratch)
        if found:
            log.info("Put the copy of step %d back as %s.", found.step, "/".join(self.pattern.parts))
        stamps = self.stamps(self.members(self.root))
        self.note(found.step if found else -1, stamps, [name for name in rewritten if name in stamps])

    def _equals_original(self, found: FoundCheckpoint, originals: list[Path], hasher: Hasher) -> bool:
        note, manifest = self.read_note(), read_manifest(self._run.manifest_file(found.step))
        if (note.get("step"), note.get("files")) != (found.step, self.stamps(originals)):
            return False
        original = found.copy_of or self.root
        return manifest is None or not manifest_damage(original, manifest, hasher)

    def read_note(self) -> Record:
        return read_record(self.folder / _NOTE) or {}

    def note(self, step: int, stamps: Stamps, rewritten: list[str]) -> None:
        write_record(self.folder / _NOTE, {"step": step, "files": stamps, "rewritten": rewritten})


def _copy_all(members: list[Path], root: Path, scratch: Path) -> list[Path]:
    """Returns their paths, which are the same in both folders."""
    names = [member.relative_to(root) for member in members]
    for name in names:
        make_folder((scratch / name).parent)
        copy(root / name, scratch / name)
    make_durable(scratch)
    return names


def _rewritten(stamps: Stamps, before: Stamps | None) -> list[str]:
    """The files that each save writes anew. Of a first save, all but small ones such as a config."""
    if before:
        return sorted(name for name in stamps if stamps[name] != before.get(name))
    largest = max(size for size, _ in stamps.values())
    return sorted(name for name, (size, _) in stamps.items() if 100 * size >= largest)


class Copier:
    """Decides when the original is a new and whole save, and copies it then. Serves one attempt."""

    def __init__(self, run: StageRun, lease: Lease, steps: LoggedSteps) -> None:
        self.copies = Copies(run)
        self.flaw: str | None = None  # why the original, which has changed, is not whole
        self.lacks_marker = False  # that is the flaw
        self.no_space: str | None = None  # why a whole one could not be copied
        self.written_at = 0.0  # of the original, as last seen
        self.made: dict[int, NewCopy] = {}
        self._run, self._lease, self._steps = run, lease, steps
        self._seen: Stamps | None = None
        self._looked_at = 0.0

    def look(self, ranks_stopped: bool) -> bool:
        """Copy the original if that is due. Returns whether it has changed since the last look."""
        try:
            return self._look(ranks_stopped)
        except FileNotFoundError as error:
            log.debug("The trainer is replacing its checkpoint: %s", error)
            return True

    def _look(self, ranks_stopped: bool) -> bool:
        members = self.copies.members(self.copies.root)
        stamps, now = self.copies.stamps(members), clock.now()
        if changed := stamps != self._seen:
            # The file system has a clock of its own, so its time is held between this look and the last.
            modified = max((time for _, time in stamps.values()), default=0) / 1e9
            self._seen, self.written_at = stamps, min(max(modified, self._looked_at), now)
        self._looked_at, self.flaw, note = now, None, self.copies.read_note()
        if not stamps or stamps == note.get("files") or note.get("step", 0) is None:
            return changed
        self.flaw = self._flaw(members, stamps, note, ranks_stopped)
        proven = self._run.stage.checkpoints.marker or (
            len(stamps) == 1 and shows_its_end(files_of(members)[0])
        )
        if not self.flaw and (ranks_stopped or proven or not changed):
            self._copy(members, stamps, note)
        return changed

    def _flaw(self, members: list[Path], stamps: Stamps, note: Record, ranks_stopped: bool) -> str | None:
        root, marker = self.copies.root, self._run.stage.checkpoints.marker
        places = map(self.copies.place, reversed(self.copies.steps()))
        earlier = next(filter(self.copies.members, places), None)
        sealed = by_marker(PlainSave(0, members[0], tuple(members[1:])), marker, True) if marker else None
        self.lacks_marker = bool(sealed and sealed.flaw)
        if sealed and sealed.flaw:
            return sealed.flaw
        for name in stamps.keys() - ({str(sealed.seal.relative_to(root))} if sealed else set()):
            if damage := plain_damage(root / name, earlier / name if earlier else None):
                return damage
        last_step_at = max((time for time, _ in self._steps.all()[-1:]), default=0)
        is_quiet = not ranks_stopped and clock.now() - self.written_at > QUIET_SECONDS
        if marker or not earlier or is_quiet or last_step_at - self.written_at > WENT_ON_SECONDS:
            return None
        stale = (name for name in note.get("rewritten", ()) if stamps.get(name) == note["files"].get(name))
        if left_over := next(stale, None):
            return f"{left_over} is from the save before"
        return less_than(members, self.copies.members(earlier))

    def _copy(self, members: list[Path], stamps: Stamps, note: Record) -> None:
        copies, run = self.copies, self._run
        self._clear_leftovers()
        scratch = scratch_name(copies.folder / "copy")
        try:
            _copy_all(members, copies.root, scratch)
            if copies.stamps(copies.members(copies.root)) != stamps:
                return
            logged = step_at(self._steps.all(), self.written_at)
            # One that lay there before the first attempt is of a step that we cannot know, and gets 0.
            highest = max([*copies.steps(), run.generation.highest or 0])
            step = max(logged or 0, highest + 1) if run.attempts or copies.steps() else 0
            logs_steps = logged is not None or any(old.step is not None for old in run.attempts)
            self.made[step] = NewCopy(self.written_at, repeated=logs_steps and step != logged)
            self._lease.check()
            rename(scratch, copies.place(step))
            copies.note(step, stamps, _rewritten(stamps, note.get("files")))
            self.no_space = None
        except OSError as error:
            if not is_full(error):
                raise
            if not self.no_space:
                log.warning("Cannot keep a copy of %s: %s.", members[0].name, error)
            self.no_space = f"There is no space for a copy of {members[0]}"
        finally:
            discard(scratch)

    def _clear_leftovers(self) -> None:
        """Copies that a kill cut short, and the folders of those that were pruned or set aside."""
        for name in names_in(self.copies.folder) - {_NOTE}:
            path = self.copies.folder / name
            if name.startswith((".copy.", ".original.")) or (_COPY.fullmatch(name) and not files_under(path)):
                remove(path)

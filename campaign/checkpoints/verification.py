"""Finds out whether a checkpoint is sound: before it is committed, and again before it is resumed from.

Each answer rests on reads that worked. An I/O error is no answer, so it is waited out or raised.
"""

import logging
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from campaign.artifacts.checksums import (
    OWN_SUMS,
    Hasher,
    Sums,
    file_names,
    find_damage,
    sum_files,
    total_size,
)
from campaign.artifacts.manifest import COMPANIONS, companions_of, make_durable, manifest_damage
from campaign.base import clock, liveness
from campaign.base.disk import Record, read_record
from campaign.base.errors import CampaignError
from campaign.base.storage import may_pass, retrying
from campaign.chain.environment import as_argv, stage_environment, workdir
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.nan_scan import find_nan
from campaign.checkpoints.truncation import plain_damage, visible_damage

CHECK_SECONDS = 1800  # for the user's own check of a checkpoint
ALWAYS_READ_BYTES = 64 << 20  # up to this size, reading again costs too little to be worth saving
# Our own checkpointer verifies as it loads, spread over the ranks, so a large one need not be read first.
LARGEST_SELF_VERIFYING_READ = 2 << 30

Fingerprint = frozenset[tuple[str, int, int, int]]

log = logging.getLogger(__name__)


class CannotCheck(CampaignError):
    """The user's own check gave no answer, which says nothing against the checkpoint."""


@retrying
def fingerprint(path: Path, companions: Sequence[Path] = ()) -> Fingerprint:
    """Each file's size and times. No program can write to a file and leave its change time as it was.

    A companion's files have their whole paths for names.
    """
    names = [*file_names(path), *(str(each / name) for each in companions for name in file_names(each))]
    statuses = ((name, (path / name).stat()) for name in names)
    return frozenset((name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in statuses)


class Verifier:
    """Serves one job, and remembers the last checkpoint that it read, so that a relaunch need not."""

    def __init__(self, hasher: Hasher) -> None:
        self.hasher = hasher
        self._last_read: tuple[Path, Fingerprint] | None = None

    def forget(self) -> None:
        """Have the next check read every byte, as after an attempt that may have failed to load."""
        self._last_read = None

    def examine(
        self, run: StageRun, checkpoint: FoundCheckpoint, files: Fingerprint, previous: Path | None
    ) -> tuple[Sums, Sums] | str:
        """For a new checkpoint: the sums of its files and of its companions', or why it cannot be trusted."""
        path, members = checkpoint.path, (checkpoint.path, *checkpoint.companions)
        own = _own_sums(path)
        flaw = find_damage(path, own, read=False) or _damage_in(checkpoint, previous)
        if not flaw and run.stage.guard.enabled:
            flaw = next(filter(None, map(find_nan, members)), None)
        if flaw := flaw or _run_users_check(run, path):
            return flaw
        for member in members if not own else ():  # our own checkpointer has done this, and summed its shards
            make_durable(member)
        names = {name for name, *_ in files}
        beside = {name for name in names if os.path.isabs(name)}
        sums = {**own, **sum_files(path, names - beside - own.keys(), self.hasher, in_parts=True)}
        relative = [os.path.relpath(name, path.parent) for name in sorted(beside)]
        self._last_read = (path, files)
        return sums, sum_files(path.parent, relative, self.hasher, in_parts=True) if relative else {}

    def damage(self, path: Path, manifest: Record) -> str | None:
        """For a committed checkpoint: how it differs from its manifest, if it does."""
        sums, beside = manifest["files"], manifest.get(COMPANIONS, {})
        if wrong_size := find_damage(path, sums, read=False) or find_damage(path.parent, beside, read=False):
            return wrong_size
        size, files = total_size(sums) + total_size(beside), fingerprint(path, companions_of(path, manifest))
        if size > LARGEST_SELF_VERIFYING_READ and OWN_SUMS in sums:
            return None
        if size > ALWAYS_READ_BYTES and self._last_read == (path, files):
            return None
        damage = manifest_damage(path, manifest, self.hasher)
        self._last_read = None if damage else (path, files)
        return damage


def _damage_in(checkpoint: FoundCheckpoint, previous: Path | None) -> str | None:
    path = checkpoint.path
    if not checkpoint.is_plain:
        return visible_damage(path, previous)
    pairs = [(path / name, previous / name if previous else None) for name in file_names(path)]
    pairs += [(each / name, None) for each in checkpoint.companions for name in file_names(each)]
    flaws = (
        plain_damage(file, earlier) for file, earlier in pairs if file == path or file != checkpoint.seal
    )
    return next(filter(None, flaws), None)


def _own_sums(path: Path) -> Sums:
    try:
        sums: Sums = (read_record(path / OWN_SUMS) or {}).get("files", {})
    except CampaignError as error:
        log.debug("Taking it for another program's file: %s", error)
        return {}
    return sums


@retrying
def _run_users_check(run: StageRun, path: Path) -> str | None:
    """Why the stage's `guard.check` refuses the checkpoint, if it does."""
    if not (command := run.stage.guard.check):
        return None
    env = {**os.environ, **stage_environment(run.dir, run.version), "CAMPAIGN_CHECKPOINT": str(path)}
    with tempfile.TemporaryFile() as output:
        try:
            check = subprocess.Popen(
                as_argv(command),
                cwd=workdir(run.dir, run.version),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            if may_pass(error):
                raise
            raise CannotCheck(f"The stage's check cannot be run on {path.name} ({error}).") from None
        if not _ends_in_time(check):
            raise CannotCheck(f"The stage's check did not finish on {path.name} in {CHECK_SECONDS} s.")
        output.seek(max(0, output.tell() - 300))
        lines = output.read().decode(errors="replace").splitlines()
    said = f" ({lines[-1]})" if lines else ""
    if check.returncode in (126, 127):  # a shell's codes for a command that it cannot run
        raise CannotCheck(f"The stage's check cannot be run on {path.name}{said}.")
    return f"the stage's check exited with {check.returncode}{said}" if check.returncode else None


def _ends_in_time(process: subprocess.Popen[bytes]) -> bool:
    give_up = clock.monotonic() + CHECK_SECONDS
    while clock.monotonic() < give_up:
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            liveness.tick()
        else:
            return True
    process.kill()
    process.wait()
    return False

"""A folder of `step-N` checkpoints: how one is begun, committed, found and retired."""

import errno
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE, OWN_SUMS, Sums, sum_files
from campaign.base.disk import Record, discard, sync, write_record
from campaign.base.files import exists, is_folder, names_in
from campaign.checkpoints.removal import delete_checkpoint, finish_deletions, move_aside
from campaign.train.errors import CheckpointFailed
from campaign.train.outages import RankWaiter

BOOKKEEPING = "checkpoint.json"
METADATA = ".metadata"

_COMMITTED = re.compile(r"step-(\d+)")
_PARTIAL = ".partial-"


@dataclass(frozen=True)
class Store:
    """Names, lists, commits and prunes the checkpoints of one folder. Only rank 0 changes the folder.

    A save is written in a hidden folder and renamed, so a kill or an error leaves no half `step-N`.
    """

    folder: Path
    lease: Path | None = None  # the attempt's staging folder; a successor replaces it with a plain file

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def newest_first(self) -> list[tuple[int, Path]]:
        try:
            matches = [_COMMITTED.fullmatch(name) for name in os.listdir(self.folder)]
        except FileNotFoundError:  # any other error must not pass for an empty folder
            return []
        return sorted(((int(match[1]), self.folder / match[0]) for match in matches if match), reverse=True)

    def begin(self, step: int) -> Path:
        """A new folder from which one rename commits. Nothing is ever written over."""
        self.check_lease()
        self.folder.mkdir(parents=True, exist_ok=True)
        for abandoned in names_in(self.folder):
            if abandoned.startswith(_PARTIAL):
                discard(self.folder / abandoned)
        finish_deletions(self.folder)
        name = f"{_PARTIAL}{step}-{secrets.token_hex(6)}"
        parent = (
            self.lease if self.lease and _can_rename(self.lease / name, self.folder / name) else self.folder
        )
        (parent / name).mkdir()
        return parent / name

    def commit(
        self,
        scratch: Path,
        step: int,
        shards: Sums,
        record: Record,
        files: Mapping[str, bytes],
        waiter: RankWaiter,
    ) -> Path:
        """Add the small files to the shards in `scratch`, and rename it to `step-N`."""
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        write_record(scratch / BOOKKEEPING, {"step": step, **record})
        small = [METADATA, BOOKKEEPING, *files]
        write_record(
            scratch / OWN_SUMS, {"files": dict(sorted((shards | sum_files(scratch, small)).items()))}
        )
        (scratch / COMPLETE).touch()
        written = {scratch / name for name in (*small, COMPLETE)}
        for path in (*written, *{path.parent for path in written}):
            sync(path)

        target = self.path(step)
        waiter.call(self.check_lease)
        waiter.call(lambda: self.set_aside(target, "replaced"))
        waiter.call(lambda: self._publish(scratch, target))
        return target

    def _publish(self, scratch: Path, target: Path) -> None:
        """Safe to repeat, also after a rename that the server carried out and did not confirm."""
        self.check_lease()
        if exists(scratch) or not exists(target):
            os.rename(scratch, target)
        sync(self.folder)

    def set_aside(self, path: Path, why: str) -> None:
        """Hide the checkpoint if it is there. A campaign would take a visible one for a checkpoint still."""
        if exists(path):
            move_aside(path, self.folder, f".{why}-{path.name}-{secrets.token_hex(3)}")

    def prune(self, keep: int, newest: int) -> None:
        older = [path for step, path in self.newest_first() if step <= newest]
        for path in older[keep:]:
            delete_checkpoint(path)

    def check_lease(self) -> None:
        if self.lease and not is_folder(self.lease):
            raise CheckpointFailed(f"a later attempt has taken over this stage ({self.lease} was withdrawn)")


def _can_rename(source: Path, target: Path) -> bool:
    """Try it: two mounts of one file system have the same device number, yet refuse a rename."""
    source.mkdir()
    try:
        source.rename(target)
    except OSError as error:
        source.rmdir()
        if error.errno == errno.EXDEV:
            return False
        raise
    target.rmdir()
    return True

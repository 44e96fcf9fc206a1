"""Copies of the newest checkpoint's shards on a node's own disk."""

import hashlib
import os
import shutil
import stat
import time
from pathlib import Path

from campaign.base.disk import discard
from campaign.base.storage import optional

_PREFIX = "campaign-shards-"
_EXPIRY = "expires-"  # and the job's deadline; an empty file, so that a kill cannot tear it
_FREE_SPACE_FACTOR = 3  # the last copy stays during a save only if the new one fits this many times


class LocalCopies:
    """One folder for a stage's ranks on a node, with a `step-N` for each checkpoint that it holds part of.

    Nothing here is trusted before it is hashed, and no failure here fails a save or a load.
    """

    def __init__(self, root: Path, store: Path) -> None:
        # The host tells the local site's virtual nodes apart.
        owner = os.fsencode(f"{os.getuid()} {os.environ.get('CAMPAIGN_HOST')} {store}")
        self.folder = root / f"{_PREFIX}{hashlib.sha256(owner).hexdigest()[:16]}"

    def begin(self, step: int, size: int) -> Path:
        """Where a rank is to write its `size` bytes. Raises OSError if the disk is of no use."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(self.folder):
            raise PermissionError(f"{self.folder} is not this user's alone")
        if deadline := os.environ.get("CAMPAIGN_DEADLINE"):
            (self.folder / f"{_EXPIRY}{float(deadline):.0f}").touch()
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        if shutil.disk_usage(self.folder).free < _FREE_SPACE_FACTOR * size * ranks_here:
            self.keep_only(step)
        self._path(step).mkdir(exist_ok=True)
        return self._path(step)

    def folder_of(self, step: int) -> Path | None:
        """Where this node's copies of a checkpoint's files may lie. None if others could write there."""
        with optional(f"use {self.folder}"):
            if _is_private(self.folder):
                return self._path(step)
        return None

    def keep_only(self, step: int | None) -> None:
        with optional(f"clear {self.folder}"):
            for path in list(self.folder.glob("step-*")) if _is_private(self.folder) else ():
                if step is None or path != self._path(step):
                    discard(path)

    def remove(self) -> None:
        discard(self.folder)

    def remove_expired(self) -> None:
        """Delete what this user's killed jobs have left here, once their deadline has passed."""
        with optional(f"list {self.folder.parent}"):
            for folder in self.folder.parent.glob(f"{_PREFIX}*"):
                with optional(f"clear {folder}"):
                    if folder != self.folder and _is_private(folder) and _has_expired(folder):
                        discard(folder)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"


def _has_expired(folder: Path) -> bool:
    texts = [file.name.removeprefix(_EXPIRY) for file in folder.glob(f"{_EXPIRY}*")]
    deadlines = [int(text) for text in texts if text.isdecimal()]
    return bool(deadlines) and max(deadlines) < time.time()


def _is_private(folder: Path) -> bool:
    """Shards are unpickled, and the disk may be everyone's /tmp."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022

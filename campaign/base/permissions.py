"""Permission bits: what this user may do, what a team needs, and what a copy may have.

Nobody is to read a copy who cannot read the original.
A file is also guarded by the folders above it, and a copy in another place may belong to another group.
Access control lists are not read: where one grants more, the copy is only the more private.
"""

import logging
import os
import stat
from pathlib import Path

from campaign.base.files import entries_in, status_of
from campaign.base.storage import optional, retrying

_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH

log = logging.getLogger(__name__)


def is_forbidden(path: Path, access: int = os.R_OK) -> bool:
    """Whether permissions deny this access, at the path or above it. A path that is not there is free."""
    try:
        status = status_of(path)
    except PermissionError as error:
        log.debug("A folder above %s is closed: %s", path, error)
        return True
    if status is None:
        return False
    return not os.access(path, access | os.X_OK if stat.S_ISDIR(status.st_mode) else access)


def share_with_group(path: Path, umask: int) -> None:
    """Where the umask lets the group write, give the group what it would have from an ordinary file.

    safetensors, `mkstemp` and `mkdtemp` make private files whatever the umask, and a teammate could neither
    resume from such a checkpoint nor prune it. Links are not followed.
    """
    if not umask & stat.S_IRWXG:
        with optional(f"open {path} to the group"):
            _share(path)


def _share(path: Path) -> None:
    status = status_of(path, follow_symlinks=False)
    if status is None or stat.S_ISLNK(status.st_mode):
        return
    is_folder = stat.S_ISDIR(status.st_mode)
    wanted = stat.S_IRWXG if is_folder else stat.S_IRGRP
    if status.st_mode & wanted != wanted and status.st_uid == os.getuid():
        path.chmod(status.st_mode | wanted)
    for entry in entries_in(path) if is_folder else ():
        _share(Path(entry.path))


@retrying
def allowed_bits(original: Path, destination: Path) -> int:
    """A mask for the mode of a copy of `original` that is made in the folder `destination`.

    The folders above both guard the copy as they guard the original, so they do not count.
    """
    original, destination = original.resolve(), destination.resolve()
    place = destination.stat()
    groups = {place.st_gid} if place.st_mode & stat.S_ISGID else {place.st_gid, os.getegid()}
    guards = [(above.stat(), _ENTER) for above in original.parents if not destination.is_relative_to(above)]
    status = original.stat()
    guards.append((status, _ENTER if stat.S_ISDIR(status.st_mode) else _READ))
    mask = stat.S_IRWXU
    if all(_admits(guard, bit, group) for guard, bit in guards for group in groups):
        mask |= stat.S_IRWXG
    if all(_admits(guard, bit, None) for guard, bit in guards):
        mask |= stat.S_IRWXO
    return mask


def _admits(status: os.stat_result, bit: int, group: int | None) -> bool:
    return bool(status.st_mode & (bit << 3 if status.st_gid == group else bit))


@retrying
def mode_of_copy(original: Path, destination: Path) -> int:
    """The original's mode, less what the folders above it deny."""
    return original.stat().st_mode & allowed_bits(original, destination)

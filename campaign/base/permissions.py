"""Works out which permission bits a copy may have, so that nobody can read it who cannot read the original.

A file is also guarded by the folders above it, and a copy in another place may belong to another group.
Access control lists are not read: where one grants more, the copy is only the more private.
"""

import os
import stat
from pathlib import Path

from campaign.base.storage import retrying

_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH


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

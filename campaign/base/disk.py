"""Durable writes and claims, built on `mkdir` and `rename` alone.

Parallel file systems may lack locks and hard links, so nothing here uses them. In a job, each function
waits out a storage outage (see `storage.py`).
"""

import contextlib
import dataclasses
import errno
import json
import os
import secrets
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from campaign.base import liveness
from campaign.base.errors import CampaignError
from campaign.base.files import entries_in, exists, is_folder, names_in, status_of
from campaign.base.permissions import mode_of_copy
from campaign.base.storage import optional, retrying

T = TypeVar("T")

FORMAT = 1
RECORD = "record.json"

_COPY_BLOCK = 8 << 20
_LAST = ".last-"  # an empty folder, named after the highest number that has been claimed

Record = dict[str, Any]


@retrying
def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        if not is_folder(path):
            raise


def rename(source: Path, target: Path) -> None:
    """`os.rename`. A server may carry one out and then fail to answer, so a second try looks first."""
    tries = 0

    @retrying
    def attempt() -> None:
        nonlocal tries
        tries += 1
        if tries == 1 or status_of(source, follow_symlinks=False) or not status_of(target, False):
            os.replace(source, target)

    attempt()


@retrying
def remove(path: Path) -> None:
    """Delete a file, a link or a folder with all that it holds, if it is there."""
    while status := status_of(path, follow_symlinks=False):
        with contextlib.suppress(FileNotFoundError):  # another process is deleting it too
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path)
            else:
                path.unlink()


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder. Links are followed, and broken ones left out.

    The copy is no more readable than the original. It has the present time, or a purge would take it for old.
    """
    if not is_folder(source):
        _copy_file(source, target)
        return
    target_mode = mode_of_copy(source, target.parent) | stat.S_IRWXU
    retrying(target.mkdir)(target_mode, exist_ok=True)
    for entry in entries_in(source):
        if not entry.is_symlink() or exists(Path(entry.path)):
            copy(Path(entry.path), target / entry.name)


@retrying
def _copy_file(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)  # an earlier try's, which may be read-only
    with open(source, "rb") as reading:
        mode = mode_of_copy(source, target.parent)
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, mode), "wb") as writing:
            while block := reading.read(_COPY_BLOCK):
                writing.write(block)
                liveness.tick()


def discard(scratch: Path) -> None:
    """Delete a temporary file or folder if that can be done now."""
    with optional(f"delete {scratch}"):
        remove(scratch)


@retrying
def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk, where the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def scratch_name(path: Path) -> Path:
    """A hidden, unique sibling of `path`, to be renamed onto it."""
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}")


@retrying
def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    """Replace `path` so that a reader sees the old text or the new, even after a power loss."""
    scratch = scratch_name(path)
    try:
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        sync(scratch)
        os.replace(scratch, path)
    except BaseException:
        discard(scratch)
        raise
    sync(path.parent)


def write_record(path: Path, record: Record, mode: int = 0o666) -> None:
    """Write JSON that carries the format version."""
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n", mode)


def check_format(record: Any, path: Path, newest: int = FORMAT) -> Record:
    """Return `record` without its version, or refuse one that this release cannot read."""
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise CampaignError(f"{path} is damaged: it has no format version")
    version = record.pop("format")
    if version > newest:
        raise CampaignError(
            f"{path} has format {version} and this release reads up to {newest}: upgrade parsl-campaign"
        )
    return record


def from_stored(kind: type[T], stored: Mapping[str, Any], **given: Any) -> T:
    """Build a dataclass, passing over the fields that a later release has added. `given` ones override."""
    assert dataclasses.is_dataclass(kind)
    known = {field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored}
    return kind(**known | given)


@retrying
def read_record(path: Path, newest: int = FORMAT) -> Record | None:
    """Read what `write_record` wrote; None if there is no such file."""
    try:
        return check_format(json.loads(path.read_bytes()), path, newest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise CampaignError(f"{path} is damaged: {error}") from None


def claim(folder: Path, record: Record) -> bool:
    """Create `folder` with its record inside. Of all who try, exactly one gets True.

    Renaming a folder onto one that is not empty fails, so a claim appears whole or not at all.
    """
    scratch = scratch_name(folder)
    make_folder(scratch)
    try:
        write_record(scratch / RECORD, record)
        rename(scratch, folder)
    except OSError as error:
        discard(scratch)
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    sync(folder.parent)
    return True


def read_claim(folder: Path) -> Record | None:
    return read_record(folder / RECORD)


class Numbered:
    """Claims numbered from 1 in one folder. The numbers order them without any clock.

    A purge may take any record, or its whole folder. Its number stays used, so that no reader misses a new
    claim or takes it for the old one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.highest_known = 0

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06d}"

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in names_in(self.folder) if name.isdecimal())

    def last(self) -> int:
        """The highest number that is known to have been claimed, whether or not its folder is left."""
        names = (name.removeprefix(_LAST) for name in names_in(self.folder))
        return max([self.highest_known, *(int(name) for name in names if name.isdecimal())])

    def note_used(self, number: int) -> None:
        """For a number that another record mentions."""
        self.highest_known = max(self.highest_known, number)

    def read_if_there(self, number: int) -> Record | None:
        return read_claim(self.path(number))

    def read(self, number: int) -> Record:
        record = self.read_if_there(number)
        if record is None:
            raise CampaignError(f"{self.path(number) / RECORD} is lost: restore it, or delete {self.folder}")
        return record

    def claim(self, number: int, record: Record) -> bool:
        if number <= self.last() or not claim(self.path(number), record):
            return False
        with optional(f"mark the last claim in {self.folder}"):
            (self.folder / f"{_LAST}{number}").mkdir()
            if number > 1:
                (self.folder / f"{_LAST}{number - 1}").rmdir()
        return True

    def restore(self, number: int, record: Record) -> None:
        """Write a claim's record again if it is lost."""
        if not exists(self.path(number) / RECORD):
            claim(self.path(number), record)

    def append(self, record: Record) -> int:
        """Claim the next free number, whoever else is appending."""
        number = self.last() + 1
        while not self.claim(number, record):
            number += 1
        return number

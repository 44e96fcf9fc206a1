"""Durable writes and claims, built on `mkdir` and `rename` alone.

Parallel file systems may lack locks and hard links, so nothing here uses them.
"""

import contextlib
import errno
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from campaign.base.errors import CampaignError

FORMAT = 1
RECORD = "record.json"

Record = dict[str, Any]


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
        with contextlib.suppress(OSError):
            scratch.unlink()
        raise
    sync(path.parent)


def write_record(path: Path, record: Record, mode: int = 0o666) -> None:
    """Write JSON that carries the format version."""
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n", mode)


def check_format(record: Any, path: Path) -> Record:
    """Return `record` without its version, or refuse one that this release cannot read."""
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise CampaignError(f"{path} is damaged: it has no format version")
    version = record.pop("format")
    if version > FORMAT:
        raise CampaignError(
            f"{path} has format {version} and this release reads up to {FORMAT}: upgrade parsl-campaign"
        )
    return record


def read_record(path: Path) -> Record | None:
    """Read what `write_record` wrote; None if there is no such file."""
    try:
        return check_format(json.loads(path.read_bytes()), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise CampaignError(f"{path} is damaged: {error}") from None


def claim(folder: Path, record: Record) -> bool:
    """Create `folder` with its record inside. Of all who try, exactly one gets True.

    Renaming a folder onto one that is not empty fails, so a claim appears whole or not at all.
    """
    scratch = scratch_name(folder)
    scratch.mkdir(parents=True)
    try:
        write_record(scratch / RECORD, record)
        os.rename(scratch, folder)
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    sync(folder.parent)
    return True


def read_claim(folder: Path) -> Record | None:
    return read_record(folder / RECORD)


class Numbered:
    """Claims numbered from 1 in one folder. The numbers order them without any clock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06d}"

    def numbers(self) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(self.folder) if name.isdecimal())
        except FileNotFoundError:
            return []

    def last(self) -> int:
        return max(self.numbers(), default=0)

    def read(self, number: int) -> Record:
        record = read_claim(self.path(number))
        if record is None:
            raise CampaignError(f"{self.path(number)} is damaged: {RECORD} is missing")
        return record

    def claim(self, number: int, record: Record) -> bool:
        return claim(self.path(number), record)

    def append(self, record: Record) -> int:
        """Claim the next free number, whoever else is appending."""
        number = self.last() + 1
        while not self.claim(number, record):
            number += 1
        return number

"""Reads of the file system that, unlike `Path.glob`, never take an I/O error for a missing file.

In a job, each waits out a storage outage (see `storage.py`).
"""

import errno
import os
import stat
from pathlib import Path

from campaign.base.storage import retrying

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def means_absent(error: OSError) -> bool:
    """Whether the file system has answered that there is no such file, and has not just failed."""
    return error.errno in _ABSENT


@retrying
def status_of(path: Path, follow_symlinks: bool = True) -> os.stat_result | None:
    """None if there is no such file."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except OSError as error:
        if means_absent(error):
            return None
        raise


def exists(path: Path) -> bool:
    return status_of(path) is not None


def is_folder(path: Path) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_file(path: Path) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISREG(status.st_mode)


@retrying
def entries_in(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries; none if it is not there."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        if means_absent(error):
            return []
        raise


def is_folder_entry(entry: os.DirEntry[str]) -> bool:
    """Whether it is a folder or a link to one. Only a link costs a call."""
    try:
        return entry.is_dir()
    except OSError as error:
        if means_absent(error):
            return False
        raise


def names_in(folder: Path) -> frozenset[str]:
    """The names of a folder's entries; none if it is not there."""
    return frozenset(entry.name for entry in entries_in(folder))


@retrying
def files_under(folder: Path) -> list[Path]:
    """The files at any depth. Links to folders are not followed."""
    files = []
    for entry in entries_in(folder):
        if entry.is_dir(follow_symlinks=False):
            files += files_under(Path(entry.path))
        elif entry.is_file(follow_symlinks=False) or (entry.is_symlink() and is_file(Path(entry.path))):
            files.append(Path(entry.path))
    return files


@retrying
def read_if_there(file: Path) -> str | None:
    """A small file's text; None if there is no such file."""
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        if means_absent(error) or error.errno == errno.EISDIR:
            return None
        raise

"""Looks at the file system that never take an I/O error for a missing file, as `Path.glob` does."""

import errno
import os
from pathlib import Path

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def means_absent(error: OSError) -> bool:
    """Whether the file system has answered that there is no such file, and has not just failed."""
    return error.errno in _ABSENT


def exists(path: Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        if means_absent(error):
            return False
        raise
    return True


def entries_in(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries; none if it is not there."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        if means_absent(error):
            return []
        raise


def is_folder(entry: os.DirEntry[str]) -> bool:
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


def files_under(folder: Path) -> list[Path]:
    """The files at any depth. Links to folders are not followed."""
    files = []
    for entry in entries_in(folder):
        if entry.is_dir(follow_symlinks=False):
            files += files_under(Path(entry.path))
        elif not entry.is_symlink() or (exists(Path(entry.path)) and not is_folder(entry)):
            files.append(Path(entry.path))
    return files


def read_if_there(file: Path) -> str | None:
    """A small file's text; None if there is no such file."""
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        if means_absent(error) or error.errno == errno.EISDIR:
            return None
        raise

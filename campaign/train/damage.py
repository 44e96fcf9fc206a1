"""Tells a damaged checkpoint from a file system or a machine that is failing.

A checkpoint that is called unreadable is set aside, so that takes proof: the same check has to fail twice,
with no I/O error, and with a listing of the folder above it in between.
"""

import contextlib
import errno
import io
import logging
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem

from campaign.base.errors import CampaignError
from campaign.base.files import means_absent
from campaign.base.storage import may_pass
from campaign.train.errors import CheckpointUnreadable, one_line

# torch's CPU allocator raises a plain RuntimeError, so only its text tells.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "not enough memory")

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_or_prove_damage(path: Path, read: Callable[[], T]) -> T:
    """Call `read`, which reads from the checkpoint at `path`. An I/O error comes out as an OSError."""
    try:
        with _classifying(path):
            return read()
    except CheckpointUnreadable as error:
        log.debug("Reading again, to confirm: %s", error)
    os.listdir(path.parent)  # raises on a node that has lost the mount, where every file seems missing
    with _classifying(path):
        return read()


@contextlib.contextmanager
def _classifying(path: Path) -> Iterator[None]:
    """Raise the I/O error behind an exception if there is one, and CheckpointUnreadable for bad content."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        causes = _causes(error)
        if io_error := next((each for each in causes if _is_io_error(each)), None):
            raise io_error from None
        if isinstance(error, CampaignError) or any(map(_is_machine_error, causes)):
            raise
        raise CheckpointUnreadable(f"{path}: {one_line(error)}") from None


def _causes(error: BaseException) -> list[BaseException]:
    """The error and all that it wraps. DCP keeps each rank's error in `failures`."""
    found = [error]
    for each in found:
        wrapped = [each.__cause__, each.__context__]
        if isinstance(each, CheckpointException):
            wrapped += [failure for failure, _ in each.failures.values()]
        found += [inner for inner in wrapped if inner is not None and inner not in found]
    return found


def _is_io_error(error: BaseException) -> bool:
    """Any OSError but the file system's answer that no such file is there."""
    return isinstance(error, OSError) and not means_absent(error) and error.errno != errno.EISDIR


def _is_machine_error(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError, getattr(torch, "AcceleratorError", ()))):
        return True
    return any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)


class WatchedFiles(FileSystem):
    """DCP's files, except that an I/O error always comes out as itself.

    `torch.load` drops an error that it meets inside a zip archive, and says that the archive is corrupt.
    """

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        with Path(path).open("rb", buffering=0) as file:
            watched = _WatchedFile(file)
            try:
                yield io.BufferedReader(watched)
            finally:
                if watched.error:
                    raise OSError(watched.error.errno, watched.error.strerror, os.fspath(path))


class _WatchedFile(io.RawIOBase):
    """Reads a file, and remembers the first I/O error."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            self.error = self.error or error
            raise

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError as error:
            if may_pass(error):  # any other is a bad offset, which a corrupt archive can ask for
                self.error = self.error or error
            raise

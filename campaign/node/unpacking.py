"""One job's copy of its code and Python environment on a node's own disk."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tarfile
import threading
from typing import IO, Any

from campaign.node.diagnostics import ignoring
from campaign.node.wire import Message

PREFIX = "campaign-pack-"
SPARE_BYTES = 256 << 20  # left free for the trainer

_LOCK = "in-use"


class NotUnpacked(Exception):
    """Says why, in words that follow "because"."""


class _Summed:
    """Reads an archive once, for both its contents and its checksum."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event) -> None:
        self.sum = hashlib.sha256()
        self._file, self._cancelled = file, cancelled

    def read(self, size: int) -> bytes:
        if self._cancelled.is_set():
            raise NotUnpacked("the job is ending")
        self.sum.update(data := self._file.read(size))
        return data


class LocalCopy:
    """A lock, which the kernel drops however the job ends, tells later jobs whether the folder is in use."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.cancelled = threading.Event()
        self._lock: int | None = None

    def unpack(self, parts: list[Message]) -> None:
        """Afterwards the folder holds these parts and no others, or else nothing."""
        try:
            self._claim()
            names = {part["name"] for part in parts}
            for name in set(os.listdir(self.folder)) - names - {_LOCK}:
                shutil.rmtree(os.path.join(self.folder, name))
            missing = [part for part in parts if not os.path.isdir(os.path.join(self.folder, part["name"]))]
            needed, free = sum(part["bytes"] for part in missing), shutil.disk_usage(self.folder).free
            if needed + SPARE_BYTES > free:
                raise NotUnpacked(f"{os.path.dirname(self.folder)} has no room for {needed >> 20} MB")
            for part in missing:
                self._extract(part)
        except (OSError, NotUnpacked) as error:
            self.remove()
            if isinstance(error, NotUnpacked):
                raise
            raise NotUnpacked(
                f"unpacking into {os.path.dirname(self.folder)} failed ({error.strerror})"
            ) from None

    def _claim(self) -> None:
        if self._lock is not None:
            return
        root = os.path.dirname(self.folder)
        os.makedirs(root, exist_ok=True)
        _remove_abandoned(root)
        os.mkdir(self.folder, 0o700)
        self._lock = os.open(unnamed := os.path.join(self.folder, "new"), os.O_CREAT | os.O_RDWR, 0o600)
        with ignoring(f"lock {self.folder}"):  # a disk without locks is never swept
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(unnamed, os.path.join(self.folder, _LOCK))
        with contextlib.suppress(FileNotFoundError):  # it has been renamed
            os.unlink(unnamed)

    def _extract(self, part: Message) -> None:
        target = os.path.join(self.folder, part["name"])
        scratch = f"{target}.new"
        with open(part["archive"], "rb") as file:
            stream: Any = _Summed(file, self.cancelled)
            try:
                with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
                    _write_members(archive, scratch)
                while stream.read(1 << 16):
                    continue
            except tarfile.TarError:
                stream.sum.update(b"unreadable")
        if stream.sum.hexdigest() != part["sha256"]:
            raise NotUnpacked(f"{part['archive']} does not match its checksum")
        if part["kind"] == "environment":
            _repoint_scripts(os.path.join(scratch, "bin"), part["origin"], target)
        os.rename(scratch, target)

    def remove(self) -> None:
        if self._lock is not None:
            _remove(self.folder)
            os.close(self._lock)
            self._lock = None


def _write_members(archive: tarfile.TarFile, root: str) -> None:
    """Only into folders that the archive itself has made, since it is not verified until its end."""
    os.mkdir(root)
    folders = {""}
    for member in archive:
        above, name = os.path.split(member.name)
        if above not in folders or name in ("", ".", ".."):
            raise tarfile.TarError(member.name)
        path = os.path.join(root, member.name)
        if member.isdir():
            os.mkdir(path)
            folders.add(member.name)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif source := archive.extractfile(member):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777), "wb") as file:
                shutil.copyfileobj(source, file, 1 << 16)
            os.utime(path, (member.mtime, member.mtime))  # by which Python trusts its bytecode


def _repoint_scripts(folder: str, origin: str, target: str) -> None:
    """Programs such as torchrun name their Python in their first lines."""
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        if entry.is_file(follow_symlinks=False):
            with open(entry.path, "rb") as file:
                lines = (b"#!" + file.read()).split(b"\n", 2) if file.read(2) == b"#!" else []
            old, new = os.fsencode(f"{origin}/bin/"), os.fsencode(f"{target}/bin/")
            if any(old in line for line in lines[:2]) and os.access(entry.path, os.W_OK):
                with open(entry.path, "wb") as file:
                    file.write(b"\n".join([*(line.replace(old, new) for line in lines[:2]), *lines[2:]]))


def _remove(folder: str) -> None:
    """The lock goes last, so that a removal that is cut short is finished by a later job."""
    with ignoring(f"list {folder}"):
        for name in set(os.listdir(folder)) - {_LOCK}:
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: str) -> None:
    for lock in glob.glob(os.path.join(glob.escape(root), f"{PREFIX}*", _LOCK)):
        folder = os.path.dirname(lock)
        with ignoring(f"take over {folder}"), open(lock, "r+b") as file:
            if os.lstat(folder).st_uid == os.getuid() and not os.path.islink(folder):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)

"""Damage that shows in a checkpoint's files without any earlier checksum. Nothing is unpickled."""

from pathlib import Path
from typing import BinaryIO

from campaign.artifacts.checksums import COMPLETE, file_names
from campaign.base.files import is_file
from campaign.base.storage import retrying
from campaign.checkpoints.nan_scan import read_header

_NEVER_EMPTY = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".pkl", ".json"}
_ARCHIVES = {".pt", ".pth", ".ckpt", ".bin", ".npz", ".pkl"}
_ZIP_START = b"PK\x03\x04"
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 65535


@retrying
def visible_damage(checkpoint: Path, previous: Path | None) -> str | None:
    """A file that is empty or cut short, if any. `previous` shows which files should not be empty."""
    for name in file_names(checkpoint):
        file = checkpoint / name
        size = file.stat().st_size
        if size == 0 and name != COMPLETE:
            namesake = previous / name if previous else None
            was_full = namesake is not None and is_file(namesake) and namesake.stat().st_size > 0
            if was_full or file.suffix in _NEVER_EMPTY or file.name == ".metadata":
                return f"{file.name} is empty"
        elif _cut_short(file, size):
            return f"{file.name} is cut short"
    return None


def states_its_length(file: Path) -> bool:
    """Whether it is a zip or safetensors file, of which `visible_damage` can tell if it is cut short."""
    with open(file, "rb") as stream:
        head = stream.read(9)
    return (file.suffix in _ARCHIVES and head.startswith(_ZIP_START)) or _is_safetensors(file, head)


def _is_safetensors(file: Path, head: bytes) -> bool:
    return file.suffix == ".safetensors" and head[8:] == b"{" and not any(head[4:8])


def _has_zip_directory(stream: BinaryIO, size: int) -> bool:
    """`zipfile.is_zipfile` would take a read error for a missing one."""
    stream.seek(max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT))
    tail = stream.read()
    return 0 <= tail.rfind(b"PK\x05\x06") <= len(tail) - _ZIP_END_BYTES


def _cut_short(file: Path, size: int) -> bool:
    if file.suffix not in _ARCHIVES and file.suffix != ".safetensors":
        return False
    with open(file, "rb") as stream:
        head = stream.read(9)
        if head.startswith(_ZIP_START):
            return not _has_zip_directory(stream, size)
        if not _is_safetensors(file, head):
            return False
        try:
            start, tensors = read_header(stream)
        except ValueError:
            return True
        return size < start + max((end for _, _, end in tensors.values()), default=0)

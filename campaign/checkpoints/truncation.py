"""Damage that shows in a checkpoint's files without any earlier checksum. Nothing is unpickled."""

import zipfile
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE, file_names
from campaign.checkpoints.nan_scan import read_header

_NEVER_EMPTY = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".pkl", ".json"}
_ARCHIVES = {".pt", ".pth", ".ckpt", ".bin", ".npz"}


def visible_damage(checkpoint: Path, previous: Path | None) -> str | None:
    for name in file_names(checkpoint):
        file = checkpoint / name
        size = file.stat().st_size
        if size == 0 and name != COMPLETE:
            namesake = previous / name if previous else None
            was_full = namesake is not None and namesake.is_file() and namesake.stat().st_size > 0
            if was_full or file.suffix in _NEVER_EMPTY or file.name == ".metadata":
                return f"{file.name} is empty"
        elif _cut_short(file, size):
            return f"{file.name} is cut short"
    return None


def _cut_short(file: Path, size: int) -> bool:
    if file.suffix not in _ARCHIVES and file.suffix != ".safetensors":
        return False
    with open(file, "rb") as stream:
        head = stream.read(9)
        if head.startswith(b"PK\x03\x04"):
            return not zipfile.is_zipfile(stream)
        if file.suffix != ".safetensors" or head[8:] != b"{" or any(head[4:8]):
            return False
        try:
            start, tensors = read_header(stream)
        except ValueError:
            return True
        return size < start + max((end for _, _, end in tensors.values()), default=0)

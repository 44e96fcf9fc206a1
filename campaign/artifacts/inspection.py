"""Damage that shows in a checkpoint's files without any earlier checksum. Nothing is unpickled."""

import json
import zipfile
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE, file_names

_NEVER_EMPTY = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".pkl", ".json"}
_ARCHIVES = {".pt", ".pth", ".ckpt", ".bin", ".npz"}
_LONGEST_HEADER = 100 << 20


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
        length = int.from_bytes(head[:8], "little")
        if file.suffix != ".safetensors" or head[8:] != b"{" or length > _LONGEST_HEADER:
            return False
        try:
            header = json.loads(b"{" + stream.read(length - 1))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
            return bool(size < 8 + length + max(ends, default=0))
        except (ValueError, KeyError, TypeError, IndexError):
            return True

"""NaN in a checkpoint's safetensors files, found without torch or numpy."""

import json
from pathlib import Path
from typing import BinaryIO

from campaign.artifacts.checksums import file_names
from campaign.base.storage import retrying

LARGEST_SEARCH = 1 << 30  # bytes; past this, only the start of each tensor is read, since NaN spreads

_BLOCK = 4 << 20
_SAMPLE = 64 << 10
# For each type: its width, and the bits that every NaN made by arithmetic has in its top two bytes.
_NAN_BITS = {"F32": (4, 0x7F, 0xC0), "BF16": (2, 0x7F, 0xC0), "F16": (2, 0x7E, 0), "F64": (8, 0x7F, 0xF8)}


def read_header(stream: BinaryIO) -> tuple[int, dict[str, tuple[str, int, int]]]:
    """Where the data starts, and each tensor's type and span in it. Raises ValueError if it is no header."""
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    try:
        header = json.loads(stream.read(min(length, 100 << 20)))
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        return 8 + length, {name: (entry["dtype"], *entry["data_offsets"]) for name, entry in tensors.items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(error) from None


def _has_nan(data: bytes, width: int, top: int, second: int) -> bool:
    def marks(place: int, bits: int) -> int:
        table = bytes(byte & bits == bits for byte in range(256))
        return int.from_bytes(data[width - place :: width].translate(table))

    return bool((tops := marks(1, top)) and tops & marks(2, second))


@retrying
def find_nan(checkpoint: Path) -> str | None:
    """Which tensor holds NaN, if one does."""
    files = [file for name in file_names(checkpoint) if (file := checkpoint / name).suffix == ".safetensors"]
    whole = sum(file.stat().st_size for file in files) <= LARGEST_SEARCH
    for file in files:
        with open(file, "rb") as stream:
            try:
                start, tensors = read_header(stream)
            except ValueError:
                continue
            for name, (kind, first, end) in tensors.items():
                end = end if whole else min(end, first + _SAMPLE)
                for offset in range(first, end, _BLOCK) if kind in _NAN_BITS else ():
                    stream.seek(start + offset)
                    if _has_nan(stream.read(min(_BLOCK, end - offset)), *_NAN_BITS[kind]):
                        return f"{name} in {file.name} holds NaN"
    return None

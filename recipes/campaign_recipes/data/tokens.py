"""Files of token ids: NumPy's, raw ones such as OLMo's, Megatron's and llm.c's."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from campaign.base.errors import BadInput

_LLMC_HEADER = 1024  # bytes: a magic number, a version and the count of tokens, as int32
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGICS = (20240520, 20240801, 20240522)  # the last is of its multiple-choice questions
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def map_tokens(path: Path, vocabulary: int, raw_dtype: str | None) -> NDArray[Any]:
    """The file's tokens, mapped into memory. `raw_dtype` is for a file that does not say its own."""
    if "labels_mask" in path.name or "label_mask" in path.name:
        raise BadInput(f"{path} is a loss mask, which pretrain cannot honour; pick the tokens with `files`")
    with path.open("rb") as file:
        head = file.read(12)
    try:
        if head.startswith(b"\x93NUMPY"):
            stored = np.load(path, mmap_mode="r")
        elif (stored := _llmc(path, head)) is None and (stored := _megatron(path)) is None:
            stored = _raw(path, vocabulary, raw_dtype)
    except ValueError as error:
        raise BadInput(f"{path} is not a file of tokens: {error}") from None
    if stored.dtype.kind not in "iu":
        raise BadInput(f"{path} holds {stored.dtype}, not integer tokens")
    flat: NDArray[Any] = stored.reshape(-1)
    return flat


def _raw(path: Path, vocabulary: int, given: str | None) -> NDArray[Any]:
    dtype = given or ("uint16" if vocabulary <= 2**16 else "uint32")
    stored = np.memmap(path, dtype, mode="r")
    if not given and len(stored) >= 256 and not stored[1:256:2].any():
        raise BadInput(f"{path}: every second {dtype} token is 0; set token_dtype to the file's own type")
    return stored


def _llmc(path: Path, head: bytes) -> NDArray[Any] | None:
    magic, version, count = struct.unpack("<3i", head.ljust(12, b"\0"))
    if magic not in _LLMC_MAGICS:
        return None
    if (magic, version) not in _LLMC_DTYPES:
        raise BadInput(f"{path} is one of llm.c's files, but no shard of tokens ({magic}, version {version})")
    return _counted(path, _LLMC_DTYPES[magic, version], _LLMC_HEADER, count, "its llm.c header")


def _megatron(path: Path) -> NDArray[Any] | None:
    index = path.with_suffix(".idx")
    if path.suffix != ".bin" or not index.is_file():
        return None
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size)
        if not header.startswith(b"MMIDIDX\0\0"):
            return None
        try:
            _, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
            if version != 1 or code not in _MEGATRON_DTYPES:
                raise BadInput(f"{index} has version {version} and dtype {code}, which are not of token ids")
            # Each sequence's length follows, and then each one's offset. The last of both give the size.
            file.seek(_MEGATRON_HEADER.size + 4 * (sequences - 1))
            (length,) = struct.unpack("<i", file.read(4))
            file.seek(_MEGATRON_HEADER.size + 4 * sequences + 8 * (sequences - 1))
            (offset,) = struct.unpack("<q", file.read(8))
        except struct.error:
            raise BadInput(f"{index} is damaged or incomplete") from None
    dtype = _MEGATRON_DTYPES[code]
    return _counted(path, dtype, 0, offset // np.dtype(dtype).itemsize + length, index.name)


def _counted(path: Path, dtype: str, offset: int, count: int, source: str) -> NDArray[Any]:
    held = (path.stat().st_size - offset) // np.dtype(dtype).itemsize
    if held != count:
        raise BadInput(f"{path} holds {max(held, 0):,} tokens, and {source} says {count:,}; is it complete?")
    return np.memmap(path, dtype, mode="r", offset=offset, shape=count) if count else np.empty(0, dtype)

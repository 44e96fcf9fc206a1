"""Sizes and hashes of an artifact's files."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, NotRequired, Protocol, TypedDict

import xxhash

from campaign.base import liveness
from campaign.base.files import files_under, is_folder, status_of
from campaign.base.storage import retrying

# Our own checkpointer leaves the sums that its ranks computed in this file, as a record
# `{"files": {name: FileSum}}`, so that nobody has to read the shards again to commit them.
OWN_SUMS = "checksums.json"
COMPLETE = ".complete"

_READERS = 8
_BLOCK = 4 << 20


class FileSum(TypedDict):
    """A file too large for one node is hashed in `parts`, and `xxh3_128` is then the hash of their hashes."""

    size: int
    xxh3_128: str
    part_size: NotRequired[int]
    parts: NotRequired[int]


Sums = dict[str, FileSum]


class FilePart(NamedTuple):
    path: str
    start: int
    length: int


class Hasher(Protocol):
    """Reads files, on this node or on others."""

    def part_size(self, total: int) -> int | None:
        """The most bytes of one file that one node should read, of `total` in all. None for no limit."""

    def hash_parts(self, parts: Sequence[FilePart]) -> list[str]: ...


def hash_part(part: FilePart) -> str:
    digest, left = xxhash.xxh3_128(), part.length
    with open(part.path, "rb", buffering=0) as file:
        file.seek(part.start)
        while left and (block := file.read(min(left, _BLOCK))):
            digest.update(block)
            left -= len(block)
            liveness.tick()
    return digest.hexdigest()


class LocalHasher:
    def part_size(self, total: int) -> int | None:
        return None

    @retrying
    def hash_parts(self, parts: Sequence[FilePart]) -> list[str]:
        is_small = sum(part.length for part in parts) <= _BLOCK and len(parts) <= _READERS
        if is_small or not threading.main_thread().is_alive():  # no pool starts while Python exits
            return [hash_part(part) for part in parts]
        with ThreadPoolExecutor(_READERS, "hash") as pool:
            return list(pool.map(hash_part, parts))


LOCAL_HASHER = LocalHasher()


def file_names(root: Path) -> list[str]:
    """The files under `root`, relative to it. A lone file is named `.`."""
    if not is_folder(root):
        return ["."]
    return sorted(path.relative_to(root).as_posix() for path in files_under(root))


def sum_files(
    root: Path, names: Iterable[str] | None = None, hasher: Hasher = LOCAL_HASHER, in_parts: bool = False
) -> Sums:
    """With `in_parts`, a file that is too large for one of the hasher's nodes is split between them."""
    names = file_names(root) if names is None else names
    sizes = {name: retrying((root / name).stat)().st_size for name in names}
    limit = hasher.part_size(sum(sizes.values())) if in_parts else None
    return _sums(root, {name: (size, limit) for name, size in sizes.items()}, hasher)


def _sums(root: Path, files: dict[str, tuple[int, int | None]], hasher: Hasher) -> Sums:
    """`files` gives each one's size, and the size of the parts to hash it in."""
    parts = {name: _parts_of(root / name, size, limit) for name, (size, limit) in files.items()}
    hashes = iter(hasher.hash_parts([part for each in parts.values() for part in each]))
    sums: Sums = {}
    for name, (size, _) in files.items():
        own = list(itertools.islice(hashes, len(parts[name])))
        sums[name] = {"size": size, "xxh3_128": own[0]}
        if len(own) > 1:
            whole = xxhash.xxh3_128_hexdigest("".join(own).encode())
            sums[name] |= {"xxh3_128": whole, "part_size": parts[name][0].length, "parts": len(own)}
    return sums


def _parts_of(path: Path, size: int, limit: int | None) -> list[FilePart]:
    if not limit or size <= limit:
        return [FilePart(str(path), 0, size)]
    return [FilePart(str(path), start, min(limit, size - start)) for start in range(0, size, limit)]


def total_size(sums: Sums) -> int:
    return sum(entry["size"] for entry in sums.values())


def find_damage(root: Path, sums: Sums, *, read: bool = True, hasher: Hasher = LOCAL_HASHER) -> str | None:
    """Say how the files differ from their sums, if they do. Without `read`, only sizes are compared."""
    for name, expected in sums.items():
        status = status_of(root / name)
        if status is None:
            return f"{(root / name).name} is missing"
        if status.st_size != expected["size"]:
            return f"{(root / name).name} has {status.st_size} bytes instead of {expected['size']}"
    if read:
        files = {name: (entry["size"], entry.get("part_size")) for name, entry in sums.items()}
        for name, found in _sums(root, files, hasher).items():
            if found["xxh3_128"] != sums[name]["xxh3_128"]:
                return f"{(root / name).name} does not match its checksum"
    return None

"""Sizes and hashes of an artifact's files."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import xxhash

# Our own checkpointer leaves the sums that its ranks computed in this file, as a record
# `{"files": {name: FileSum}}`, so that nobody has to read the shards again to commit them.
OWN_SUMS = "checksums.json"
COMPLETE = ".complete"

_READERS = 8
_BLOCK = 4 << 20


class FileSum(TypedDict):
    size: int
    xxh3_128: str


Sums = dict[str, FileSum]


def sum_file(path: Path) -> FileSum:
    digest, size = xxhash.xxh3_128(), 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            size += len(block)
    return {"size": size, "xxh3_128": digest.hexdigest()}


def file_names(root: Path) -> list[str]:
    """The files under `root`, relative to it. A lone file is named `.`."""
    if not root.is_dir():
        return ["."]

    def fail(error: OSError) -> None:
        raise error

    paths = (Path(folder, name) for folder, _, names in os.walk(root, onerror=fail) for name in names)
    return sorted(path.relative_to(root).as_posix() for path in paths if path.is_file())


def sum_files(root: Path, names: Iterable[str] | None = None) -> Sums:
    names = file_names(root) if names is None else list(names)
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(names, pool.map(lambda name: sum_file(root / name), names), strict=True))


def find_damage(root: Path, sums: Sums, *, read: bool = True) -> str | None:
    """Say how the files differ from their sums, if they do. Without `read`, only sizes are compared."""
    for name, expected in sums.items():
        try:
            size = (root / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return f"{(root / name).name} is missing"
        if size != expected["size"]:
            return f"{(root / name).name} has {size} bytes instead of {expected['size']}"
    if read:
        for name, found in sum_files(root, sums).items():
            if found != sums[name]:
                return f"{(root / name).name} does not match its checksum"
    return None

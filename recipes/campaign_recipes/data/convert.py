"""Plain copies of tables and compressed files, which ranks can then read from any offset."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from campaign.base.disk import discard, make_folder, rename, scratch_name, sync
from campaign.base.errors import BadInput
from campaign.base.permissions import mode_of_copy
from campaign_recipes.data.files import DataFile
from campaign_recipes.data.formats import decompressed, text_layout
from campaign_recipes.data.tables import read_table

if TYPE_CHECKING:
    from campaign.train.ranks import Ranks

_VERSION = 1  # part of a copy's name; raise it when a file would be converted differently
_CHUNK = 1 << 20
_REPORT_EVERY = 1 << 28  # bytes
_ABANDONED_AFTER = 3600  # seconds in which nothing was written


def readable(files: Sequence[DataFile], cache: Path, ranks: "Ranks") -> list[DataFile]:
    """The files, with a copy in `cache` for each that needs one. The ranks share the work."""
    pending = [file for file in files if file.storage]
    if not pending:
        return list(files)
    ranks.first(lambda: _tidy(cache))
    shares = ranks.gather(
        ranks.each(lambda: [_copy(file, cache) for file in pending[ranks.rank :: ranks.size]])
    )
    copies = ranks.first(lambda: {copy.origin: copy for share in shares for copy in share})
    plain = [copies.get(file, file) for file in files]
    if not (plain := [file for file in plain if file.size > file.start]):
        raise BadInput(f"{files[0].path} has no rows")
    return plain


def beginning(file: DataFile, rows: int) -> DataFile:
    """A copy in memory that holds at least the first so many rows. Its last line may be cut off."""
    if file.storage is None:
        return file
    content, lines = io.BytesIO(), 0
    for piece in _content(file):
        content.write(piece)
        if (lines := lines + piece.count(b"\n")) > 2 * rows:
            break
    data = content.getvalue()
    encoding, start = text_layout(data[:4])
    return DataFile(file.path, len(data), file.kind, encoding, start, content=data, origin=file)


def _content(file: DataFile) -> Iterator[bytes]:
    assert file.storage
    if file.storage.table:
        for row in read_table(file.path, file.storage):
            # Half a surrogate pair stays an escape, so that its row is refused as in JSONL.
            yield (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    else:
        with decompressed(file.path, file.storage.codec) as stream:
            yield from iter(lambda: stream.read(_CHUNK), b"")


def _copy(file: DataFile, cache: Path) -> DataFile:
    status = file.path.stat()
    identity = repr((_VERSION, str(file.path.resolve()), status.st_size, status.st_mtime_ns))
    path = cache / f"{file.path.name[:50]}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if not path.exists():
        _write(file, path)
    with path.open("rb") as stream:
        encoding, start = text_layout(stream.read(4))
    size = path.stat().st_size
    return dataclasses.replace(
        file, path=path, size=size, encoding=encoding, start=start, storage=None, origin=file
    )


def _write(file: DataFile, path: Path) -> None:
    """The copy appears whole or not at all, also when several stages make it at once."""
    scratch, mode = scratch_name(path), mode_of_copy(file.path, path.parent) & 0o666
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode | 0o600)) as out:
            written, report_at = 0, 0
            for piece in _content(file):
                if written >= report_at:
                    print(f"converting {file.path}: {written:,} bytes so far", flush=True)
                    report_at += _REPORT_EVERY
                written += out.write(piece)
        sync(scratch)
        rename(scratch, path)
    finally:
        discard(scratch)


def _tidy(cache: Path) -> None:
    """Makes the folder, and deletes what killed jobs left half written."""
    make_folder(cache)
    for scratch in cache.glob(".*"):
        with contextlib.suppress(FileNotFoundError):  # it was finished just now
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER:
                discard(scratch)

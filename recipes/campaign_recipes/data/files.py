"""Data files, and lines that can be read from any byte offset."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from campaign.base.errors import BadInput
from campaign.base.text import encoding_of

Kind = Literal["jsonl", "text", "npy", "bin"]
Row = dict[str, Any]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".npy": "npy",
    ".bin": "bin",
}
_UNSUPPORTED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar", ".parquet", ".arrow", ".csv", ".tsv")
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04", b"PAR1\x15")
_NOT_DATA = re.compile(r"(readme|license|licence|dataset_info|manifest|meta|metadata)(\.\w+)?", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SCAN = 1 << 16


class BadRow(BadInput):
    """A row that cannot be read. The message starts with the file and line."""


@dataclass(frozen=True)
class DataFile:
    """One file of text, JSONL or tokens, which can be read from any byte offset."""

    path: Path
    size: int
    kind: Kind
    encoding: str = "utf-8"  # names the byte order, so that decoding can start anywhere
    start: int = 0  # past the byte order mark
    content: bytes | None = field(default=None, repr=False)  # of built-in data, which is on no disk

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    def lines(self, begin: int, end: int) -> Iterator[tuple[int, bytes]]:
        """The offset and bytes of each line that starts in this range, so that ranges never share a line."""
        with self.open() as file:
            begin = self._line_start(file, begin, end)
            if begin >= min(end, self.size):
                return
            end = self._line_start(file, end, self.size)
            file.seek(begin)
            data = file.read(end - begin)
        if self.encoding == "utf-8":
            pieces = data.splitlines(keepends=True)
        else:
            whole = len(data) - len(data) % self._unit
            text = data[:whole].decode(self.encoding, "surrogatepass")
            pieces = [line.encode(self.encoding, "surrogatepass") for line in _LINE.findall(text)] or [b""]
            pieces[-1] += data[whole:]
        for piece in pieces:
            yield begin, piece
            begin += len(piece)

    def decode(self, offset: int, line: bytes) -> str:
        try:
            # Files that were joined with `cat` have byte order marks inside.
            return line.decode(self.encoding).removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise self.bad(offset, "this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None

    def parse(self, offset: int, line: bytes) -> Row | None:
        """One JSONL row, or None for a blank line."""
        text = self.decode(offset, line).strip()
        if not text:
            return None
        try:
            row = json.loads(text, strict=False)
            if "\\ud" in text or "\\uD" in text:
                json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise self.bad(offset, "it holds half of a surrogate pair, which no tokenizer takes") from None
        except json.JSONDecodeError as error:
            raise self.bad(
                offset, f"{error.msg} at column {error.colno}; each line must be one JSON object"
            ) from None
        if not isinstance(row, dict):
            raise self.bad(offset, f"each line must be one JSON object, not a {type(row).__name__}")
        return row

    def where(self, offset: int) -> str:
        """`path:line`. Counts from the top, so it is for errors only."""
        before = (self.lines(at, min(at + 16 * _SCAN, offset)) for at in range(0, offset, 16 * _SCAN))
        return f"{self.path}:{1 + sum(1 for lines in before for _ in lines)}"

    def bad(self, offset: int, why: str) -> BadRow:
        return BadRow(f"{self.where(offset)}: {why}")

    @property
    def _unit(self) -> int:
        return len("\n".encode(self.encoding))

    def _line_start(self, file: BinaryIO, offset: int, limit: int) -> int:
        """The first line start at or after `offset`; `limit` or more if there is none before it."""
        if offset <= self.start:
            return self.start
        unit = self._unit
        feed, carriage = (re.escape(mark.encode(self.encoding)) for mark in "\n\r")
        ending = re.compile(b"(?=(%b%b|%b|%b))" % (carriage, feed, carriage, feed))
        position, span = offset + -offset % unit - unit, 1024
        while position < min(limit, self.size):
            file.seek(position)
            for match in ending.finditer(file.read(span + unit)):
                if match.start() % unit == 0 and match.start() < span:
                    return position + match.end(1)
            position, span = position + span, min(2 * span, _SCAN)
        return max(limit, offset) if limit < self.size else self.size


def find_files(root: Path, pattern: str | None, kinds: tuple[Kind, ...]) -> list[DataFile]:
    """The data at `root`, a file or a folder, in a fixed order."""
    if not root.exists():
        raise BadInput(f"{root} does not exist")
    paths = _in_folder(root, pattern, kinds) if root.is_dir() else [root]
    files = [_describe(path) for path in paths]
    for file in files:
        if file.size and file.kind not in kinds:
            raise BadInput(
                f"{file.path}: this recipe reads {' or '.join(kinds)}, and this looks like {file.kind}"
            )
    if not (files := [file for file in files if file.size > file.start]):
        matching = f" that matches {pattern}" if pattern else ""
        raise BadInput(f"{root} holds no {' or '.join(kinds)} data{matching}")
    return files


def _in_folder(root: Path, pattern: str | None, kinds: tuple[Kind, ...]) -> list[Path]:
    if pattern:
        return sorted(path for path in root.glob(pattern) if path.is_file())
    visible = [root / name for name in _names(root) if not _NOT_DATA.fullmatch(Path(name).name)]
    # An archive is listed so that it is refused: leaving it out would train on part of the data.
    return [
        path
        for path in visible
        if _KINDS.get(path.suffix.lower()) in kinds or path.suffix.lower() in _UNSUPPORTED
    ]


def _names(root: Path) -> list[str]:
    names = []
    for folder, folders, files in os.walk(root, followlinks=True, onerror=_fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [os.path.relpath(Path(folder, name), root) for name in files if not name.startswith(".")]
    return sorted(names)


def _fail(error: OSError) -> None:
    raise error


def _describe(path: Path) -> DataFile:
    with path.open("rb") as file:
        head = file.read(4096)
    size, kind = path.stat().st_size, _KINDS.get(path.suffix.lower())
    if head.startswith(b"\x93NUMPY"):
        return DataFile(path, size, "npy")
    if kind in ("bin", "npy"):
        return DataFile(path, size, kind)
    if path.suffix.lower() in _UNSUPPORTED or head.startswith(_ARCHIVES):
        raise BadInput(f"{path}: convert it to uncompressed JSONL, or pick other files with `files`")
    encoding, start = encoding_of(head), 0
    if encoding == "utf-8-sig":
        encoding, start = "utf-8", len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    elif encoding in ("utf-16", "utf-32"):
        encoding += "-le" if head.startswith(codecs.BOM_UTF16_LE) else "-be"
        start = len("\ufeff".encode(encoding))
    looks_like_json = head[start:].decode(encoding, "ignore").lstrip().startswith("{")
    return DataFile(path, size, kind or ("jsonl" if looks_like_json else "text"), encoding, start)

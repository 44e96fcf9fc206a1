"""Data files, and lines that can be read from any byte offset."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from campaign.base.errors import BadInput
from campaign_recipes.data import folders, formats
from campaign_recipes.data.formats import Kind as Kind
from campaign_recipes.data.formats import Storage

Row = dict[str, Any]
T = TypeVar("T")

_CONTENTS = {"jsonl": "rows", "text": "text", "npy": "tokens", "bin": "tokens"}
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
    storage: Storage | None = None  # if set, it has to be converted before it can be read
    origin: "DataFile | None" = None  # the user's file, of which this is the converted copy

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

    def interpret(self, offset: int, row: Row, read: Callable[[Row], T]) -> T:
        """`read(row)`, with the row's place added to a ValueError."""
        try:
            return read(row)
        except ValueError as error:
            raise self.bad(offset, str(error)) from None

    def where(self, offset: int) -> str:
        """`path:line`. Counts from the top, so it is for errors only."""
        before = (self.lines(at, min(at + 16 * _SCAN, offset)) for at in range(0, offset, 16 * _SCAN))
        number, shown = 1 + sum(1 for lines in before for _ in lines), self.origin or self
        is_table = shown.storage and shown.storage.table
        return f"{shown.path}, row {number}" if is_table else f"{shown.path}:{number}"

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


def find_files(
    root: Path,
    pattern: str | None,
    kinds: tuple[Kind, ...],
    split: folders.Split = "train",
    say: Callable[[str], None] = print,
    held_out: Collection[Path] = (),
) -> list[DataFile]:
    """The data at `root`, a file or a folder, in a fixed order. Of several splits, it is `split`."""
    if not root.exists():
        raise BadInput(f"{root} does not exist")
    paths = folders.data_paths(root, pattern, kinds, split, say, held_out) if root.is_dir() else [root]
    # Megatron's index stands for the tokens beside it.
    paths = list(dict.fromkeys(path.with_suffix(".bin") if path.suffix == ".idx" else path for path in paths))
    files = [describe(path) for path in paths]
    wanted = " or ".join(dict.fromkeys(_CONTENTS[kind] for kind in kinds))
    for file in files:
        if file.size and file.kind not in kinds:
            raise BadInput(
                f"{file.path}: this recipe reads {wanted}, and this looks like {_CONTENTS[file.kind]}"
            )
    if not (files := [file for file in files if file.size > file.start]):
        matching = f" that matches {pattern}" if pattern else ""
        raise BadInput(f"{root} holds no {wanted}{matching}")
    return files


def describe(path: Path) -> DataFile:
    try:
        kind, storage, head = formats.identify(path)
    except (FileNotFoundError, PermissionError) as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    size = path.stat().st_size
    if storage or kind in ("npy", "bin"):
        return DataFile(path, size, kind, storage=storage)
    return DataFile(path, size, kind, *formats.text_layout(head))

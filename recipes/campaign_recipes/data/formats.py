"""Tells what a data file holds, from its name and its first bytes."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from campaign.base.errors import BadInput
from campaign.base.text import encoding_of

Kind = Literal["jsonl", "text", "npy", "bin"]  # `jsonl` stands for rows, however they are stored
Table = Literal["parquet", "arrow", "csv", "json"]

_TABLES: dict[str, Table] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", *_TABLES), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".npy": "npy",
    ".bin": "bin",
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
ARCHIVES = (".zip", ".tar", ".tgz")
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
}
_TABLE_MARKS: dict[bytes, Table] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
# An array, or objects that are spread over lines.
_JSON_DOCUMENT = re.compile(r"\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n]")
_HEAD = 4096


@dataclass(frozen=True)
class Storage:
    """How a file that cannot be read from any offset is stored."""

    codec: str | None = None
    table: Table | None = None


def suffix(path: Path) -> str:
    """Of what the file holds: `.jsonl` for `a.jsonl.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def named_kind(path: Path) -> Kind | None:
    return _KINDS.get(suffix(path))


def needs_conversion(path: Path) -> bool:
    """Going by its name."""
    return path.suffix.lower() in (*COMPRESSED, *_TABLES)


def identify(path: Path) -> tuple[Kind, Storage | None, bytes]:
    """What the file holds, how it is stored if not plainly, and the first bytes of its content."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    kind = named_kind(path)
    if head.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is only a pointer to the data: run `git lfs pull`")
    if head.startswith(b"\x93NUMPY"):
        return "npy", None, head
    if kind in ("bin", "npy") and not needs_conversion(path):
        return kind, None, head
    if codec := next((name for name, mark in _CODECS.items() if re.match(mark, head)), None):
        with decompressed(path, codec) as stream:
            head = stream.read(_HEAD)
    if suffix(path) in ARCHIVES or head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):
        advice = "save the sheet as CSV" if suffix(path) == ".xlsx" else "unpack it"
        raise BadInput(f"{path} is an archive: {advice}, or pick other files with `files`")
    table = next((name for mark, name in _TABLE_MARKS.items() if head.startswith(mark)), None)
    table = table or (_TABLES.get(suffix(path)) if head else None)
    if kind in ("bin", "npy") or (codec and table in ("parquet", "arrow")):
        raise BadInput(f"{path}: decompress it first; only JSON, CSV and text are read compressed")
    encoding, start = text_layout(head)
    text = head[start:].decode(encoding, "ignore").lstrip()
    if not table and kind != "text" and _JSON_DOCUMENT.match(text):
        table = "json"
    kind = "jsonl" if table else kind or ("jsonl" if text.startswith("{") else "text")
    return kind, Storage(codec, table) if codec or table else None, head


def text_layout(head: bytes) -> tuple[str, int]:
    """An encoding that names the byte order, and the length of the byte order mark."""
    encoding = encoding_of(head)
    if encoding == "utf-8-sig":
        return "utf-8", len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if head.startswith(codecs.BOM_UTF16_LE) else "-be"
        return encoding, len("\ufeff".encode(encoding))
    return encoding, 0


@contextlib.contextmanager
def decompressed(path: Path, codec: str | None) -> Iterator[Any]:
    """The file's content as a binary stream. Damage that is met while it is read becomes BadInput."""
    openers: dict[str | None, Any] = {None: open, "gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    try:
        with openers[codec](path, "rb") if codec in openers else arrow().input_stream(path, codec) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise  # the disk's own error, which may pass
        raise BadInput(f"{path} is damaged or incomplete: {error}") from None


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BadInput("Parquet, Arrow and zstd files need pyarrow: install the `train` extra") from None
    return pyarrow

"""The rows of Parquet, Arrow, CSV and JSON files, one after another."""

import collections
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from campaign.base.errors import BadInput
from campaign.base.text import encoding_of
from campaign_recipes.data.files import Row
from campaign_recipes.data.formats import Storage, arrow, decompressed
from campaign_recipes.data.messages import structured

_BATCH = 256  # rows
_CHUNK = 1 << 20  # characters
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*")
_CHAT_CELL = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)


def read_table(path: Path, storage: Storage) -> Iterator[Row]:
    if storage.table in ("parquet", "arrow"):
        yield from _arrow_rows(path, parquet=storage.table == "parquet")
        return
    with decompressed(path, storage.codec) as stream:
        encoding = encoding_of(stream.read(4))
    with decompressed(path, storage.codec) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding, newline="")
            yield from (_csv_rows if storage.table == "csv" else _json_rows)(path, text)
        except UnicodeError:
            raise BadInput(f"{path}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _arrow_rows(path: Path, *, parquet: bool) -> Iterator[Row]:
    pa = arrow()
    try:
        with path.open("rb") as file:
            if parquet:
                batches = pa.parquet.ParquetFile(file).iter_batches(_BATCH, use_threads=False)
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                readers = {field.name: _reader(field.type) for field in batch.schema}
                for start in range(0, len(batch), _BATCH):
                    for row in batch.slice(start, _BATCH).to_pylist():
                        yield {key: readers[key](value) for key, value in row.items()}
    except (pa.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise  # the disk's own error, which may pass
        raise BadInput(f"{path} is damaged or incomplete: {error}") from None


def _reader(kind: Any) -> Callable[[Any], Any]:
    """Turns a value of this Arrow type back into the JSON that it was made from."""
    types = arrow().types
    read: Callable[[Any], Any]
    if getattr(kind, "extension_name", None) == "arrow.json":
        read = json.loads
    elif types.is_struct(kind):
        # A struct has the keys of all rows, so a call would gain every other tool's arguments, as nulls.
        fields = {field.name: _reader(field.type) for field in kind}
        read = lambda value: {k: fields[k](v) for k, v in value.items() if v is not None}  # noqa: E731
    elif types.is_map(kind):
        item = _reader(kind.item_type)
        read = lambda pairs: {str(key): item(value) for key, value in pairs}  # noqa: E731
    elif types.is_nested(kind) and hasattr(kind, "value_type"):
        element = _reader(kind.value_type)
        read = lambda values: list(map(element, values))  # noqa: E731
    else:
        read = _scalar
    return lambda value: None if value is None else read(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):  # some writers do not mark their text as such
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    return value if isinstance(value, str | int | float | list | dict) else str(value)


def _csv_rows(path: Path, text: TextIO) -> Iterator[Row]:
    """Cells stay text, so that `007` is learned as it is written. An empty one is null."""
    csv.field_size_limit(2**31 - 1)
    number, first = next(((n, line) for n, line in enumerate(text) if line.strip(" \t\r\n,;")), (0, ""))
    if named := re.fullmatch(r"sep=(.)[\r\n]*", first):  # Excel's hint
        delimiter, number, lines = named[1], number + 1, iter(text)
    else:
        unquoted = re.sub(r'"[^"]*"', "", first)
        delimiter = max("\t,;|" if ".tsv" in path.name.lower() else ",\t;|", key=unquoted.count)
        lines = itertools.chain([first], text)
    spaced = f"{delimiter} " in first  # typed by hand, as `a, b`
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        header = [name.strip() for name in next(reader, [])]
        if twice := [name for name, count in collections.Counter(header).items() if name and count > 1]:
            raise csv.Error(f"two columns are named `{twice[0]}`")
        for cells in reader:
            if not "".join(cells).strip() or cells == header:  # files that were joined repeat it
                continue
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}: {header}")
            yield {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise BadInput(
            f"{path}:{number + reader.line_num}: {error}; a CSV file needs its header first, and quotes "
            "around a cell that holds a quote, a line break or the separator"
        ) from None


def _cell(cell: str) -> Any:
    if _CHAT_CELL.match(cell):
        value = structured(cell)
        if isinstance(value, list) and all(_is_message(each) for each in value):
            return value
    return cell.replace("\r\n", "\n") or None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(
        pair <= value.keys() for pair in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    )


def _json_rows(path: Path, text: TextIO) -> Iterator[Row]:
    """The objects of an array, or objects that follow one another. The file need not fit in memory."""
    decode = json.JSONDecoder(strict=False).raw_decode
    buffer, at, line, depth = "", 0, 1, 0
    while True:
        gap = _BETWEEN_ROWS.match(buffer, at)
        assert gap
        at, depth = gap.end(), depth + gap[0].count("[") - gap[0].count("]")
        try:
            row, end = decode(buffer, at)
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if cut_off and (more := text.read(max(_CHUNK, len(buffer) - at))):
                buffer, at, line = buffer[at:] + more, 0, line + buffer.count("\n", 0, at)
                continue
            if at == len(buffer) and not depth:
                return
            why = "the array is not closed; is the file complete?" if at == len(buffer) else error.msg
            raise BadInput(f"{path}:{line + error.lineno - 1}: {why}") from None
        if not isinstance(row, dict) or depth > 1:
            number = line + buffer.count("\n", 0, at)
            raise BadInput(f"{path}:{number}: each row must be one JSON object")
        at = end
        yield row

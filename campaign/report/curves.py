"""Reads a loss curve from a table, from JSON, or from a trainer's log."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from campaign.base.errors import BadInput
from campaign.base.text import encoding_of
from campaign.logs.progress import ProgressReader, Reading
from campaign.report.columns import (
    Choice,
    Columns,
    NoColumn,
    cell_value,
    find_columns,
    is_loss_or_step,
    is_number,
)

_HEAD = 100  # lines in which a table's header, or the first JSON record, is sought
_SEPARATORS = (",", ";", "\t", "|", " ")
_BLOCK = 1 << 20

_REWARD_COLUMN = re.compile(r"(?i)(?:.*[/_ ])?(?:rewards?|returns?|rew)(?:[/_ ](?:mean|avg))?")


@dataclass(frozen=True)
class Curve:
    """A run's losses as a file gives them."""

    readings: list[tuple[int, float | None, float | None]]  # step, loss and gradient norm
    column: str | None  # None for a log
    numbered: bool  # whether the steps are the file's own, and not a count of its rows
    # The reward and the loss's name for each reading, if the file has any.
    details: list[tuple[float | None, str]] = field(default_factory=list, compare=False)


def read_curve(path: Path, choice: Choice) -> Curve:
    try:
        with open(path, "rb") as file:
            column, rows = _read(_lines(file), choice)
            found = [row for row in rows if (row.loss, row.grad_norm, row.reward) != (None, None, None)]
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise BadInput(f"{path}: {error}") from None
    if not any(row.loss is not None for row in found):
        raise BadInput(
            f"{path}: no loss was found; expected a table with a loss column, JSON Lines, "
            "or a log with lines such as `step: 10  loss: 8.1`"
        )
    numbered = [(row.step, row) for row in found if row.step is not None]
    rows_by_step = numbered or list(enumerate(found, 1))
    return Curve(
        [(step, row.loss, row.grad_norm) for step, row in rows_by_step],
        column,
        bool(numbered),
        [(row.reward, row.name) for _, row in rows_by_step],
    )


def _lines(file: BinaryIO) -> Iterator[str]:
    """In one pass, since a log may be huge, or a pipe."""
    block = file.read(_BLOCK)
    if (
        block.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1"))
        or b"brain.Event" in block[:99]
    ):
        raise ValueError("this is a compressed or binary file; unpack it, or export the curve as CSV")
    decoder, rest = codecs.getincrementaldecoder(encoding_of(block[:4]))("replace"), ""
    while block:
        text = (
            (rest + decoder.decode(block)).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        )
        *lines, rest = text.split("\n")
        yield from lines
        block = file.read(_BLOCK)
    yield rest


def _read(lines: Iterator[str], choice: Choice) -> tuple[str | None, Iterable[Reading]]:
    head = list(islice(lines, _HEAD))
    everything = chain(head, lines)
    first = next((line.strip() for line in head if line.strip()), "")
    if first in ("{", "[") or first.startswith(('{"', "[{", "[[")):
        text = list(everything)
        if records := _json_records(text):
            try:
                return _from_records(records, choice)
            except NoColumn:
                if not (rows := list(_from_log(text))):  # such as a log whose messages are wrapped in JSON
                    raise
                return None, rows
        everything = chain(text)
    missing = None
    for index, separator, names in _headers(head, choice):
        try:
            columns = find_columns(names, choice)
        except NoColumn as error:
            missing = missing or error
            continue
        return names[columns.loss], _from_table(
            islice(everything, index + 1, None), index + 2, separator, columns, names
        )
    rows = [] if choice.loss else list(_from_log(everything))
    if missing and not any(row.loss is not None for row in rows):
        raise missing
    return None, rows


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(
            csv.reader(
                [line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True
            ),
            [],
        )
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _headers(head: list[str], choice: Choice) -> Iterator[tuple[int, str, list[str]]]:
    """Lines of names that have a row of numbers below them; the nearest to that row first."""
    found = []
    for index, line in enumerate(head):
        for separator in _SEPARATORS:
            names = _split(line, separator)
            if any(map(is_number, names)) or (len(names) < 2 and separator != " "):
                continue
            if not any(is_loss_or_step(name, choice) for name in names):
                continue
            for distance, below in enumerate(head[index + 1 : index + 6]):
                cells = [cell for cell in _split(below, separator) if cell]
                numbers = sum(map(is_number, cells))
                fits = len(cells) == len(names) if separator == " " else separator in below
                if fits and numbers >= (len(cells) if separator == " " else min(2, len(cells))) > 0:
                    found.append(
                        (index + distance, distance, separator == " ", -len(names), index, separator, names)
                    )
                    break
    for *_, index, separator, names in sorted(found):
        yield index, separator, names


def _from_table(
    lines: Iterable[str], start: int, separator: str, columns: Columns, names: Sequence[str]
) -> Iterator[Reading]:
    reward = _reward_column(names)
    stripped = (" ".join(line.split()) for line in lines) if separator == " " else lines
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        # A repeated header, a comment, a rule or a row of totals has words where the step should be.
        lead = cells[columns.key] if columns.key < len(cells) else ""
        if not is_number(lead) and not any(map(str.isdigit, lead[:1])):
            continue
        try:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(f"it has more cells than the header; quote numbers that hold `{separator}`")
            yield _reading(cells, columns, reward)
        except ValueError as error:
            raise ValueError(f"line {start + reader.line_num - 1}: {error}") from None


def _reward_column(names: Sequence[str]) -> int | None:
    fitting = [index for index, name in enumerate(names) if _REWARD_COLUMN.fullmatch(name)]
    return min(fitting, key=lambda index: len(names[index]), default=None)


def _reading(cells: Sequence[str], columns: Columns, reward: int | None) -> Reading:
    has_reward = reward is not None and reward < len(cells) and is_number(cells[reward])
    return Reading(*columns.row(cells), reward=cell_value(cells[reward or 0]) if has_reward else None)


def _json_records(lines: list[str]) -> list[dict[str, Any]]:
    try:
        whole = json.loads("\n".join(lines))
    except (ValueError, RecursionError):
        whole = [_json_line(line) for line in lines]
    if isinstance(whole, dict):
        if all(isinstance(value, list) for value in whole.values()) and "loss" in whole:
            whole = [dict(zip(whole, row, strict=False)) for row in zip(*whole.values(), strict=False)]
        else:  # such as the log_history of Hugging Face's trainer_state.json
            tables = (v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict))
            whole = max(tables, key=len, default=[whole])
    records = []
    for record in whole if isinstance(whole, list) else []:
        if isinstance(record, list) and len(record) == 3:  # TensorBoard's JSON
            record = dict(zip(("time", "step", "value"), record, strict=True))
        if isinstance(record, dict):
            records.append(dict(_flattened(record)))
    return records


def _json_line(line: str) -> Any:
    try:
        return json.loads(line.strip().rstrip(","))
    except (ValueError, RecursionError):
        return None  # a torn line, or a message between records


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _from_records(records: list[dict[str, Any]], choice: Choice) -> tuple[str, list[Reading]]:
    names = list(dict.fromkeys(name for record in records for name in record))
    columns, reward, rows = find_columns(names, choice), _reward_column(names), []
    for count, record in enumerate(records, 1):
        try:
            cells = ["" if record.get(name) is None else str(record[name]) for name in names]
            rows.append(_reading(cells, columns, reward))
        except ValueError as error:
            raise ValueError(f"record {count}: {error}") from None
    return names[columns.loss], rows


def _from_log(lines: Iterable[str]) -> Iterator[Reading]:
    reader, remaining = ProgressReader(), iter(lines)
    while batch := list(islice(remaining, 1000)):
        yield from reader.feed("\n".join([*batch, ""]).encode(errors="replace"))

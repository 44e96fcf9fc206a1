"""Reads stored curves and metrics by the column, a block at a time, since a month has millions of rows.

A row or a cell that a kill or a full disk has torn is passed over.
"""

import abc
import contextlib
import json
import math
import operator
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from campaign.base.disk import FORMAT, check_format
from campaign.base.storage import retrying
from campaign.journal.metric_names import CURVE_NAMES
from campaign.journal.metrics import METRICS_FORMAT

_BLOCK_BYTES = 1 << 17
_LARGEST_STEP = 2.0**53
_COMMENT = re.compile(rb"\n((?:#|time,)[^\n]*)")


class Table:
    """Rows that have the same names. A column is a number for each row, and unless all have one, which do."""

    def __init__(self, names: Sequence[str], rows: bytes, skipped: int = 0) -> None:
        """Each row has `skipped` cells, then the time, the step, and a value for each name."""
        self.names, self._skipped, self._width = names, skipped, skipped + 2 + len(names)
        self._cells, self._has_blanks = _parse_whole(rows, self._width) or _parse_torn(rows, self._width)

    def times(self) -> tuple[list[float], list[bool] | None]:
        return _bounded(*self._column(0))

    def steps(self) -> tuple[list[float], list[bool] | None]:
        return _bounded(*self._column(1))

    def values(self, index: int) -> tuple[list[float], list[bool] | None]:
        return self._column(2 + index)

    def _column(self, index: int) -> tuple[list[float], list[bool] | None]:
        cells = self._cells[self._skipped + index :: self._width + 1]
        if not self._has_blanks or None not in cells:
            return cells, None
        return [0 if cell is None else cell for cell in cells], [cell is not None for cell in cells]


def _parse_whole(rows: bytes, width: int) -> tuple[list[Any], bool] | None:
    """The cells, with an empty text after each row, and whether any is blank. None if a row is torn.

    They are parsed as one JSON array, since pydantic's parser is several times as fast as `float`.
    """
    if (letters := rows.translate(None, b"0123456789.,e+-\n")).translate(None, b"naif"):
        return None
    rows = rows.replace(b"nan", b"NaN").replace(b"inf", b"Infinity") if letters else rows
    text = b"[%b" % rows.replace(b"\n", b',"",')
    count = (len(text) - len(rows)) // 3
    for has_blanks in (False, True):
        if has_blanks:
            text = text.replace(b",,", b",null,").replace(b",,", b",null,")
        with contextlib.suppress(ValueError):
            cells = from_json(text[:-1] + b"]")
            is_whole = len(cells) == count * (width + 1) and cells[width :: width + 1] == [""] * count
            return (cells, has_blanks) if is_whole else None
    return None


def _parse_torn(rows: bytes, width: int) -> tuple[list[Any], bool]:
    whole = (row for row in rows.split(b"\n") if row.count(b",") == width - 1)
    return [cell for row in whole for cell in (*map(_number, row.split(b",")), "")], True


def _number(cell: bytes) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _bounded(numbers: list[float], present: list[bool] | None) -> tuple[list[float], list[bool] | None]:
    """Without those that no time or step can be."""
    with contextlib.suppress(OverflowError):
        if math.hypot(*numbers) < _LARGEST_STEP:
            return numbers, present
    return numbers, both(present, [abs(number) < _LARGEST_STEP for number in numbers])


def both(first: list[bool] | None, second: list[bool] | None) -> list[bool] | None:
    """Which rows have a number in each of two columns."""
    return list(map(operator.and_, first, second)) if first and second else first or second


def only(numbers: list[float], present: list[bool] | None) -> list[float]:
    return numbers if present is None else list(compress(numbers, present))


class _TableFile(abc.ABC):
    """`tables` goes on where it left off, so it can follow a file that grows."""

    newest_format = FORMAT

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def tables(self) -> Iterator[Table]:
        while block := self._read_block():
            self._offset += len(block)
            if b"#" in block:
                pieces = _COMMENT.split(b"\n" + block)
                for line in pieces[1::2]:
                    with contextlib.suppress(ValueError, RecursionError):
                        self._take_comment(line.decode())
                block = b"".join(pieces[::2])[1:]
            if block:
                yield from self._split(block)

    @retrying
    def _read_block(self) -> bytes:
        """Whole lines only."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            block = file.read(_BLOCK_BYTES) + file.readline()
            return block[: block.rfind(b"\n") + 1]
        return b""

    def _take_comment(self, line: str) -> None:
        if line.startswith("# format "):
            check_format({"format": int(line.split()[-1])}, self._path, self.newest_format)

    @abc.abstractmethod
    def _split(self, block: bytes) -> Iterator[Table]: ...


class CurveFile(_TableFile):
    def _split(self, block: bytes) -> Iterator[Table]:
        yield Table(CURVE_NAMES, block)


class MetricFile(_TableFile):
    newest_format = METRICS_FORMAT

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._layouts: dict[bytes, list[str]] = {}

    def _take_comment(self, line: str) -> None:
        super()._take_comment(line)
        if line.startswith("# layout "):
            number, text = line.split(" ", 3)[2:]
            if isinstance(names := json.loads(text), list):
                self._layouts[number.encode()] = [str(name) for name in names]

    def _split(self, block: bytes) -> Iterator[Table]:
        """A table for each layout, in the order of their last rows."""
        first = block[: block.find(b"\n")].partition(b",")[0]
        groups: dict[bytes, list[bytes]] = {}
        text = b"\n" + block[:-1]
        # Most rows have one layout, so the others are cut out from between them.
        pieces = re.split(rb"(\n(?!%b,)[^\n]*)" % (first if first.isdigit() else b"0"), text)
        for rows in filter(None, (b"".join(pieces[::2]), *pieces[1::2])):
            groups.setdefault(rows[1:20].partition(b",")[0], []).append(rows)
        for number in sorted(
            groups.keys() & self._layouts.keys(), key=lambda each: text.rfind(b"\n%b," % each)
        ):
            yield Table(self._layouts[number], b"".join(groups[number])[1:] + b"\n", skipped=1)


class Series(NamedTuple):
    """A stretch of one metric, in the order in which it was logged. It is never empty."""

    name: str
    steps: list[float]
    values: list[float]
    table: Table
    rows: list[bool] | None  # of the table, unless it is all of them

    def times(self) -> list[float]:
        """Zero where one is torn."""
        times, present = self.table.times()
        if present:
            times = [time if has else 0.0 for time, has in zip(times, present, strict=True)]
        return only(times, self.rows)


class AttemptSeries:
    """All that one attempt has logged. Each call of `read` gives what has been stored since the last."""

    def __init__(self, curve: Path, metrics: Path, start: float) -> None:
        """`start` is the step that the attempt began after."""
        self._curve, self._metrics = CurveFile(curve), MetricFile(metrics)
        self._step, self._is_numbered = start, False
        self._in_curve: set[str] = set()

    def read(self) -> Iterator[Series]:
        for table in self._curve.tables():
            for series in _series(table, self._filled(*table.steps()), None):
                self._in_curve.add(series.name)
                yield series
        for table in self._metrics.tables():
            yield from (each for each in _series(table, *table.steps()) if each.name not in self._in_curve)

    def _filled(self, steps: list[float], present: list[bool] | None) -> list[float]:
        """A loss without a step goes with the last step logged. Until one is, the lines are counted."""
        for row, has in enumerate(present or ()):
            self._is_numbered |= has
            self._step = steps[row] = steps[row] if has else self._step + (not self._is_numbered)
        if steps and not present:
            self._step, self._is_numbered = steps[-1], True
        return steps


def _series(table: Table, steps: list[float], numbered: list[bool] | None) -> Iterator[Series]:
    for index, name in enumerate(table.names):
        values, present = table.values(index)
        rows = both(numbered, present)
        if values := only(values, rows):
            yield Series(name, only(steps, rows), values, table, rows)

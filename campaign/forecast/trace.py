"""Reads a record of a real machine's faults: InfiniteHBD's JSON, or a CSV of times and nodes."""

import csv
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from campaign.base.durations import format_duration, parse_duration
from campaign.base.errors import BadInput
from campaign.base.text import read_text

INFINITEHBD_NODES = 400  # as its authors state; the file names only the 231 that failed
SHORTEST_SECONDS = 3600
_DAY = 86400
_TIME_COLUMNS = ("time", "timestamp")
_NODE_COLUMNS = ("node", "host", "hostname")
_TIME_FORMS = "write a date such as 2024-03-30 14:05:00, seconds, or a duration such as 3.5d"


class NodeFault(NamedTuple):
    time: float  # seconds since the trace's first fault
    node: int  # counted from 0


@dataclass(frozen=True)
class Trace:
    name: str
    nodes: int  # that were watched, with those that never failed
    faults: tuple[NodeFault, ...]  # in time order

    @property
    def period(self) -> float:
        """It repeats, with one mean gap between its last fault and its first."""
        return self.faults[-1].time * len(self.faults) / (len(self.faults) - 1)

    @property
    def node_mtbf(self) -> float:
        return self.nodes * self.period / len(self.faults)


def read_trace(path: Path, nodes: int | None) -> Trace:
    """`nodes` is how many were watched. A bad file raises `BadInput`."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
    rows = sorted(set(_infinitehbd_rows(path, text) if is_json else _csv_rows(path, text)))
    if len(rows) < 2:
        raise BadInput(f"{path}: a trace needs at least two faults, and this has {len(rows)}")
    first, last = rows[0][0], rows[-1][0]
    if last - first < SHORTEST_SECONDS:
        raise BadInput(
            f"{path}: its faults span {format_duration(last - first)}, and a trace needs at least an hour"
            + ("" if is_json else "; a bare number is seconds, so write days as in 3.5d")
        )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(name for _, name in rows))}
    nodes = nodes or (INFINITEHBD_NODES if is_json else None)
    if nodes is None or nodes < len(numbers):
        raise BadInput(
            f"{path} names {len(numbers):,} nodes that failed: pass --trace-nodes with the number that were "
            "watched, which includes these and the ones that never failed"
        )
    return Trace(path.name, nodes, tuple(NodeFault(time - first, numbers[name]) for time, name in rows))


def _infinitehbd_rows(path: Path, text: str) -> Iterator[tuple[float, str]]:
    try:
        events = json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except RecursionError:
        events = None
    if not isinstance(events, list):
        raise BadInput(f"{path}: a JSON trace is a list of events, as in InfiniteHBD's fault_trace.json")
    for number, event in enumerate(events, 1):
        match event:
            case {"event_type": "fault_end"}:
                pass
            case {
                "event_type": "fault_start",
                "event_time": float(days),
                "node_id": str() | float() as node,
            } if math.isfinite(days * _DAY):
                yield days * _DAY, str(node)
            case _:
                raise BadInput(
                    f"{path}: event {number} needs a node_id, an event_time that is a number of days, and an "
                    f"event_type of fault_start or fault_end; it is {json.dumps(event):.200}"
                )


def _csv_rows(path: Path, text: str) -> Iterator[tuple[float, str]]:
    lines = text.split("\n")
    try:
        start, delimiter, columns = _header(path, lines)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise BadInput(f"{path}: this is not CSV: {error}") from None
    first_form = None
    for line, row in rows:
        if not any(row) or row[0].startswith("# "):
            continue
        typed, node = (row[column] if column < len(row) else "" for column in columns)
        if not typed or not node:
            raise BadInput(f"{path}:{line}: a fault needs both a time and a node")
        form, seconds = _read_time(typed, f"{path}:{line}")
        first_form = first_form or form
        if form != first_form:
            raise BadInput(f"{path}:{line}: {typed} is {form}, but the first fault's time is {first_form}")
        yield seconds, node


def _header(path: Path, lines: list[str]) -> tuple[int, str, tuple[int, int]]:
    """The header's line number, its delimiter, and the columns of the time and the node."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            times = [names.index(name) for name in _TIME_COLUMNS if name in names]
            nodes = [names.index(name) for name in _NODE_COLUMNS if name in names]
            if times and nodes:
                return number, delimiter, (times[0], nodes[0])
    raise BadInput(f"{path}: no header names the columns `time` and `node`")


def _read_time(typed: str, where: str) -> tuple[str, float]:
    """Its form, and its seconds since whatever that form counts from."""
    try:
        return "a length of time", parse_duration(typed)
    except BadInput:
        try:
            moment = datetime.fromisoformat(typed)
        except ValueError:
            raise BadInput(f"{where}: {typed[:40]!r} is not a time; {_TIME_FORMS}") from None
    form = "a date with a time zone" if moment.tzinfo else "a date without a time zone"
    return form, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

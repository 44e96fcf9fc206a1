"""The journal's files: one append-only JSON Lines file per writer, merged by a logical counter.

Clocks differ between nodes, so each record carries a counter `n` above all that its writer had read.
"""

import heapq
import json
import os
import secrets
import threading
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from campaign.base.disk import FORMAT, Record, check_format
from campaign.base.files import exists, names_in, status_of
from campaign.base.storage import retrying

# Bytes read at a time. Every file's first block is held until its turn comes, so that one is small.
FIRST_BLOCK, BLOCK = 1 << 12, 1 << 16

_RECENT = 16

_number = itemgetter("n")


class EventLog:
    """Reads what is new in all the files, and appends to one of its own. Threads may share one."""

    def __init__(self, folder: Path, writer: str = "driver") -> None:
        self._folder = folder
        self._writer = writer
        self._own: Path | None = None
        self._offsets: dict[str, int] = {}
        self._recent: dict[str, list[int]] = {}  # each file's last counters
        self._unread: dict[str, list[Record]] = {}  # kept here, so that a failed read loses nothing
        self._damaged: list[str] = []  # the file of each damaged line that has not been reported
        self._counter = 0
        self._lock = threading.Lock()

    def feed(self, take: Callable[[Record], None], on_damage: Callable[[str], None] | None = None) -> None:
        """Hand over each new record, in order. `on_damage` hears of each line that is passed over."""
        with self._lock:
            names = [
                name for name in sorted({*self._files(), *self._unread}) if self._fill(name, FIRST_BLOCK)
            ]
            heads = sorted((self._unread[name][0]["n"], name) for name in names)
            while heads:
                _, name = heapq.heappop(heads)
                unread = self._unread[name]
                last = unread[-1]["n"]
                if heads:  # stop before any other file's next record; the files' names break a tie
                    other_number, other_name = heads[0]
                    last = other_number - 1 if other_name < name else other_number
                due = unread[: bisect_right(unread, last, lo=1, key=_number)]
                del unread[: len(due)]
                self._counter = max(self._counter, due[-1]["n"])
                for record in due:
                    take(record)
                if self._fill(name, BLOCK):
                    heapq.heappush(heads, (self._unread[name][0]["n"], name))
            while on_damage and self._damaged:
                on_damage(f"a line of {self._damaged.pop()} is damaged")

    def read_new(self) -> list[Record]:
        records: list[Record] = []
        self.feed(records.append)
        return records

    def append(self, record: Record) -> None:
        """Durably add a record after all that this writer has read.

        After an error the same line is written again, and readers pass over a repeated counter.
        """
        line = b""

        @retrying
        def write() -> None:
            nonlocal line
            with self._lock:
                if not line:
                    self._counter += 1
                    line = json.dumps({"format": FORMAT, "n": self._counter, **record}).encode() + b"\n"
                if self._own is None or not exists(self._own):  # readers keep their place in a purged file
                    self._folder.mkdir(exist_ok=True)
                    self._own = self._folder / f"{self._writer}-{secrets.token_hex(4)}.jsonl"
                with open(self._own, "a+b") as file:
                    if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                        file.write(b"\n")  # a full disk tore the line before
                    file.write(line)
                    file.flush()
                    os.fsync(file.fileno())

        write()

    def _files(self) -> list[str]:
        names = (name for name in names_in(self._folder) if name.endswith(".jsonl"))
        statuses = ((name, status_of(self._folder / name)) for name in names)
        return [name for name, status in statuses if status and status.st_size > self._offsets.get(name, 0)]

    def _fill(self, name: str, block: int) -> bool:
        """Whether the file has a record to hand over. None stays open: there can be thousands."""
        path = self._folder / name
        while not self._unread.get(name):
            with open(path, "rb") as file:
                offset = file.seek(self._offsets.get(name, 0))
                lines = file.readlines(block)
            if lines and not lines[-1].endswith(b"\n"):
                lines.pop()
            if not lines:
                self._unread.pop(name, None)
                return False
            records = [check_format(value, path) for value in _parse(lines) if _is_record(value)]
            self._damaged += [name] * (len(lines) - len(records))
            self._unread[name] = self._without_repeats(name, records)
            self._offsets[name] = offset + sum(map(len, lines))
        return True

    def _without_repeats(self, name: str, records: list[Record]) -> list[Record]:
        """Other threads may append between a line and its repeat, so the last few counters are compared."""
        recent, kept = self._recent.get(name, []), []
        highest = max(recent, default=0)
        for record in records:
            number = record["n"]
            if number > highest:
                highest = number
            elif number in recent[-_RECENT:]:
                continue
            recent.append(number)
            kept.append(record)
        self._recent[name] = recent[-_RECENT:]
        return kept


def _is_record(value: Any) -> bool:
    return (
        type(value) is dict and type(value.get("n")) is type(value.get("format")) is int and "event" in value
    )


def _parse(lines: list[bytes]) -> list[Any]:
    """As one array where no line is damaged, which takes half the time."""
    values = _loads(b"[%b]" % b",".join(lines))
    if isinstance(values, list) and len(values) == len(lines):
        return values
    return [_loads(line) for line in lines]


def _loads(text: bytes) -> Any:
    """None for damaged text, which the caller counts."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None

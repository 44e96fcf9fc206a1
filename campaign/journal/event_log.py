"""The journal: one append-only JSON Lines file per writer, ordered by a logical counter."""

import contextlib
import heapq
import json
import os
import secrets
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from campaign.base.disk import FORMAT, check_format

Event = dict[str, Any]

# Bytes read at a time. Every file's first block is held until its turn comes, so that one is small.
FIRST_BLOCK, BLOCK = 1 << 12, 1 << 16

_number = itemgetter("n")


class Journal:
    def __init__(self, folder: Path, writer: str = "driver") -> None:
        self._folder = folder
        self._own = folder / f"{writer}-{secrets.token_hex(4)}.jsonl"
        self._offsets: dict[str, int] = {}
        self._unread: dict[str, list[Event]] = {}  # kept here, so that a failed read loses nothing
        self._counter = 0
        self._lock = threading.Lock()

    def feed(self, take: Callable[[Event], None]) -> None:
        """Hand over each new event, in order. A line that is torn or damaged is passed over."""
        with self._lock:
            names = [
                name for name in sorted({*self._files(), *self._unread}) if self._fill(name, FIRST_BLOCK)
            ]
            heads = sorted((self._unread[name][0]["n"], name) for name in names)
            while heads:
                _, name = heapq.heappop(heads)
                unread = self._unread[name]
                # All that come before any other file's next event. The files' names break a tie.
                last = heads[0][0] - (heads[0][1] < name) if heads else unread[-1]["n"]
                due = unread[: bisect_right(unread, last, lo=1, key=_number)]
                del unread[: len(due)]
                self._counter = max(self._counter, due[-1]["n"])
                for event in due:
                    take(event)
                if self._fill(name, BLOCK):
                    heapq.heappush(heads, (self._unread[name][0]["n"], name))

    def read_new(self) -> list[Event]:
        events: list[Event] = []
        self.feed(events.append)
        return events

    def append(self, event: Event) -> None:
        """Durably add an event after all that this writer has read."""
        with self._lock:
            self._counter += 1
            line = json.dumps({"format": FORMAT, "n": self._counter, "time": round(time.time(), 3), **event})
            with open(self._own, "a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    line = "\n" + line  # a full disk tore the one before
                file.write(line.encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())

    def _files(self) -> list[str]:
        if not self._folder.is_dir():
            return []
        with os.scandir(self._folder) as entries:
            journals = [entry for entry in entries if entry.name.endswith(".jsonl")]
        return [e.name for e in journals if e.stat().st_size > self._offsets.get(e.name, 0)]

    def _fill(self, name: str, block: int) -> bool:
        """Whether the file has an event to hand over. None stays open: there can be thousands."""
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
            self._unread[name] = [
                check_format(value, path)
                for value in _parse(lines)
                if type(value) is dict
                and type(value.get("n")) is type(value.get("format")) is int
                and "event" in value
            ]
            self._offsets[name] = offset + sum(map(len, lines))
        return True


def _parse(lines: list[bytes]) -> list[Any]:
    """As one array where no line is damaged, which takes half the time."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(values := json.loads(b"[%b]" % b",".join(lines))) == len(lines):
            return list(values)
    values = []
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            values.append(json.loads(line))
    return values

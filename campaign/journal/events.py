"""The journal: one append-only JSON Lines file per writer, ordered by a logical counter."""

import json
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from campaign.base.disk import FORMAT, check_format

Event = dict[str, Any]


class Journal:
    def __init__(self, folder: Path, writer: str = "driver") -> None:
        self._folder = folder
        self._own = folder / f"{writer}-{secrets.token_hex(4)}.jsonl"
        self._offsets: dict[str, int] = {}
        self._counter = 0
        self._lock = threading.Lock()

    def read_new(self) -> list[Event]:
        """Events not returned before, in order. A line that is torn or damaged is passed over."""
        with self._lock:
            events = [event for name in self._files() for event in self._read_on(name)]
            events.sort(key=lambda event: event["n"])
            self._counter = max(self._counter, events[-1]["n"] if events else 0)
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
        return sorted(e.name for e in journals if e.stat().st_size > self._offsets.get(e.name, 0))

    def _read_on(self, name: str) -> list[Event]:
        path, events = self._folder / name, []
        with open(path, "rb") as file:
            offset = file.seek(self._offsets.get(name, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict) and isinstance(event.get("n"), int) and "event" in event:
                    events.append(check_format(event, path))
        self._offsets[name] = offset
        return events

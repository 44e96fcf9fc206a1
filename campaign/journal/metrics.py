"""Writes an attempt's metrics, other than the loss and gradient norm of its curve. `columns.py` reads them.

Metrics that are reported together share a numbered layout, which is declared before its first row:

    # format 1
    # layout 0 ["reward", "learning_rate"]
    0,1790000000.123,17,0.5,1e-05           the layout, the time, the step, and a value for each name
"""

import json
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import make_folder
from campaign.journal.curves import UNTHINNED_ROWS
from campaign.journal.metric_names import is_leading
from campaign.node.trainer.metrics import MOST_NAMES

METRICS_FORMAT = 1
_MOST_LAYOUTS = 1000  # that the writer remembers
_MOST_UNWRITTEN = 64 << 20  # characters that are kept through a storage outage


@dataclass
class _RowLayout:
    number: int
    rows: int = 0
    added_at: float = 0
    held: str | None = None  # the newest row, if it had no room or came too soon after the one before


class MetricWriter:
    """`add` touches no disk, so the threads that hear the trainer may call it."""

    def __init__(self, path: Path) -> None:
        self.has_left_out_names = False
        self.dropped: tuple[int, int] | None = None  # the first and last step of rows that had no room
        self._path = path
        self._lock = threading.Lock()
        self._lines: list[str] = []
        self._names: set[str] = set()
        self._layouts: dict[tuple[str, ...], _RowLayout] = {}
        self._declared = self._unwritten = self._size = 0

    def add(self, step: int, values: Mapping[str, float]) -> None:
        with self._lock:
            names = tuple(filter(self._admits, values))
            if not names:
                return
            if is_full := self._unwritten > _MOST_UNWRITTEN:
                self.dropped = (self.dropped[0] if self.dropped else step, step)
                if names not in self._layouts and len(self._layouts) >= _MOST_LAYOUTS:
                    return
            layout, now = self._layouts.get(names) or self._declare(names), clock.now()
            numbers = [values[name] for name in names]
            row = f"{layout.number},{now:.3f},{step}," + ",".join(f"{number:.9g}" for number in numbers)
            is_soon = layout.rows >= UNTHINNED_ROWS and 0 <= now - layout.added_at < 1
            if is_full or (is_soon and math.isfinite(sum(numbers))):
                layout.held = row
            else:
                layout.rows, layout.added_at, layout.held = layout.rows + 1, now, None
                self._append(row)

    def _admits(self, name: str) -> bool:
        if name not in self._names:
            if len(self._names) >= (2 * MOST_NAMES if is_leading(name) else MOST_NAMES):
                self.has_left_out_names = True
                return False
            self._names.add(name)
        return True

    def _declare(self, names: tuple[str, ...]) -> _RowLayout:
        if not self._declared:
            self._append(f"# format {METRICS_FORMAT}")
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._release_held()
            self._layouts.clear()
        layout = self._layouts[names] = _RowLayout(self._declared)
        self._declared += 1
        self._append(f"# layout {layout.number} {json.dumps(names)}")
        return layout

    def _append(self, line: str) -> None:
        self._lines.append(f"{line}\n")
        self._unwritten += len(line) + 1

    def _release_held(self) -> None:
        for layout in self._layouts.values():
            if layout.held:
                self._append(layout.held)
                layout.held = None

    def flush(self, is_last: bool = False) -> None:
        """Write the rows so far. After an error the next call writes them again, in the same place."""
        with self._lock:
            if is_last:
                self._release_held()
            lines = self._lines[:]
        if not lines:
            return
        if not self._size:
            make_folder(self._path.parent)
        data = "".join(lines).encode()
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._size)
            file.write(data)
        with self._lock:
            del self._lines[: len(lines)]
            self._size, self._unwritten = self._size + len(data), self._unwritten - len(data)

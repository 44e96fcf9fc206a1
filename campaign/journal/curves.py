"""Each attempt's steps and losses with the time at which they were logged, as CSV."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

from campaign.base import clock
from campaign.base.disk import FORMAT, check_format, make_folder
from campaign.base.storage import retrying

_COLUMNS = "time,step,loss,grad_norm"
UNTHINNED_ROWS = 20_000  # of an attempt; after those, a finite row is kept only once a second


class Point(NamedTuple):
    time: float
    step: int | None
    loss: float | None
    grad_norm: float | None


class CurveWriter:
    """`add` touches no disk, so the thread that reads the output may call it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = [f"# format {FORMAT}\n{_COLUMNS}\n"]
        self._has_folder = False
        self._count, self._added_at = 0, 0.0
        self._held: str | None = None  # the newest row, if it came too soon after the one before

    def add(self, step: int | None, loss: float | None, grad_norm: float | None) -> None:
        now, is_finite = clock.now(), math.isfinite((loss or 0) + (grad_norm or 0))
        cells = (round(now, 3), step, loss, grad_norm)
        row = ",".join("" if cell is None else str(cell) for cell in cells) + "\n"
        if self._count >= UNTHINNED_ROWS and is_finite and 0 <= now - self._added_at < 1:
            self._held = self._held if loss is None and self._held else row  # the last loss may be compared
            return
        self._count, self._added_at, self._held = self._count + 1, now, None
        self._rows.append(row)

    def flush(self, is_last: bool = False) -> None:
        """Append the rows so far. After an error they are kept for the next call."""
        if is_last and self._held:
            self._rows.append(self._held)
            self._held = None
        if rows := self._rows[:]:
            if not self._has_folder:
                make_folder(self._path.parent)
                self._has_folder = True
            with open(self._path, "ab") as file:
                file.write("".join(rows).encode())
            del self._rows[: len(rows)]


@retrying
def read_curve(path: Path, last_bytes: int | None = None) -> list[Point]:
    """Rows that a kill or a full disk has torn are passed over."""
    points = []
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
        if last_bytes and file.seek(max(0, path.stat().st_size - last_bytes)):
            file.readline()
        for row in file:
            with contextlib.suppress(ValueError):
                if row.startswith("# format "):
                    check_format({"format": int(row.split()[-1])}, path)
                elif row.endswith("\n"):
                    moment, step, *values = row[:-1].split(",")
                    loss, grad_norm = (float(value) if value else None for value in values)
                    points.append(Point(float(moment), int(step) if step else None, loss, grad_norm))
    return points

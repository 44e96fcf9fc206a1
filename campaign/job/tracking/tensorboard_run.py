"""A stage's TensorBoard run. Each process adds one event file.

An attempt's rows follow a session start at its first step, on which TensorBoard drops what it has from that
step on. So lost steps disappear, and an attempt that was written in part can simply be written again.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from campaign.base import clock
from campaign.base.disk import read_record, write_record
from campaign.job.tracking.rows import AttemptRows, TrackedAttempt, printable
from campaign.journal.layout import RunDir

_PREFIX = "events.out.tfevents."
_tag = functools.cache(printable)


class TensorBoardRun:
    def __init__(self, run: RunDir, stage: str, folder: Path) -> None:
        self._run, self._stage, self._folder = run, stage, folder
        self._record = folder / "sent.json"
        self._done: int = (read_record(self._record) or {"done": 0})["done"]  # the last whole attempt
        self._rows: AttemptRows | None = None
        self._has_started = False

    @functools.cached_property
    def _writer(self) -> Any:
        """Files are read in the order of their names, so they are numbered: clocks differ between nodes."""
        numbers = (path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*"))
        number = 1 + max((int(each) for each in numbers if each.isdecimal()), default=0)
        writer = RecordWriter((self._folder / f"{_PREFIX}{number:010d}").open("xb"))
        writer.write(Event(wall_time=clock.now(), file_version="brain.Event:2").SerializeToString())
        return writer

    def sync(self, attempts: Sequence[TrackedAttempt], settled: float) -> None:
        for attempt in attempts:
            if attempt.number > self._done:
                self._write(attempt)

    def _write(self, attempt: TrackedAttempt) -> None:
        if self._rows is None or self._rows.number != attempt.number:
            self._rows, self._has_started = AttemptRows(self._run, self._stage, attempt), False
        self._rows.read()
        for step, time, values in self._rows.take(attempt.limit):
            if attempt.has_trained and not self._has_started:
                self._drop_from(attempt.start + 1)
                self._has_started = True
            event = Event(wall_time=time, step=step)
            for name, value in values.items():
                event.summary.value.add(tag=_tag(name), simple_value=value)
            self._writer.write(event.SerializeToString())
        if attempt.has_ended and math.isfinite(attempt.limit):
            self._drop_from(int(attempt.limit) + 1)
        self._writer.flush()
        if attempt.has_ended:
            write_record(self._record, {"done": attempt.number})
            self._done = attempt.number

    def _drop_from(self, step: int) -> None:
        start = Event(wall_time=clock.now(), step=step, session_log=SessionLog(status=SessionLog.START))
        self._writer.write(start.SerializeToString())

    def close(self) -> None:
        """Each `sync` has flushed."""

"""Decides on each rank when to save and when to leave. The caller combines the ranks' answers."""

from __future__ import annotations

import collections
import math
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from .deadline import current_deadline, deadline_at_start
from .link import debug

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_DEFAULT_SECONDS = 900.0
_ASSUMED_BYTES_PER_SECOND = 50e6  # of one rank, until a save has been timed
_EXIT_SECONDS = 2.0
_ADVICE_SECONDS = 1.0  # between two reads of the advised interval


class SaveSchedule:
    """A save is due by step count or by time. A signal, the stop file or the job's deadline means leave.

    Only the `leader`, rank 0, reads the files in which the job asks for a stop or advises an interval.
    """

    def __init__(self, every_steps: int | None, every_seconds: float | None, *, leader: bool) -> None:
        advised = float(os.environ.get("CAMPAIGN_CHECKPOINT_SECONDS") or 0)
        self._every_steps = every_steps
        self._every_seconds = every_seconds or advised or (None if every_steps else _DEFAULT_SECONDS)
        self._deadline = deadline_at_start()
        # Only one rank looks, or a large job would flood the file system's metadata server.
        self._stop_file = os.environ.get("CAMPAIGN_STOP_FILE") if leader else None
        self._leader = leader
        self._advice_file = None if every_seconds else os.environ.get("CAMPAIGN_INTERVAL_FILE")
        self._advised_at = -math.inf
        self._signalled = False
        self._handlers: dict[int, Any] = {}
        self.save_seconds = 0.0
        self._last_step: float | None = None
        self._gaps: collections.deque[float] = collections.deque(maxlen=5)
        self.restart()

    def listen(self) -> None:
        """Take SIGTERM and SIGUSR1 as requests to save and leave. Earlier handlers are still called."""
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
            os.register_at_fork(after_in_child=self.close)  # a pool ends its workers with SIGTERM

    def close(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._handlers = {}

    def restart(self, unsaved: float = 0) -> None:
        """A checkpoint was just staged or loaded, or else a state that is `unsaved` seconds past the last."""
        self._last_save = time.monotonic() - unsaved

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._last_save

    def expect(self, size: int) -> None:
        """Guess from its size how long a save will take. The guess is capped at 5% of the time left."""
        left = math.inf if self._deadline is None else max(0.0, self._deadline - time.time())
        self.save_seconds = min(size / _ASSUMED_BYTES_PER_SECOND, left / 20)

    def save_due(self, step: int) -> bool:
        return bool(self._every_steps and step % self._every_steps == 0)

    def interval_has_passed(self) -> bool:
        """Always False but on the leader, whose clock decides for all."""
        if not self._leader:
            return False
        now = time.monotonic()
        if self._advice_file and now - self._advised_at >= _ADVICE_SECONDS:
            self._advised_at = now
            try:
                seconds = float(Path(self._advice_file).read_bytes())
                if 0 < seconds < math.inf:
                    self._every_seconds = seconds
            except (OSError, ValueError) as error:
                debug(f"The last advised interval holds: {error!r}")
        return self._every_seconds is not None and now - self._last_save >= self._every_seconds

    def should_stop(self) -> bool:
        """Call once a step: the time between calls tells whether another step and a save still fit."""
        now = time.monotonic()
        # The first step may compile, and any may be followed by an evaluation, so one gap says little.
        if self._last_step is not None:
            self._gaps.append(now - self._last_step)
        self._last_step = now
        usual = sorted(self._gaps)[(len(self._gaps) - 1) // 2] if self._gaps else 0
        needed = 2 * usual + 2 * self.save_seconds + _EXIT_SECONDS
        return (
            self._signalled
            or self._is_out_of_time(needed)
            or bool(self._stop_file and os.path.exists(self._stop_file))
        )

    def _is_out_of_time(self, needed: float) -> bool:
        """The deadline may have been put off. If it is brought forward, the job asks for a stop."""
        if self._deadline is not None and time.time() + needed >= self._deadline:
            self._deadline = current_deadline()
        return self._deadline is not None and time.time() + needed >= self._deadline

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        if callable(previous := self._handlers.get(number)):
            previous(number, frame)

"""The pattern of an attempt's logged steps: how far apart they are, in steps and in time."""

import collections

from campaign.base import clock
from campaign.logs.progress import Reading
from campaign.policy.attempt_result import StepCount


class StepTracker:
    """`take` is called on the thread that reads the output, and the rest on the main thread."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None  # its time and its step
        self._step: int | None = None
        self._stepped_at = clock.monotonic()
        self._gaps: collections.deque[float] = collections.deque(maxlen=5)
        self._stride = 1
        self._started_over = False
        self._total: int | None = None

    def take(self, reading: Reading, now: float) -> None:
        step = reading.step
        if reading.total:
            self._total = None if reading.more_epochs else reading.total
        if step is not None and step == self._step:
            return
        if self._first or self._gaps or step is None:
            self._gaps.append(now - self._stepped_at)
        self._stepped_at = now
        if step is None:
            return
        if self._step is not None:
            self._started_over |= step < self._step and step <= max(self._stride, self._step / 2 - 1)
            self._stride = max(self._stride, step - self._step)
        self._first, self._step = self._first or (now, step), step

    @property
    def usual_gap(self) -> float:
        """Seconds between two logged steps, of late."""
        gaps = sorted(self._gaps.copy())
        return gaps[len(gaps) // 2] if gaps else 0

    @property
    def total(self) -> int | None:
        """The run's last step. A counter that starts again, as with each epoch, does not tell it."""
        return None if self._started_over else self._total

    @property
    def final_since(self) -> float:
        """Seconds since the epoch, after which an output of the last logged step must have been written.

        A line is read a little after it was printed, and the file system has a clock of its own.
        """
        if self._first is None:
            return 0
        allowance = min(5, max(0.3, (self._stepped_at - self._first[0]) / 10))
        return clock.now() - self.seconds_since_step(clock.monotonic()) - allowance

    def seconds_since_step(self, now: float) -> float:
        return now - self._stepped_at

    def rate(self, now: float) -> float | None:
        """Steps a second since the first."""
        if self._first is None or self._step is None or now - self._first[0] <= 1:
            return None
        return (self._step - self._first[1]) / (now - self._first[0])

    def count(self, total: int | None, newest_checkpoint: int | None, logged_before: bool) -> StepCount:
        """How far the stage has trained. `logged_before`: an earlier attempt has logged steps."""
        if self._step is None and not logged_before:
            return StepCount(total=total)
        if total and (newest_checkpoint or 0) > total:  # the log counts something else
            total = None
        reached = (
            newest_checkpoint if self._step is None or (total and newest_checkpoint == total) else self._step
        )
        return StepCount(reached or 0, total, self._stride)

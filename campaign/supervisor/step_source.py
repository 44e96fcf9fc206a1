"""Chooses where an attempt's steps come from: the trainer's reports while it makes them, or else its log."""

import logging
import threading
from collections.abc import Callable, Sequence

from campaign.base import clock
from campaign.logs.metrics import MetricListener
from campaign.logs.progress import Reading
from campaign.node import threads
from campaign.node.trainer.metrics import MOST_NAMES, numbers_in
from campaign.node.trainer.protocol import TrainerReport
from campaign.supervisor.count_check import CountCheck
from campaign.supervisor.trainer_state import TrainerState

log = logging.getLogger(__name__)


class StepSource:
    """Hands each reading to the listeners, one at a time. Reports and the log come on different threads.

    `start_over` is called when one source takes over from the other, whose readings were of other things.
    A loop of the script's own has its total only in the log, so a log that counts otherwise stays the source.
    """

    def __init__(
        self,
        trainer: TrainerState,
        listeners: Sequence[Callable[[Reading], None]],
        start_over: Sequence[Callable[[], None]],
        take_mirror_step: Callable[[int], None],
        take_metrics: MetricListener,
    ) -> None:
        self._take_mirror_step, self._take_metrics = take_mirror_step, take_metrics
        self._reported_names: set[str] = set()
        self._trainer, self._listeners, self._start_over = trainer, listeners, start_over
        self._lock = threading.Lock()
        self._counts = CountCheck()
        self._passed_until = -1  # the last step, once the log has shown it

    def take_report(self, report: TrainerReport) -> None:
        with self._lock:
            was_the_log, was_loading = not self._trainer.reports_steps, self._trainer.resumed_at is None
            readings = self._trainer.take(report)
            if was_loading and self._trainer.mirror_step:
                self._take_mirror_step(self._trainer.mirror_step)
            if was_the_log and self._trainer.reports_steps:
                self._passed_until = -1
                self._forget()
            if self._trainer.counts and readings:
                self._counts.take_counted(self._trainer.step or 0, clock.monotonic())
                self._switch_to_log_if_counts_differ()
            for reading in readings:
                if self._trainer.reports_steps and (reading.step or 0) > self._passed_until:
                    self._pass_on(reading, "heartbeats")
            if report["kind"] == "metrics":
                values = numbers_in(report["values"])
                self._reported_names.update(values if len(self._reported_names) < MOST_NAMES else ())
                self._take_metrics(int(report["step"]), values)

    def take_logged_metrics(self, step: int | None, values: dict[str, float]) -> None:
        """The log has only what a framework's adapter reports too, but a script's own loop prints more."""
        with self._lock, threads.surviving("output"):
            if self._trainer.counts or not self._trainer.replaces_the_log:
                self._take_metrics(step, {n: v for n, v in values.items() if n not in self._reported_names})

    def take_logged(self, reading: Reading) -> None:
        with self._lock:
            if self._trainer.reports_steps:
                self._take_total(reading)
            if not self._trainer.replaces_the_log:
                self._pass_on(reading, "output")

    def _take_total(self, reading: Reading) -> None:
        """A loop of the script's own tells its total to no adapter or library, but may print it."""
        trainer, step = self._trainer, reading.step
        if step is None or not reading.total:
            return
        total = None if reading.more_epochs else reading.total
        if not trainer.counts:  # the script tells its steps itself, so the line has to be of the latest
            is_current = trainer.replaces_the_log and step > 0 and abs(step - (trainer.step or 0)) <= 1
            if is_current and trainer.total is None:
                trainer.total = total
            return
        trainer.total = total
        if total:
            self._counts.take_logged(step, total, clock.monotonic())
            self._switch_to_log_if_counts_differ()
        # The adapter cannot know that a step is the last, and would report it only when the script ends.
        if trainer.reports_steps and step == total:
            self._passed_until = step
            self._pass_on(reading, "output")

    def _switch_to_log_if_counts_differ(self) -> None:
        if self._counts.differs and self._trainer.reports_steps:
            log.info("The script's log counts other steps than its updates, so steps are read from there.")
            self._trainer.withdraw("steps", "skip")
            self._forget()

    def _forget(self) -> None:
        for forget in self._start_over:
            forget()

    def _pass_on(self, reading: Reading, thread: str) -> None:
        for listener in self._listeners:
            with threads.surviving(thread):
                listener(reading)

"""Chooses where an attempt's steps come from: the trainer's reports while it makes them, or else its log."""

import logging
import threading
from collections.abc import Callable, Sequence

from campaign.base import clock
from campaign.logs.progress import Reading
from campaign.node import threads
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
    ) -> None:
        self._trainer, self._listeners, self._start_over = trainer, listeners, start_over
        self._lock = threading.Lock()
        self._counts = CountCheck()
        self._passed_until = -1  # the last step, once the log has shown it

    def take_report(self, report: TrainerReport) -> None:
        with self._lock:
            was_the_log = not self._trainer.reports_steps
            readings = self._trainer.take(report)
            if was_the_log and self._trainer.reports_steps:
                self._passed_until = -1
                self._forget()
            if self._trainer.counts and readings:
                self._counts.take_counted(self._trainer.step or 0, clock.monotonic())
                self._yield_to_the_log()
            for reading in readings:
                if self._trainer.reports_steps and (reading.step or 0) > self._passed_until:
                    self._pass_on(reading, "heartbeats")

    def take_logged(self, reading: Reading) -> None:
        trainer = self._trainer
        lead = (reading.step or 0) - (trainer.step or 0)
        with self._lock:
            if trainer.counts and trainer.reports_steps:
                self._take_total(reading)
            if not trainer.replaces_the_log:
                self._pass_on(reading, "output")
            elif trainer.total is None and not reading.more_epochs and abs(lead) <= 1 and reading.step:
                trainer.total = reading.total  # a loop of the script's own does not tell its library

    def _take_total(self, reading: Reading) -> None:
        trainer = self._trainer
        if reading.step is None or not reading.total:
            return
        trainer.total = None if reading.more_epochs else reading.total
        if trainer.total:
            self._counts.take_logged(reading.step, trainer.total, clock.monotonic())
            self._yield_to_the_log()
        # The adapter cannot know that a step is the last, and would report it only when the script ends.
        if trainer.reports_steps and reading.step == trainer.total:
            self._passed_until = reading.step
            self._pass_on(reading, "output")

    def _yield_to_the_log(self) -> None:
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

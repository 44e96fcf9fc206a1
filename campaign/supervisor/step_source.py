"""Chooses where an attempt's steps come from: the trainer's reports while it makes them, or else its log."""

import threading
from collections.abc import Callable, Sequence

from campaign.logs.progress import Reading
from campaign.node import threads
from campaign.node.trainer.protocol import TrainerReport
from campaign.supervisor.trainer_state import TrainerState


class StepSource:
    """Hands each reading to the listeners, one at a time. Reports and the log come on different threads.

    `start_over` is called when the trainer takes over from the log, whose readings were then of other things.
    """

    def __init__(
        self,
        trainer: TrainerState,
        listeners: Sequence[Callable[[Reading], None]],
        start_over: Sequence[Callable[[], None]],
    ) -> None:
        self._trainer, self._listeners, self._start_over = trainer, listeners, start_over
        self._lock = threading.Lock()

    def take_report(self, report: TrainerReport) -> None:
        with self._lock:
            was_the_log = not self._trainer.reports_steps
            readings = self._trainer.take(report)
            if was_the_log and self._trainer.reports_steps:
                for forget in self._start_over:
                    forget()
            for reading in readings:
                self._pass_on(reading, "heartbeats")

    def take_logged(self, reading: Reading) -> None:
        trainer = self._trainer
        lead = (reading.step or 0) - (trainer.step or 0)
        with self._lock:
            if not trainer.replaces_the_log:
                self._pass_on(reading, "output")
            elif trainer.total is None and not reading.more_epochs and abs(lead) <= 1 and reading.step:
                trainer.total = reading.total  # a loop of the script's own does not tell its library

    def _pass_on(self, reading: Reading, thread: str) -> None:
        for listener in self._listeners:
            with threads.surviving(thread):
                listener(reading)

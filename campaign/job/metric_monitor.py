"""Stores one attempt's metrics, and passes its reward on to the guard."""

import logging

from campaign.chain.stage_run import StageRun
from campaign.job.loss_monitor import LossMonitor
from campaign.journal.events import StageWarning
from campaign.journal.metric_names import reward_name
from campaign.journal.metrics import MetricWriter
from campaign.logs.progress import Reading
from campaign.node.trainer.metrics import MOST_NAMES

_TOPIC, _DROPPED_TOPIC = "metrics", "dropped metrics"

log = logging.getLogger(__name__)


class MetricMonitor:
    """The `take` methods are called on other threads than the main one, and touch no disk."""

    def __init__(self, run: StageRun, attempt: int, losses: LossMonitor) -> None:
        self._run, self._losses = run, losses
        self._writer = MetricWriter(run.dir.metrics(run.name, attempt))
        self._in_curve: set[str] = set()
        self._reward: str | None = None  # the first name that it came under
        self._told_dropped: tuple[int, int] | None = None

    def take_reading(self, reading: Reading) -> None:
        if reading.loss is not None:
            self._in_curve.add("loss")
        if reading.grad_norm is not None:
            self._in_curve.add("grad_norm")

    def take(self, step: int | None, values: dict[str, float]) -> None:
        step = self._losses.step if step is None else step
        self._writer.add(step, {name: value for name, value in values.items() if name not in self._in_curve})
        self._reward = self._reward or reward_name(values)
        if self._reward in values:
            self._losses.take_reward(step, values[self._reward])

    def record_warnings(self) -> None:
        if self._writer.has_left_out_names and _TOPIC not in self._run.generation.warnings:
            reason = f"It reports more than {MOST_NAMES} metrics, and those with further names are not kept."
            self._warn(_TOPIC, reason)

    def _warn(self, topic: str, reason: str) -> None:
        self._run.record(StageWarning(topic=topic, reason=reason))
        log.warning("%s", reason)

    def flush(self, is_last: bool) -> None:
        """Dropped rows are told of once a write has worked, since the outage may take the log's lines too."""
        self._writer.flush(is_last)
        if (dropped := self._writer.dropped) and dropped != self._told_dropped:
            self._warn(
                _DROPPED_TOPIC,
                f"Metrics between steps {dropped[0]} and {dropped[1]} are missing: more piled up than a job "
                "holds while they could not be written. The loss and the gradient norm are kept.",
            )
            self._told_dropped = dropped

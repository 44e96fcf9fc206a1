"""What a checkpoint needs beyond Lightning's own state for training to go on exactly, and how it is used.

Lightning guesses from its counters where a checkpoint was made, and then leaves out hooks, validations or
scheduler steps. A position says where. The loops are set to a fresh start of that epoch, and moved on.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

import torch

from .batches import DataPlace

KEY = "campaign_position"  # in the checkpoint
VERSION = 1

# Where in the loop a checkpoint was made. At the end of a "batch" or an "epoch", the schedulers that watch a
# metric have yet to step. Nothing is left to do at the other two.
Point = Literal["batch", "between batches", "epoch", "between epochs"]
EPOCH_ENDS = ("epoch", "between epochs")


class LoopPosition(TypedDict):
    """Stored in checkpoints."""

    version: int
    point: Point
    uncounted_steps: int  # of optimizers that bypass `global_step`
    should_stop: bool
    metrics: dict[str, float]
    loaded_in_epoch: float  # when the script was last asked for its loaders
    ranks: list[DataPlace]


def logged_metrics(trainer: Any) -> dict[str, Any]:
    """`trainer.callback_metrics` would compute them anew, which may be collective."""
    logged = trainer._logger_connector._callback_metrics
    return {name: value for name, value in logged.items() if getattr(value, "shape", None) == ()}


def describe(trainer: Any, point: Point, uncounted_steps: int, ranks: list[DataPlace]) -> LoopPosition:
    return {
        "version": VERSION,
        "point": point,
        "uncounted_steps": uncounted_steps,
        "should_stop": bool(trainer.should_stop),
        "metrics": {str(name): float(value) for name, value in logged_metrics(trainer).items()},
        "loaded_in_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
        "ranks": ranks,
    }


class LoopResume:
    """Takes the loops to a position. Make it once Lightning has restored them."""

    def __init__(self, trainer: Any, position: LoopPosition) -> None:
        self._trainer, self._position = trainer, position
        self.in_mid_epoch = position["point"] not in EPOCH_ENDS
        self._loop = loop = trainer.fit_loop.epoch_loop
        for counts in (loop.batch_progress.total, loop.batch_progress.current):
            counts.started = counts.processed = counts.completed = counts.ready
        counters = (
            loop.batch_progress,
            loop.scheduler_progress,
            loop.automatic_optimization.optim_progress,
            loop.val_loop.batch_progress,
        )
        self._counters = [(counter, counter.state_dict()) for counter in counters]
        parts = (loop.automatic_optimization, loop.manual_optimization, loop.val_loop)
        for each in (trainer.fit_loop, loop, *parts):
            each._restarting = each._loaded_from_state_dict = each._resuming_from_checkpoint = False

    def restore_counters(self) -> None:
        """The sanity check and the start of an epoch both reset some."""
        for counter, state in self._counters:
            counter.load_state_dict(state)

    def before_training(self) -> None:
        trainer, position, loop = self._trainer, self._position, self._loop
        self.restore_counters()
        device = trainer.strategy.root_device
        metrics = {name: torch.tensor(value, device=device) for name, value in position["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        trainer.should_stop = position["should_stop"]
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "_every_n_train_steps", 0):  # or a batch that only accumulates saves again
                callback._last_global_step_saved = trainer.global_step
        if position["point"] == "batch":
            loop.update_lr_schedulers("step", update_plateau_schedulers=True)
            loop._batches_that_stepped += 1
        elif position["point"] == "epoch" and loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        epochs = trainer.fit_loop.epoch_progress
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = counts.completed = counts.processed

    def before_epoch(self) -> None:
        """Have the loaders made anew when an undisturbed run did, which is with the same random state."""
        loop, loaded = self._trainer.fit_loop, self._position["loaded_in_epoch"]
        if self.in_mid_epoch and loaded == self._trainer.current_epoch > 0:
            loaded = float("-inf")
        loop._last_train_dl_reload_epoch = loaded


@contextlib.contextmanager
def schedules_kept(trainer: Any) -> Iterator[None]:
    """Around an epoch's start hooks as they run a second time, so that a rate is not lowered twice."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    states = [copy.copy(scheduler.state_dict()) for scheduler in schedulers]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rates = [copy.copy(group.get("lr")) for group in groups]
    yield
    for scheduler, state in zip(schedulers, states):
        scheduler.load_state_dict(state)
    for group, rate in zip(groups, rates):
        if rate is not None:
            group["lr"] = rate

"""Follows one call of `Trainer.train`, through the methods that its loop calls."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .checkpoints import NEWEST, TitanCheckpoints
from .parts import TitanParts
from .patching import wrapped

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.protocol import Capability


class TitanLoop:
    """Reports each step as it ends, and takes orders between steps, after the script's save and validation.

    The loss is the one that torchtitan logs, so only every `log_freq`-th step has one.
    """

    def __init__(self, trainer: Any, job: TrainerJob) -> None:
        self._job, self._parts = job, TitanParts(trainer)
        self._checkpoints = TitanCheckpoints(self._parts, job)
        self._run = self._checkpoints.run
        self._loaded = self._begun = self._save_due = False
        self._at_its_end = False  # it has chosen to stop, or run out of data
        self._done = 0  # the last step that is complete
        self._loss: Any = None
        self._grad_norm: Any = None

    def train(self, train: Callable[[], Any]) -> Any:
        parts = self._parts
        trainer, metrics = parts.trainer, parts.trainer.metrics_processor
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in (
                (parts.manager, "load", self._load),
                (parts.manager, "save", self._checkpoints.script_save),
                (parts.state if parts.manager is None else None, "load_checkpoint", self._load_nothing),
                (trainer, "should_continue_training", self._between_steps),
                (trainer, "train_step", self._train_step),
                (getattr(trainer, "validator", None), "validate", self._validate),
                (parts.distributed_utils, "clip_grad_norm_", self._clip),
                (metrics, "log", self._log_step),
                (getattr(metrics, "logger", None), "log", self._log_metrics),
            ):
                stack.enter_context(wrapped(owner, name, wrapper))
            result = train()
        if not self._run.is_followed:
            return result
        self._checkpoints.wait_for_save()
        if self._at_its_end or self._done >= parts.total:
            self._run.finish(self._done)
        else:  # a subclass has broken out of the loop, such as for its own walltime or a NaN
            self._run.report_pending()
        return result

    def _load(self, load: Callable[..., Any], step: int = NEWEST) -> Any:
        if self._loaded or self._begun:
            return load(step=step)
        self._loaded = True
        return self._checkpoints.load(functools.partial(load, step=step), step)

    def _load_nothing(self, load: Callable[[], Any]) -> Any:
        """An engine with no checkpointer."""
        return self._load(lambda step: load())

    def _begin(self, step: int, between_steps: bool) -> None:
        """As late as can be, so that our signal handlers come after any that the script sets."""
        can: list[Capability] = ["steps", "skip"]
        if self._loaded:
            can.append("resume")
        if self._loaded and between_steps:
            can.append("save")
        self._begun, self._done = True, step
        self._run.begin(step, self._parts.total, leader=self._parts.leads, add_up=self._parts.add_up, can=can)

    def _between_steps(self, should_continue: Callable[[], bool]) -> bool:
        if not self._begun:
            self._begin(self._parts.step, between_steps=True)
            if self._run.is_first and self._done == self._parts.total > 0:
                self._checkpoints.export_again(self._done)
        elif self._save_due:
            self._save_due = False
            self._save()
        self._at_its_end = not should_continue()
        return not self._at_its_end

    def _save(self) -> None:
        try:
            self._checkpoints.save_as_ordered(self._done)
        except SystemExit:
            # torchtitan's main closes the trainer only after an `Exception`, and its logs would be cut short.
            try:
                self._parts.trainer.close()
            except Exception as error:
                self._job.say(f"Could not close the trainer before leaving: {error!r}")
            raise

    def _train_step(self, train_step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        step = self._parts.running_step
        if not self._begun:
            self._begin(step - 1, between_steps=False)
        self._loss = self._grad_norm = None
        try:
            with self._parts.without_update() if self._run.should_skip(step) else contextlib.nullcontext():
                result = train_step(*arguments, **keywords)
        except Exception:
            self._at_its_end = True  # the loop survives only one error: that the data has run out
            if not self._parts.stops_before_a_bad_update:
                self._report_if_not_finite(step)
            raise
        self._done, self._at_its_end = step, False
        self._save_due = self._run.step(step, self._loss, self._grad_norm)
        return result

    def _clip(self, clip: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._grad_norm = norm = clip(*arguments, **keywords)
        if self._parts.stops_before_a_bad_update:  # after a failed assertion, a GPU cannot be read
            self._report_if_not_finite(self._parts.running_step)
        elif self._parts.has_engine:  # a CUDA graph would overwrite it before it is read
            self._grad_norm = None
        return norm

    def _report_if_not_finite(self, step: int) -> None:
        """torchtitan raises on such a step, so the job has to be told now which one it was."""
        with self._job.guard("read the gradient norm"):
            is_known = self._run.is_followed and self._grad_norm is not None
            if is_known and not math.isfinite(norm := float(self._grad_norm)):
                self._run.report_pending((step, math.nan, norm))

    def _log_step(self, log_step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._parts.has_loss:
            self._loss = arguments[1] if len(arguments) > 1 else keywords.get("global_avg_loss")
        return log_step(*arguments, **keywords)

    def _log_metrics(self, log_metrics: Callable[..., Any], metrics: Any, step: int) -> Any:
        if not self._job.aside:
            with self._job.guard("report metrics"):
                # A pipeline stage before the last logs a stand-in for each loss.
                known = {
                    name: metrics[name] for name in metrics if self._parts.has_loss or "loss" not in name
                }
                self._run.metrics(step, known)
        return log_metrics(metrics, step)

    def _validate(self, validate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self._run.phase("evaluation"):
            return validate(*arguments, **keywords)

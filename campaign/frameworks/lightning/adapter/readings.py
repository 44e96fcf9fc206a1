"""Reads the step, the total, the loss and the gradient norm from a Trainer."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from .position import logged_metrics

# A norm that takes longer than both of these is computed less often.
_NORM_SECONDS = 0.0003
_NORM_SHARE_OF_A_STEP = 0.003
_LOSS_NAMES = ("train_loss", "train/loss", "loss")


def total_steps(trainer: Any) -> int | None:
    """None where the number of steps in an epoch is unknown, or may change."""
    may_change = (
        not trainer.lightning_module.automatic_optimization
        or trainer.reload_dataloaders_every_n_epochs
        or any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
    )
    total = trainer.max_steps if may_change else trainer.estimated_stepping_batches
    return int(total) if 0 <= total < math.inf else None


class StepReadings:
    """A step is Lightning's `global_step`, or a batch in which an optimizer has stepped behind its back."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.uncounted_steps = 0
        self.has_stepped = False  # in the last batch
        self._global_step = 0
        self._optimizer_has_stepped = False
        self._hooks: list[Any] = []
        self._losses: list[Any] = []
        self._norm: Any = None
        self._norm_at = 0
        self._norm_seconds: float | None = None  # the least that it has taken
        self._last_update = time.perf_counter()

    @property
    def step(self) -> int:
        return int(self._trainer.global_step) + self.uncounted_steps

    def begin(self) -> None:
        trainer = self._trainer
        self._global_step = trainer.global_step
        if not trainer.lightning_module.automatic_optimization:
            optimizers = [each for each in trainer.optimizers if hasattr(each, "_optimizer_step_post_hooks")]
            self._hooks = [each.register_step_post_hook(self._note_optimizer_step) for each in optimizers]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_optimizer_step(self, *_: object) -> None:
        self._optimizer_has_stepped = True

    def count_batch(self) -> None:
        counted = self._trainer.global_step != self._global_step
        if self._optimizer_has_stepped and not counted:
            self.uncounted_steps += 1
        self.has_stepped = counted or self._optimizer_has_stepped
        self._global_step, self._optimizer_has_stepped = self._trainer.global_step, False

    def add_loss(self, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if loss is None and not self._trainer.lightning_module.automatic_optimization:
            logged = self._trainer._results
            found = (logged.get(f"training_step.{name}") for name in _LOSS_NAMES)
            loss = next((each.value for each in found if each is not None and not each.meta.on_epoch), None)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss)

    def take(self) -> tuple[Any, Any]:
        """The mean loss of the step's batches, and the gradient norm. Either may be None."""
        losses, norm = self._losses, self._norm
        self._losses, self._norm = [], None
        # Lightning has divided each loss by the number of batches in a full step.
        scale = self._trainer.accumulate_grad_batches
        if len(losses) == scale == 1:
            return losses[0], norm
        return (sum(losses) * scale / len(losses) if losses else None), norm

    def measure_norm(self, optimizer: Any) -> None:
        """Before clipping, and only where this rank holds whole gradients."""
        trainer, began = self._trainer, time.perf_counter()
        step_seconds, self._last_update = began - self._last_update, began
        if self.step < self._norm_at:
            return
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        still_scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        if trainer.strategy.restore_checkpoint_after_setup or still_scaled:  # the former are sharded
            self._norm = logged_metrics(trainer).get("grad_norm")
            return
        grads = (each.grad for group in optimizer.param_groups for each in group["params"])
        dense = [grad for grad in grads if grad is not None and not grad.is_sparse]
        if dense:
            norms = torch._foreach_norm(dense)
            self._norm = torch.stack([each.to(norms[0].device) for each in norms]).float().norm()
            if scaler is not None and not torch.isfinite(self._norm):
                self._norm = None  # the scaler leaves this update out, as it does now and then
        took = time.perf_counter() - began
        if self._norm_seconds is not None:  # the first is slow, as it loads kernels
            took = min(took, self._norm_seconds)
            allowed = max(_NORM_SECONDS, _NORM_SHARE_OF_A_STEP * step_seconds)
            self._norm_at = self.step + math.ceil(took / allowed)
        self._norm_seconds = took

"""Lets the Trainer's loop go through a step without changing the weights or the optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .patches import do_nothing, replaced


@contextlib.contextmanager
def without_update(trainer: Any) -> Iterator[None]:
    """For a step that has made no gradients. Clipping or unscaling them would fail, so that is left out too.

    The learning rate moves on, since the step counts.
    """

    def no_norm(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(())

    def no_event(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        return control

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(trainer, _clip_grad_norm=no_norm, _get_grad_norm=no_norm))
        stack.enter_context(replaced(trainer.accelerator, clip_grad_norm_=no_norm))
        stack.enter_context(replaced(trainer.optimizer, step=do_nothing))
        stack.enter_context(
            replaced(trainer.callback_handler, on_pre_optimizer_step=no_event, on_optimizer_step=no_event)
        )
        yield
    # A schedule from DeepSpeed's configuration is stepped by its engine, in the backward pass.
    if trainer.is_deepspeed_enabled and trainer.model_wrapped.lr_scheduler is not None:
        trainer.model_wrapped.lr_scheduler.step()

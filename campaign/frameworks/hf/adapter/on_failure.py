"""Tells the save on failure where the Trainer's updates begin and its steps end.

A step's log, evaluation and save, and the end of an epoch, are collectives and may draw random numbers. So a
step ends before them, with a note of what is left to do, and again after them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .patches import wrapped
from .replica import TrainerReplica
from .unfinished_step import left_to_do

if TYPE_CHECKING:
    from campaign.node.trainer.ddp_buckets import GradientBuckets
    from campaign.node.trainer.run import TrainingRun

Method = Callable[..., Any]


class FailureHooks:
    """Its wrappers lie around the adapter's others, which may skip a batch or make a collective."""

    def __init__(self, trainer: Any, run: TrainingRun, undo: contextlib.ExitStack) -> None:
        self._trainer, self._run, self._undo = trainer, run, undo
        self._replica: TrainerReplica | None = None
        self._step = 0  # the last that has ended
        self._losses: list[torch.Tensor] = []  # of this step's batches
        undo.enter_context(wrapped(trainer, "training_step", self._train_on_batch))
        undo.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", self._after_step_or_epoch))

    def start(self, buckets: GradientBuckets) -> None:
        """Collective, once the model is wrapped and the checkpoint loaded."""
        self._replica, self._step, self._losses = None, self._trainer.state.global_step, []
        if self._run.save_on_failure(lambda: self._new_replica(buckets)):
            self._undo.enter_context(wrapped(self._trainer.optimizer, "step", self._update))

    def _new_replica(self, buckets: GradientBuckets) -> TrainerReplica | str:
        if obstacle := _obstacle(self._trainer):
            return obstacle
        self._replica = TrainerReplica(self._trainer, buckets)
        return self._replica

    def _train_on_batch(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        loss = train(*args, **kwargs)
        if self._replica:
            self._losses.append(loss.detach())
            self._replica.losses = self._losses
        return loss

    def _update(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        self._run.before_update()
        return step(*args, **kwargs)

    def _after_step_or_epoch(self, log_save_evaluate: Method, *args: Any, **kwargs: Any) -> None:
        replica, trainer = self._replica, self._trainer
        if replica is None:
            log_save_evaluate(*args, **kwargs)
        elif trainer.state.global_step != self._step:
            self._step, self._losses = trainer.state.global_step, []
            grad_norm = args[1] if len(args) > 1 else kwargs.get("grad_norm")
            replica.left = left_to_do(trainer, grad_norm, kwargs.get("learning_rate"))
            replica.buckets.capture()  # a collective the first time, so it cannot wait for a failure
            self._run.end_step(self._step)
            log_save_evaluate(*args, **kwargs)
            # A resume can log a single step's loss again, which spares each step a second barrier.
            flags = replica.left.get("flags")
            if flags and not (flags == ["should_log"] and trainer.state.logging_steps == 1):
                replica.left = left_to_do(trainer, done="step")
                self._run.end_step(self._step)
        else:
            log_save_evaluate(*args, **kwargs)
            if replica.left.get("ends_epoch"):  # a stream's end is not foreseen, and a resume meets it again
                replica.left = left_to_do(trainer, done="epoch")
                self._run.end_step(self._step)


def _obstacle(trainer: Any) -> str | None:
    """Why no one rank holds all that a checkpoint needs, from one update to the next."""
    if trainer.args.world_size <= 1:
        return "there is only one rank"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return f"the Trainer runs under {'DeepSpeed' if trainer.is_deepspeed_enabled else 'FSDP'}, not DDP"
    wrapper = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)  # of torch.compile
    if not isinstance(wrapper, DistributedDataParallel):
        return "the model is not wrapped in DDP"
    trained = {name: each for name, each in wrapper.module.named_parameters() if each.requires_grad}
    is_split = any(hasattr(each, "to_local") for each in trained.values())
    has_own_weights = not trained.keys().isdisjoint(wrapper.parameters_to_ignore)
    if is_split or has_own_weights or wrapper.process_group.size() != trainer.args.world_size:
        return "the ranks hold different parts of the model"
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper
        optimizer = optimizer.optimizer
    name = type(optimizer).__name__
    if hasattr(optimizer, "consolidate_state_dict"):
        return f"{name} splits its state among the ranks"
    # LOMO and the layer-wise ones update in the backward pass, and schedule-free ones swap weights.
    if any(hasattr(optimizer, sign) for sign in ("fused_backward", "optimizer_dict", "eval")):
        return f"{name} changes the weights outside its step"
    return None

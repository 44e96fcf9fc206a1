"""Follows one call of `Trainer.train()`: reports it, resumes it, and carries out the job's orders.

A callback is not given a step's loss and cannot skip a step, so a few methods are wrapped as well. They are
wrapped on the instance, around whatever a subclass does, and only until `train()` returns.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_callback import TrainerCallback

from .buckets import save_buckets
from .generations import skip_generations
from .on_failure import FailureHooks
from .patches import replaced, wrapped
from .resuming import TrainingStart, newest_save
from .saves import checkpoint_name, write_checkpoint
from .skipping import without_update

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob

Method = Callable[..., Any]

# The Trainer's methods that the adapter relies on, each with the parameters that it must begin with.
_NEEDED = {
    "train": ["resume_from_checkpoint"],
    "training_step": [],
    "evaluate": [],
    "get_batch_samples": ["epoch_iterator"],
    "_inner_training_loop": [],
    "_maybe_log_save_evaluate": ["tr_loss", "grad_norm"],
    "_save_checkpoint": ["model", "trial"],
    "_get_output_dir": ["trial"],
    "_load_rng_state": [],
}


def check_trainer_class(trainer_class: type) -> None:
    for name, needed in _NEEDED.items():
        method = getattr(trainer_class, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : 1 + len(needed)] != needed:
            raise TypeError(f"this Trainer has no method {name}({', '.join(needed)})")


def _check_ranks(joined: int) -> None:
    """All ranks must take an order together, and make one checkpoint."""
    if joined > 1 and not torch.distributed.is_initialized():
        raise RuntimeError("its ranks do not use torch.distributed")
    if joined == 1 and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RuntimeError("each rank trains on its own; on CPUs, they join only with use_cpu=True")


class FollowedTraining(TrainerCallback):
    """Attaches itself to the trainer. Closing `undo` leaves the trainer as it was.

    An ordered save waits until the Trainer has done all that belongs to the step: its evaluation, its own
    save, and the end of the epoch. A resumed run would not make up for those.
    """

    def __init__(self, trainer: Any, job: TrainerJob, undo: contextlib.ExitStack, named: Any) -> None:
        _check_ranks(trainer.args.world_size)
        self._trainer, self._job, self._undo = trainer, job, undo
        self._run = job.new_run(trainer.args.output_dir, not named and newest_save(trainer) is not None)
        self._start = TrainingStart(trainer, job, self._run, undo)
        self._step = 0  # the last that was reported
        self._losses: list[torch.Tensor] = []  # of this step's batches
        self._last_loss: torch.Tensor | None = None
        self._skipping: contextlib.ExitStack | None = None
        self._save_is_ordered = False
        self._plain_save = trainer._save_checkpoint
        wrappers: dict[str, Method] = {
            "training_step": self._train_on_batch,
            "get_batch_samples": self._fetch_batches,
            "_maybe_log_save_evaluate": self._after_step_or_epoch,
            "_save_checkpoint": self._save_for_script,
            "evaluate": self._evaluate,
        }
        for name, wrapper in wrappers.items():
            undo.enter_context(wrapped(trainer, name, wrapper))
        is_asked = self._run.is_asked_to_save_on_failure
        self._on_failure = FailureHooks(trainer, self._run, undo) if is_asked else None
        self._saves_elsewhere = self._run.save_folder != os.fspath(trainer.args.output_dir)
        if self._saves_elsewhere:
            undo.enter_context(replaced(trainer, _get_output_dir=lambda trial=None: self._run.save_folder))
            undo.enter_context(wrapped(trainer.callback_handler, "on_save", self._in_save_folder))
        trainer.add_callback(self)
        undo.callback(trainer.pop_callback, self)
        undo.callback(self._stop_skipping)
        undo.callback(self._run.report_pending)  # the steps before an exception may tell its cause

    def choose_checkpoint(self, named: Any, ignore_keys_for_eval: Any) -> Any:
        return self._start.choose_checkpoint(named, ignore_keys_for_eval)

    def fail(self, error: BaseException) -> None:
        self._run.fail(error)

    def finish(self) -> Callable[[Any], None]:
        """Returns what reports the metrics of a later evaluation."""
        self._run.finish(self._trainer.state.global_step)
        return self._run.later_metrics(self._trainer.state.global_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """With `auto_find_batch_size`, it is called again for each batch size that is tried."""
        self._stop_skipping()
        self._step, self._losses = state.global_step, []
        self._start.on_train_begin(state, control, kwargs.get("train_dataloader"))
        self._run.begin(
            state.global_step,
            state.max_steps,
            leader=args.process_index == 0,
            add_up=self._add_up,
            can=("steps", "resume", "save", "skip"),
        )
        if self._run.takes_orders:
            self._disarm_jit_checkpoint()
        if self._on_failure:
            self._on_failure.start(self._start.buckets)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._save_if_ordered()  # for a subclass whose own loop does not call `get_batch_samples`

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_skipping()
        if self._start.stream:
            self._start.stream.on_step_end(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._start.stream and not self._start.is_at_end:
            self._start.stream.on_epoch_end(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        with self._job.guard("report the metrics"):
            self._run.metrics(state.global_step, logs or {})

    def _disarm_jit_checkpoint(self) -> None:
        """It would answer SIGTERM too, on each rank at its own step, and then let the script export."""
        for callback in self._trainer.callback_handler.callbacks:
            if getattr(callback, "jit_manager", None):
                self._undo.callback(callback.on_train_end, None, None, None)  # gives SIGTERM back
                self._undo.enter_context(replaced(callback, jit_manager=None))

    def _add_up(self, values: list[float]) -> list[float]:
        if self._trainer.args.world_size <= 1:
            return values
        sums = torch.tensor(values, dtype=torch.float64, device=self._trainer.args.device)
        torch.distributed.all_reduce(sums)
        return sums.tolist()

    def _fetch_batches(self, fetch: Method, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if (self._trainer.state.epoch or 0) % 1:  # or else the end of the epoch is still to come
            self._save_if_ordered()
        if self._start.is_at_end:
            return [], None
        if self._start.stream:
            self._start.stream.drop_trained_batches(batches)
        return fetch(batches, *args, **kwargs)

    def _train_on_batch(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's own sum of losses spans `logging_steps`, and hides those that are not finite."""
        if self._run.should_skip(self._trainer.state.global_step + 1):
            return self._skip_batch()
        loss = train(*args, **kwargs)
        self._losses.append(loss)
        self._last_loss = loss
        return loss

    def _skip_batch(self) -> torch.Tensor:
        """Returns the last loss again, so that the mean in the Trainer's log shows no dip."""
        if self._skipping is None:
            self._skipping = contextlib.ExitStack()
            self._skipping.enter_context(without_update(self._trainer))
        skip_generations(self._trainer)
        if self._last_loss is None:
            return torch.zeros((), device=self._trainer.args.device)
        return self._last_loss

    def _stop_skipping(self) -> None:
        if self._skipping is not None:
            self._skipping.close()
            self._skipping = None

    def _after_step_or_epoch(self, log_save_evaluate: Method, *args: Any, **kwargs: Any) -> None:
        if self._start.is_at_end:
            return
        after_step = self._trainer.state.global_step != self._step
        if after_step:
            self._report_step(args[1] if len(args) > 1 else kwargs.get("grad_norm"))
        log_save_evaluate(*args, **kwargs)
        if not after_step:
            self._save_if_ordered()

    def _report_step(self, grad_norm: Any) -> None:
        self._step = self._trainer.state.global_step
        losses, self._losses = self._losses, []
        loss = norm = None
        with self._job.guard("read the loss and the gradient norm"):
            loss, norm = self._read_step(losses, grad_norm)
        self._save_is_ordered = self._run.step(self._step, loss, norm)

    def _read_step(self, losses: list[torch.Tensor], grad_norm: Any) -> tuple[Any, Any]:
        """Each batch's loss is already scaled by its share of the step."""
        loss = functools.reduce(torch.add, losses).detach() if losses else None
        norm = grad_norm.full_tensor() if hasattr(grad_norm, "full_tensor") else grad_norm
        # A loss scaler's overflows are routine, and no sign of a divergence. A fused optimizer hides them.
        accelerator = self._trainer.accelerator
        overflowed = accelerator.scaler is not None and norm is not None and not math.isfinite(norm)
        return loss, None if overflowed or accelerator.optimizer_step_was_skipped else norm

    def _save_if_ordered(self) -> None:
        if self._save_is_ordered:
            self._save_is_ordered = False
            self._add_up([0.0])  # no rank may leave while another still writes the script's own save
            self._start.buckets.capture()
            self._run.save(self._step, checkpoint_name(self._step), self._write_ordered)

    def _write_ordered(self, path: str) -> None:
        write_checkpoint(self._trainer, self._plain_save, path)
        if self._trainer.args.process_index == 0:
            save_buckets(self._start.buckets, path)

    def _save_for_script(self, save: Method, *args: Any, **kwargs: Any) -> None:
        step = self._trainer.state.global_step
        name = checkpoint_name(step)
        path = os.path.join(self._trainer._get_output_dir(trial=None), name)
        can_resume = not self._trainer.args.save_only_model
        with self._run.own_save(step, path, name) if can_resume else self._run.phase("save"):
            self._in_save_folder(save, *args, **kwargs)

    def _in_save_folder(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Subclasses and callbacks look for the checkpoint under `output_dir`."""
        if not self._saves_elsewhere:
            return method(*args, **kwargs)
        with replaced(self._trainer.args, output_dir=self._run.save_folder):
            return method(*args, **kwargs)

    def _evaluate(self, evaluate: Method, *args: Any, **kwargs: Any) -> Any:
        with self._run.phase("evaluation"):
            return evaluate(*args, **kwargs)

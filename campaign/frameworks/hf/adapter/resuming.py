"""Where a training starts: at step 0, with a parent's weights, or from a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_callback import EarlyStoppingCallback
from transformers.trainer_utils import get_last_checkpoint

from .buckets import load_buckets
from .generations import load_generations
from .patches import wrapped
from .streams import StreamPosition, is_stream
from .unfinished_step import UnfinishedStep, load_unfinished_step
from .weights import has_only_fsdp_shards, load_renamed_weights, load_weights, was_loaded_from

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.run import TrainingRun


@functools.cache
def _load_onto_numbered_cpus() -> None:
    """On several CPU ranks, transformers 4 loads the optimizer onto `cpu:0`, which torch does not know."""
    last_resort = 1000
    torch.serialization.register_package(
        last_resort, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


def newest_save(trainer: Any) -> str | None:
    folder = trainer.args.output_dir
    return get_last_checkpoint(folder) if os.path.isdir(folder) else None  # type: ignore[no-untyped-call]


class TrainingStart:
    """Chooses the checkpoint, and restores what the Trainer's own resume leaves out."""

    def __init__(self, trainer: Any, job: TrainerJob, run: TrainingRun, undo: contextlib.ExitStack) -> None:
        self._trainer, self._job, self._run, self._undo = trainer, job, run, undo
        self._checkpoint: str | None = None
        self._parent: str | None = None  # whose weights are still to be loaded
        self._unfinished = UnfinishedStep(trainer, undo)
        self.stream: StreamPosition | None = None
        self.is_at_end = False  # it has resumed with no step left. The Trainer would train one more

    def choose_checkpoint(self, named: Any, ignore_keys_for_eval: Any) -> Any:
        """What to pass as `resume_from_checkpoint`, in place of the script's None, True or path."""
        trainer, chosen = self._trainer, named
        with self._job.guard("choose a checkpoint"):
            chosen = self._checkpoint = self._run.resume_from(*self._script_choice(named))
        if self._checkpoint:
            with self._job.guard("prepare to resume"):
                if trainer.args.device.type == "cpu" and trainer.args.device.index is not None:
                    _load_onto_numbered_cpus()
                if hasattr(trainer, "_issue_warnings_after_load"):
                    self._undo.enter_context(wrapped(trainer, "_issue_warnings_after_load", self._after_load))
                if is_stream(trainer):
                    self.stream = StreamPosition(trainer, self._checkpoint, self._undo)
                if left := load_unfinished_step(self._checkpoint):
                    finish = functools.partial(self._finish_step, left, ignore_keys_for_eval)
                    self._undo.enter_context(wrapped(trainer.callback_handler, "on_train_begin", finish))
        elif self._run.start_from:
            self._parent = self._run.start_from
            self._undo.enter_context(wrapped(trainer, "_inner_training_loop", self._start_branch))
        return chosen

    def _script_choice(self, named: Any) -> tuple[str | None, bool]:
        """The path that the script would load, and whether that is just the newest of its own saves."""
        if not named:
            return None, False
        newest = newest_save(self._trainer)
        if named is True:
            return newest, True
        return os.fspath(named), newest is not None and os.path.realpath(named) == os.path.realpath(newest)

    def _after_load(self, warn: Callable[[Any], None], result: Any) -> None:
        """The Trainer only warns of weights that it could not place, and trains on without them."""
        assert self._checkpoint
        if result.unexpected_keys and result.missing_keys:
            with self._job.guard("load the weights that were saved under other names"):
                if load_renamed_weights(self._trainer.model, self._checkpoint):
                    return
        warn(result)

    def _start_branch(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """By now `model_init` has run, and the model is not wrapped yet. An error here fails the attempt."""
        if self._parent and was_loaded_from(self._trainer.model, self._parent):
            self._parent = None
        if self._parent and not has_only_fsdp_shards(self._parent):
            load_weights(self._trainer.model, self._parent)
            self._parent = None
        return train(*args, **kwargs)

    def on_train_begin(self, state: Any, control: Any, loader: Any) -> None:
        if self._parent:
            self._trainer._load_from_checkpoint(self._parent, self._trainer.model_wrapped)
            self._parent = None
        self.buckets = self._job.gradient_buckets(self._trainer.model_wrapped)
        if self._checkpoint is None:
            return
        self.is_at_end = state.global_step >= state.max_steps
        with self._job.guard("restore the state of training"):
            if self.stream:
                self.stream.on_train_begin(loader)
            load_generations(self._trainer, self._checkpoint)
            load_buckets(self.buckets, self._checkpoint)
            self.is_at_end |= self._restore_patience(state)
        control.should_training_stop |= self.is_at_end

    def _finish_step(self, left: dict[str, Any], ignored: Any, begin: Callable[..., Any], *args: Any) -> Any:
        """Once every callback has begun. An error here is the script's, as it was when the step first ran."""
        assert self._checkpoint
        self._trainer.control = begin(*args)
        self._unfinished.finish(self._checkpoint, left, ignored)
        self.is_at_end |= self._trainer.control.should_training_stop
        return self._trainer.control

    def _restore_patience(self, state: Any) -> bool:
        """Early stopping would count from 0 in each job. Returns whether it had stopped the training."""
        for callback in self._trainer.callback_handler.callbacks:
            saved = state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(callback, EarlyStoppingCallback) and isinstance(saved, dict):
                waited = saved["attributes"]["early_stopping_patience_counter"]
                callback.early_stopping_patience_counter = waited
                return bool(waited and waited >= callback.early_stopping_patience)
        return False

"""Finds the place again in data of unknown length that is read more than once.

The Trainer resumes such data by skipping all the batches that it has trained on, within the first pass. Once
the run has gone beyond that pass, it starts the second one over, or takes the data for empty and stops.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from transformers.trainer_utils import has_length

from .patches import replaced


def is_stream(trainer: Any) -> bool:
    return trainer.train_dataset is not None and not has_length(trainer.train_dataset)


class StreamPosition:
    """Made before `train()` loads the checkpoint. It takes over the skipping where the Trainer's is wrong."""

    def __init__(self, trainer: Any, checkpoint: str, undo: contextlib.ExitStack) -> None:
        self._trainer, self._checkpoint, self._undo = trainer, checkpoint, undo
        with open(os.path.join(checkpoint, "trainer_state.json"), encoding="utf-8") as file:
            state = json.load(file)
        # With no length to go by, the epoch is the pass, plus its batches as a share of the whole run's.
        epoch = state["epoch"] or 0
        resume = getattr(type(trainer), "get_resumed_dataloader", None)
        skips_by_itself = resume is not None and not resume.__module__.startswith("transformers.")
        self._takes_over = epoch >= 1 and not trainer.args.ignore_data_skip and not skips_by_itself
        self._epoch_offset = epoch if self._takes_over else 0
        self._pass = int(self._epoch_offset)
        batches_in_run = state["max_steps"] * trainer.args.gradient_accumulation_steps
        self._batches_to_drop = round(self._epoch_offset % 1 * batches_in_run)
        self._may_be_used_up = True  # the pass that it resumes in
        if self._takes_over:
            trainer.args.ignore_data_skip = True

    def on_train_begin(self, loader: Any) -> None:
        if self._takes_over:
            self._trainer.args.ignore_data_skip = False
            if set_epoch := getattr(loader, "set_epoch", None):
                self._undo.enter_context(replaced(loader, set_epoch=lambda epoch: set_epoch(self._pass)))

    def drop_trained_batches(self, batches: Iterator[Any]) -> None:
        if self._batches_to_drop:
            for _ in itertools.islice(batches, self._batches_to_drop):
                pass
            self._batches_to_drop = 0
            self._trainer._load_rng_state(self._checkpoint)

    def on_step_end(self, state: Any) -> None:
        self._may_be_used_up = False
        state.epoch += self._epoch_offset

    def on_epoch_end(self, control: Any) -> None:
        if self._may_be_used_up:
            control.should_training_stop = False
        self._may_be_used_up = False
        self._epoch_offset = int(self._epoch_offset)
        self._pass += 1

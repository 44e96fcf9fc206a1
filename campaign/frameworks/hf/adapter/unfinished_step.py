"""What a step still had to do after its update when it was saved on failure, which a resume makes up for.

That is its log, evaluation and save, and the end of its epoch. A checkpoint without the file has none left.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from .patches import wrapped
from .random_state import RandomState

_FILE, _VERSION = "unfinished_step.json", 1
_FLAGS = ("should_log", "should_evaluate", "should_save")


def left_to_do(
    trainer: Any, grad_norm: Any = None, learning_rate: Any = None, done: str = "update"
) -> dict[str, Any]:
    """`done` is how far it has come: "update", "step" or "epoch". Empty if nothing is left."""
    control = trainer.control
    left = {
        "flags": [flag for flag in _FLAGS if done == "update" and getattr(control, flag)],
        "ends_epoch": done != "epoch" and (control.should_training_stop or not trainer.state.epoch % 1),
        # Not at the total, which a later run may have raised.
        "stops": control.should_training_stop and trainer.state.global_step < trainer.state.max_steps,
    }
    if "should_log" in left["flags"]:
        logged = {"grad_norm": grad_norm, "learning_rate": learning_rate}
        left["logged"] = {name: float(value) for name, value in logged.items() if value is not None}
    return left if any(left.values()) else {}


def save_unfinished_step(checkpoint: str, left: dict[str, Any], loss: float) -> None:
    if left:
        with open(os.path.join(checkpoint, _FILE), "w", encoding="utf-8") as file:
            json.dump({"version": _VERSION, **left, "loss": loss}, file)


def load_unfinished_step(checkpoint: str) -> dict[str, Any]:
    if not os.path.exists(path := os.path.join(checkpoint, _FILE)):
        return {}
    with open(path, encoding="utf-8") as file:
        left: dict[str, Any] = json.load(file)
    return left if left["version"] == _VERSION else {}


class UnfinishedStep:
    """Made before the adapter wraps `_maybe_log_save_evaluate`, since it reports no step."""

    def __init__(self, trainer: Any, undo: contextlib.ExitStack) -> None:
        self._trainer, self._undo = trainer, undo
        self._log_save_evaluate = trainer._maybe_log_save_evaluate
        self._load_rng_state = trainer._load_rng_state

    def finish(self, checkpoint: str, left: dict[str, Any], ignore_keys_for_eval: Any) -> None:
        """Collective, after `on_train_begin`. The Trainer then loads the random state that this leaves."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._load_rng_state(checkpoint)
        trainer.control.should_training_stop |= left["stops"]
        for flag in _FLAGS:
            setattr(trainer.control, flag, flag in left["flags"])
        trainer._globalstep_last_logged = step - 1  # so it logs this step's own loss
        self._carry_out(left, ignore_keys_for_eval)
        if left["ends_epoch"] or (left["flags"] and trainer.control.should_training_stop):
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._carry_out(left, ignore_keys_for_eval)
        trainer._globalstep_last_logged, trainer._total_loss_scalar = step, 0.0
        random_state = RandomState().take()

        def load(plain_load: Callable[[str], None], _: str) -> None:
            with tempfile.TemporaryDirectory() as folder:
                RandomState.save(random_state, folder, trainer.args.process_index, trainer.args.world_size)
                self._load_rng_state(folder)

        self._undo.enter_context(wrapped(trainer, "_load_rng_state", load))

    def _carry_out(self, left: dict[str, Any], ignore_keys_for_eval: Any) -> None:
        trainer, logged = self._trainer, left.get("logged", {})
        self._log_save_evaluate(
            torch.tensor(left["loss"], device=trainer.args.device),
            logged.get("grad_norm"),
            trainer.model_wrapped,
            None,
            int(trainer.state.epoch),
            ignore_keys_for_eval,
            time.time(),
            learning_rate=logged.get("learning_rate"),
        )

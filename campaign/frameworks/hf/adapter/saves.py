"""Has the Trainer write a checkpoint that the job has ordered, apart from those of the script."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .generations import save_generations
from .patches import do_nothing, replaced


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def write_checkpoint(trainer: Any, save_checkpoint: Callable[..., None], path: str) -> None:
    save_trainer(trainer, save_checkpoint, path)
    save_generations(trainer, path)


def save_trainer(trainer: Any, save_checkpoint: Callable[..., None], path: str) -> None:
    """It can always be resumed from. It is not pushed, rotated or taken for the best model."""
    folder = os.path.dirname(path)
    settings = {
        "output_dir": folder,
        "push_to_hub": False,
        "save_total_limit": None,
        "save_only_model": False,
        "save_on_each_node": False,
        # Under another strategy, the Trainer would look for the best checkpoint in this folder.
        "save_strategy": type(trainer.args.save_strategy)("no"),
    }
    methods = {"_get_output_dir": lambda trial=None: folder, "create_model_card": do_nothing}
    with replaced(trainer.args, **settings), replaced(trainer, **methods):
        save_checkpoint(trainer.model_wrapped, None)

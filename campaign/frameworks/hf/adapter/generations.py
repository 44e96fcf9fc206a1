"""The completions that TRL's GRPO and RLOO trainers sample once and then train on for several steps.

TRL leaves them out of its checkpoints, and samples again after a resume. An ordered save can fall on any
step, so it holds them, and the resumed run trains on just what the interrupted one would have.
"""

from __future__ import annotations

import os
from typing import Any

import torch

_VERSION = 1


def _buffers_generations(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in ("_buffered_inputs", "_step", "num_iterations"))


def _file(trainer: Any, checkpoint: str) -> str:
    """With another number of ranks, none of them finds its file, and all sample again."""
    return os.path.join(
        checkpoint, f"generations_{trainer.args.process_index}_of_{trainer.args.world_size}.pt"
    )


def save_generations(trainer: Any, checkpoint: str) -> None:
    if _buffers_generations(trainer):
        saved = {"version": _VERSION, "batches": trainer._buffered_inputs, "position": trainer._step}
        os.makedirs(checkpoint, exist_ok=True)
        torch.save(saved, _file(trainer, checkpoint))


def load_generations(trainer: Any, checkpoint: str) -> None:
    if _buffers_generations(trainer) and os.path.exists(file := _file(trainer, checkpoint)):
        saved = torch.load(file, map_location="cpu", weights_only=True)
        if saved["version"] == _VERSION and len(saved["batches"] or ()) == trainer.args.steps_per_generation:
            trainer._buffered_inputs = trainer._prepare_input(saved["batches"])
            trainer._step = saved["position"]


def skip_generations(trainer: Any) -> None:
    """Keep the position in step with the data, and have the next batch sampled anew."""
    if _buffers_generations(trainer):
        trainer._step += 1
        trainer._buffered_inputs = None

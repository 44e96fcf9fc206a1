"""The completions that TRL's GRPO and RLOO trainers sample once and then train on for several steps.

TRL leaves them out of its checkpoints, and samples again after a resume. An ordered save can fall on any
step, so it holds them, and the resumed run trains on just what the interrupted one would have.
"""

from __future__ import annotations

import io
import os
from typing import Any

import torch

_VERSION = 1


def _buffers_generations(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in ("_buffered_inputs", "_step", "num_iterations"))


def _file(trainer: Any, checkpoint: str, rank: int) -> str:
    """With another number of ranks, none of them finds its file, and all sample again."""
    return os.path.join(checkpoint, f"generations_{rank}_of_{trainer.args.world_size}.pt")


def _save(file: str, batches: Any, position: int) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    torch.save({"version": _VERSION, "batches": batches, "position": position}, file)


def save_generations(trainer: Any, checkpoint: str) -> None:
    if _buffers_generations(trainer):
        _save(_file(trainer, checkpoint, trainer.args.process_index), trainer._buffered_inputs, trainer._step)


class BufferedGenerations:
    """For a save on failure, which takes them in each step, and may write them on another rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._batches: Any = None
        self._packed = b""

    def take(self) -> dict[str, Any]:
        if not _buffers_generations(self._trainer):
            return {}
        if not self._packed or self._batches is not self._trainer._buffered_inputs:
            self._batches, file = self._trainer._buffered_inputs, io.BytesIO()
            torch.save(self._batches, file)
            self._packed = file.getvalue()
        return {"batches": self._packed, "position": self._trainer._step}

    def save(self, taken: dict[str, Any], checkpoint: str, rank: int) -> None:
        if taken:
            batches = torch.load(io.BytesIO(taken["batches"]), map_location="cpu", weights_only=True)
            _save(_file(self._trainer, checkpoint, rank), batches, taken["position"])


def load_generations(trainer: Any, checkpoint: str) -> None:
    file = _file(trainer, checkpoint, trainer.args.process_index)
    if _buffers_generations(trainer) and os.path.exists(file):
        saved = torch.load(file, map_location="cpu", weights_only=True)
        if saved["version"] == _VERSION and len(saved["batches"] or ()) == trainer.args.steps_per_generation:
            trainer._buffered_inputs = trainer._prepare_input(saved["batches"])
            trainer._step = saved["position"]


def skip_generations(trainer: Any) -> None:
    """Keep the position in step with the data, and have the next batch sampled anew."""
    if _buffers_generations(trainer):
        trainer._step += 1
        trainer._buffered_inputs = None

"""A rank's Trainer as of its last step's end, which it can write from another thread with no collective.

Weights and optimizer tensors are read where they lie, since only an update changes them. All else may change
early in the next step, so it is copied. `node/trainer/failure_writer.py` describes the methods.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_callback import ExportableState

from .buckets import save_buckets
from .generations import BufferedGenerations
from .random_state import RandomState
from .saves import checkpoint_name
from .stand_in import SavedState, write_as_first_rank
from .unfinished_step import save_unfinished_step
from .weights import has_weights

if TYPE_CHECKING:
    from campaign.node.trainer.ddp_buckets import GradientBuckets

Values = dict[str, Any]

_NOT_COPIED = ("log_history", "stateful_callbacks", "is_local_process_zero", "is_world_process_zero")
_SCALARS = (bool, int, float, str, type(None))


class TrainerReplica:
    """Each value has a name of its own, so that one which the ranks share is not mixed with their own."""

    checkpoint_name = staticmethod(checkpoint_name)

    def __init__(self, trainer: Any, buckets: GradientBuckets) -> None:
        self.buckets = buckets
        self.losses: list[torch.Tensor] = []  # of the last step's batches
        self.left: Values = {}  # what that step has still to do
        self._trainer, self._rank, self._size = trainer, trainer.args.process_index, trainer.args.world_size
        self._random, self._generations = RandomState(), BufferedGenerations(trainer)
        self._fields = [each.name for each in dataclasses.fields(trainer.state)]
        model = trainer.model
        self.weights = {
            name: weight
            for name, weight in model.named_parameters()
            if weight.requires_grad or _is_saved(model, name)
        }
        stored = model.state_dict() if self._rank == 0 else {}  # the Trainer saves only rank 0's buffers
        self._buffers = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in model.named_buffers(remove_duplicate=False)
            if name in stored and _is_saved(model, name)
        }
        self._first_ranks_left: Values = {}

    def own_state(self) -> Values:
        trainer, state, scaler = self._trainer, self._trainer.state, self._trainer.accelerator.scaler
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        exported = (each for each in callbacks if isinstance(each, ExportableState))
        values = {
            "loss": float(sum(self.losses)),
            "flos": trainer.current_flos,
            "left": self.left,
            "logged": len(state.log_history),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "groups": [
                {key: value for key, value in group.items() if key != "params"}
                for group in trainer.optimizer.param_groups
            ],
            **{f"state.{name}": getattr(state, name) for name in self._fields if name not in _NOT_COPIED},
            **{f"callback.{at}": (type(each).__name__, each.state()) for at, each in enumerate(exported)},
            **{f"random.{name}": each for name, each in self._random.take().items()},
            **{f"generations.{name}": each for name, each in self._generations.take().items()},
            **{f"buffer.{name}": getattr(*place).detach() for name, place in self._buffers.items()},
        }
        if self._rank == 0:  # a subclass may save these too, as GRPO does its entropy coefficient
            values["attributes"] = {
                name: each for name, each in vars(trainer).items() if type(each) in _SCALARS
            }
        return values

    def check(self) -> None:
        now = dict(self._trainer.model.named_parameters())
        is_new = any(weight.requires_grad and name not in self.weights for name, weight in now.items())
        if is_new or any(now.get(name) is not weight for name, weight in self.weights.items()):
            raise RuntimeError("the model has other parameters than it had")

    def write(self, path: str, states: dict[int, Values]) -> tuple[str, Any]:
        with torch.no_grad():
            digest = self._digest()
            if 0 in states:
                self._first_ranks_left = states[0]["left"]
                write_as_first_rank(self._trainer, self._saved(states[0], states[self._rank]), path)
            for rank, values in states.items():
                RandomState.save(_section(values, "random."), path, rank, self._size)
                self._generations.save(_section(values, "generations."), path, rank)
        return digest, {name: sum(values[name] for values in states.values()) for name in ("loss", "flos")}

    def complete(self, path: str, notes: list[Any]) -> None:
        """Adds up what the Trainer would have gathered."""
        ranks = range(self._size)
        needed = [RandomState.file(path, rank, self._size) for rank in ranks]
        needed += [os.path.join(path, name) for name in ("optimizer.pt", "scheduler.pt")]
        missing = [os.path.basename(file) for file in needed if not os.path.exists(file)]
        if missing or not has_weights(path):
            raise RuntimeError(f"the Trainer has written no {missing[0] if missing else 'weights'}")
        save_buckets(self.buckets, path)
        save_unfinished_step(path, self._first_ranks_left, sum(note["loss"] for note in notes) / self._size)
        with open(os.path.join(path, "trainer_state.json"), encoding="utf-8") as file:
            state = json.load(file)
        state["total_flos"] += sum(note["flos"] for note in notes)
        with open(file.name, "w", encoding="utf-8") as file:
            file.write(json.dumps(state, indent=2, sort_keys=True) + "\n")

    def _saved(self, first: Values, own: Values) -> SavedState:
        """The log's history only grows, and all ranks have it, so it need not travel."""
        buffers = _section(first, "buffer.")
        for name, buffer in buffers.items():
            if buffer.is_floating_point() and buffer.float().isnan().any():  # a mask may hold infinities
                raise RuntimeError(f"{name} holds NaN")
        callbacks: dict[str, list[Any]] = {}
        for _, (name, state) in sorted(_section(first, "callback.").items(), key=lambda each: int(each[0])):
            callbacks.setdefault(name, []).append(state)
        fields = _section(first, "state.") | {
            "log_history": self._trainer.state.log_history[: own["logged"]],
            "stateful_callbacks": {name: each if each[1:] else each[0] for name, each in callbacks.items()},
        }
        return SavedState(
            fields, buffers, first["groups"], first["scheduler"], first["scaler"], first["attributes"]
        )

    def _digest(self) -> str:
        """One tensor at a time, so that a host needs no room for a copy of them all."""
        digest, optimizer_state = hashlib.sha256(), self._trainer.optimizer.state_dict()["state"]
        learned = (*self.weights.items(), *_tensors_in(optimizer_state, "the optimizer's state"))
        for name, tensor in learned:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            if (
                copy.is_floating_point()
                and not (copy if copy.itemsize > 1 else copy.float()).isfinite().all()
            ):
                raise RuntimeError(f"{name} holds NaN or infinity")
            digest.update(copy.view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _is_saved(model: Any, name: str) -> bool:
    """Under PEFT, a checkpoint holds only the adapters."""
    adapters = getattr(model, "peft_config", None)
    return not adapters or not adapters.keys().isdisjoint(name.split("."))


def _section(values: Values, prefix: str) -> Values:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _tensors_in(value[key], name)
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _tensors_in(each, name)

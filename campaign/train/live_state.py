"""A trainer's state as of its last step's end, readable from another thread and with no collective."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from campaign.node.trainer.rank_states import Parts
from campaign.node.trainer.stable_pickle import pickled
from campaign.node.trainer.weight_watch import WeightWatch
from campaign.train import optimizers
from campaign.train.errors import CheckpointFailed
from campaign.train.pieces import Piece, local_part, pieces_of
from campaign.train.state import MODEL, TrainingState, plain_name, random_state


class LiveState:
    """Weights and optimizer tensors are read where they lie, since only an update changes them.

    All else may change early in the next step, so it is copied as `Parts`. `obstacle` says why this model
    cannot be read in that way, if it cannot.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self.obstacle: str | None = None
        weights, others = state.model_state()
        self._keys = list(weights)
        for prefix, module in state.bare.named_modules(remove_duplicate=False):
            for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
                if _is_same_memory(parameter, weights.get(key := MODEL + plain_name(name))):
                    self._parameters[key] = parameter
            for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
                if _is_same_memory(buffer, weights.get(key := MODEL + plain_name(name))):
                    self._buffers[key] = module, name.rpartition(".")[2]
        self._names = state.parameter_names()
        self._watch = WeightWatch(self._parameters.values())
        known = {*self._parameters, *self._buffers}
        if odd := [*others, *(key for key in weights if key not in known)]:
            self.obstacle = f"{odd[0]} is neither a parameter nor a buffer"
        elif not state.optimizers:
            self.obstacle = "there is no optimizer"
        elif not all(hasattr(each, "_optimizer_step_pre_hooks") for each in self.stepping):
            self.obstacle = "an optimizer takes no hooks"

    @property
    def stepping(self) -> list[Any]:
        """The optimizers, without wrappers such as Accelerate's, which take no hooks."""
        return [
            each if hasattr(each, "_optimizer_step_pre_hooks") else getattr(each, "optimizer", each)
            for each in self._state.optimizers
        ]

    def digests(self) -> tuple[str, str]:
        """Of what the ranks train, and of the pieces of it that this one holds."""
        trained = [
            [self._names.get(parameter) for group in each.param_groups for parameter in group["params"]]
            for each in self._state.optimizers
        ]
        whole, pieces = (self._keys, trained), pieces_of(self._parameters)
        return _digest(whole), _digest(pieces)

    @property
    def device(self) -> torch.device:
        return next((local_part(each).device for each in self._parameters.values()), torch.device("cpu"))

    def parts(self, at_end: bool, with_buffers: bool) -> Parts:
        """On the training thread."""
        values = {f"random.{name}": each for name, each in random_state().items()}
        values |= {f"extra.{name}": each for name, each in self._state.extras().items()}
        values["groups"] = [
            [{key: value for key, value in group.items() if key != "params"} for group in each.param_groups]
            for each in self._state.optimizers
        ]
        if with_buffers:
            buffers = {key: getattr(module, name) for key, (module, name) in self._buffers.items()}
            for piece in pieces_of(buffers):
                values[f"buffer.{piece.key}"] = piece, local_part(buffers[piece.key]).detach()
        self._watch.take(at_end)
        return {name: pickled(value) for name, value in values.items()}

    def check_unchanged(self) -> None:
        self._watch.check()
        if set(self._state.parameter_names().values()) != set(self._names.values()):
            raise CheckpointFailed("the model has other parameters than it had")

    def learned(self) -> tuple[dict[str, Tensor], list[optimizers.OptimizerOutline]]:
        """The live weights and optimizer tensors, and the optimizers' outlines."""
        tensors = dict(self._parameters)
        outlines = [
            optimizers.split(each, index, self._names, tensors)
            for index, each in enumerate(self._state.optimizers)
        ]
        return tensors, outlines

    def own_tensor(self, parts: Parts, outlines: list[optimizers.OptimizerOutline]) -> Tensor:
        """What `TrainingState.capture` would have packed on the rank whose parts these are."""
        as_they_were = [
            outline | {"groups": _with_members(groups, outline["groups"])}
            for outline, groups in zip(outlines, pickle.loads(parts["groups"]), strict=True)
        ]
        random, extras = _section(parts, "random."), _section(parts, "extra.")
        return self._state.pack(self._keys, {}, as_they_were, random, extras)


def buffers_in(parts: Parts) -> list[tuple[Piece, Tensor]]:
    return list(_section(parts, "buffer.").values())


def _with_members(groups: list[dict[str, Any]], named: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [group | {"params": each["params"]} for group, each in zip(groups, named, strict=True)]


def _section(parts: Mapping[str, bytes], prefix: str) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): pickle.loads(part)
        for name, part in parts.items()
        if name.startswith(prefix)
    }


def _is_same_memory(live: Tensor, saved: Tensor | None) -> bool:
    """A hook may make a state dict of copies, or of other shapes."""
    if saved is None or saved.shape != live.shape or saved.dtype != live.dtype:
        return False
    return local_part(saved).data_ptr() == local_part(live).data_ptr()


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())

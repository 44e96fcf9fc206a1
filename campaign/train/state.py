"""A trainer's state as flat, named tensors, and back."""

import contextlib
import io
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from campaign.base.errors import BadInput
from campaign.node.trainer.ddp_buckets import GradientBuckets
from campaign.train import optimizers
from campaign.train.errors import CheckpointMismatch
from campaign.train.pieces import Shape, local_part

MODEL = "model."
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_PADDING = 1 << 10
_MOST_PADDING = 32 << 10  # a zip archive's end is looked for in the last 64 KiB


def rank_key(rank: int) -> str:
    """Each rank needs a key of its own: DCP keeps one copy of whatever shares a name."""
    return f"rank.{rank}"


@dataclass(frozen=True)
class CapturedState:
    tensors: dict[str, Tensor]  # still the live ones
    learned: frozenset[str]  # parameters and optimizer state; buffers may be infinite, or differ by rank


class TrainingState:
    """Turns a model, its optimizers and the user's extras into tensors that DCP can save, and restores them.

    All that is not a weight or an optimizer tensor is pickled into one byte tensor for each rank.
    """

    def __init__(
        self, model: nn.Module, optimizer_list: Sequence[Optimizer], extras: Mapping[str, Any]
    ) -> None:
        for name, extra in extras.items():
            if not isinstance(extra, Stateful | dict):
                raise BadInput(f"state[{name!r}] must be a dict, or have state_dict() and load_state_dict()")
            if isinstance(extra, nn.Module | Optimizer):
                raise BadInput(
                    f"state[{name!r}] would be saved whole by every rank: "
                    "pass several models as an nn.ModuleDict and several optimizers as a list"
                )
        self._model, self.optimizers, self._extras = model, optimizer_list, extras
        self.buckets = GradientBuckets(model)
        self._packed_size = 0

    @property
    def local_weight_bytes(self) -> int:
        return sum(local_part(parameter).nbytes for parameter in self._model.parameters())

    def capture(self, rank: int) -> CapturedState:
        weights, others = self.model_state()
        names = self.parameter_names()
        moments: dict[str, Tensor] = {}
        outlines = [
            optimizers.split(each, index, names, moments) for index, each in enumerate(self.optimizers)
        ]
        self.buckets.capture()
        own = self.pack(list(weights), others, outlines, random_state(), self.extras())
        parameters = (
            MODEL + plain_name(name) for name, _ in self.bare.named_parameters(remove_duplicate=False)
        )
        return CapturedState(weights | moments | {rank_key(rank): own}, frozenset((*parameters, *moments)))

    def extras(self) -> dict[str, Any]:
        return {
            name: extra.state_dict() if hasattr(extra, "state_dict") else dict(extra)
            for name, extra in self._extras.items()
        }

    def targets(self, own: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        """The tensors to load into, once it is clear that the checkpoint fits."""
        weights, _ = self.model_state()
        check_fit(weights, shapes)
        if unused := sorted(set(own["weights"]) - set(weights)):
            raise CheckpointMismatch(f"it holds {unused[0]}, which this model lacks")
        if missing := sorted(set(self._extras) - set(own["extras"])):
            raise CheckpointMismatch(f"it has no state named {missing[0]!r}")
        if self.optimizers and len(self.optimizers) != len(own["optimizers"]):
            raise CheckpointMismatch(
                f"it has {len(own['optimizers'])} optimizers, not {len(self.optimizers)}"
            )
        names = self.parameter_names()
        for index, optimizer in enumerate(self.optimizers):
            weights |= optimizers.allocate(optimizer, index, names, own["optimizers"][index])
        check_fit(weights, shapes)
        return weights

    def restore(self, own: Mapping[str, Any], loaded: Mapping[str, Tensor], *, same_rank: bool) -> None:
        weights = {key.removeprefix(MODEL): value for key, value in loaded.items() if key.startswith(MODEL)}
        if weights:
            set_model_state_dict(self._model, weights | own["model"])
        names = self.parameter_names()
        for index, optimizer in enumerate(self.optimizers):
            optimizers.join(optimizer, index, names, own["optimizers"][index], loaded)
        for name, extra in self._extras.items():
            if isinstance(extra, Stateful):
                extra.load_state_dict(own["extras"][name])
            else:
                extra.update(own["extras"][name])
        if same_rank:  # a rank that did not exist keeps its own seed, rather than mirror another
            _restore_random(own["random"])

    @property
    def bare(self) -> nn.Module:
        model = getattr(self._model, "_orig_mod", self._model)
        return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model

    def model_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        weights, others = {}, {}
        empty = next(itertools.chain(self._model.parameters(), self._model.buffers()), None) is None
        for name, value in ({} if empty else get_model_state_dict(self._model)).items():
            if not isinstance(value, Tensor):
                others[name] = value
            elif type(value) in (Tensor, nn.Parameter) or isinstance(value, DTensor):
                weights[MODEL + name] = value
            else:
                raise BadInput(f"{name} is a {type(value).__name__}; only tensors and DTensors can be saved")
        return weights, others

    def pack(
        self,
        weights: list[str],
        others: dict[str, Any],
        outlines: list[dict[str, Any]],
        random: dict[str, Any],
        extras: dict[str, Any],
    ) -> Tensor:
        """A rank's own state. Padded to the last size if that is near, so that the metadata can stay."""
        own = {
            "weights": weights,
            "model": others,
            "optimizers": outlines,
            "buckets": self.buckets.orders,
            "random": random,
            "extras": extras,
        }
        buffer = io.BytesIO()
        torch.save(own, buffer)
        if not 0 <= self._packed_size - buffer.tell() <= _MOST_PADDING:
            self._packed_size = buffer.tell() + _PADDING
        return torch.frombuffer(
            bytearray(buffer.getbuffer()).ljust(self._packed_size, b"\0"), dtype=torch.uint8
        )

    def parameter_names(self) -> dict[Tensor, str]:
        return {parameter: plain_name(name) for name, parameter in self.bare.named_parameters()}


def check_fit(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> None:
    for key, tensor in tensors.items():
        if key not in shapes:
            raise CheckpointMismatch(f"it has no {key}, which this model needs")
        if shapes[key] != tensor.shape:
            raise CheckpointMismatch(f"its {key} has shape {list(shapes[key])}, not {list(tensor.shape)}")


def unpack(packed: Tensor) -> dict[str, Any]:
    own: dict[str, Any] = torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=False)
    return own


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _accelerator_in_use() -> Any:
    """The module of the accelerator, such as `torch.cuda`, unless asking it would start it."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return module if module and getattr(module, "is_initialized", module.is_available)() else None


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    state = random_state()
    yield
    _restore_random(state)


def random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if module := _accelerator_in_use():
        state[module.__name__] = module.get_rng_state()
    return state


def _restore_random(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if (module := _accelerator_in_use()) and module.__name__ in state:
        module.set_rng_state(state[module.__name__])

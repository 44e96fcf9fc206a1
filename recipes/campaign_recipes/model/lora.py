"""LoRA through PEFT, on a model that is still to be sharded."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.spec.problems import advice
from campaign_recipes.catalog import Lora

# Not at the top of the folder, where transformers would apply it to the merged weights once more.
CONFIG = "adapter/adapter_config.json"
WEIGHTS = "adapter/adapter_model.safetensors"


@dataclass(frozen=True)
class LoraLayers:
    """The layers that have an adapter: matrices A and B, which add B A * alpha / rank to the weight."""

    names: list[str]
    rank: int
    alpha: float
    dropout: float
    transposed: bool  # the layers store their weights as GPT-2's do
    base: str | None  # the model that the adapter is for

    @classmethod
    def choose(cls, model: Any, blocks: list[nn.Module], wanted: Lora, base: Path | None) -> "LoraLayers":
        """PEFT itself passes over a name that matches nothing, as long as another matches."""
        inside = {module for block in blocks for module in block.modules()}
        linear = {
            name: module
            for name, module in model.named_modules()
            if module in inside and type(module) in (nn.Linear, Conv1D)
        }
        names = [] if wanted.target_modules else list(linear)
        for target in wanted.target_modules:
            if not (found := [name for name in linear if f".{name}".endswith(f".{target}")]):
                known = sorted({name.rpartition(".")[2] for name in linear})
                raise BadInput(
                    f"lora.target_modules: the model's layers have no linear {target}{advice(target, known)}"
                )
            names += found
        transposed = any(isinstance(linear[name], Conv1D) for name in names)
        alpha = wanted.alpha or 2 * wanted.rank
        return cls(
            sorted(set(names)), wanted.rank, alpha, wanted.dropout, transposed, str(base) if base else None
        )

    @classmethod
    def stored_in(cls, folder: Path) -> "LoraLayers | None":
        if not (folder / CONFIG).is_file():
            return None
        keys = json.loads(read_text(folder / CONFIG))
        return cls(*(keys[name] for name in _PEFT_KEYS))

    def config_file(self) -> dict[str, bytes]:
        keys = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | self._peft_keys()
        return {CONFIG: json.dumps(keys, indent=1).encode()}

    def inject(self, model: Any) -> None:
        """Add the adapters to a skeleton, and freeze all else."""
        try:
            import peft  # late, as it takes seconds
        except ImportError as error:
            raise BadInput(f"lora needs PEFT, which the `train` extra installs: {error}") from None
        peft.inject_adapter_in_model(peft.LoraConfig(**self._peft_keys()), model)
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        if odd := trained ^ {key for name in self.names for key in matrix_keys(name)}:
            raise BadInput(f"PEFT adapts {min(odd)} in a way of its own: leave it out of lora.target_modules")

    def first_weights(self, weights: Mapping[str, Tensor], seed: int) -> Iterator[tuple[str, Tensor]]:
        """Drawn as PEFT draws them, but the same on every rank. B is zero, so the model starts unchanged."""
        generator = torch.Generator().manual_seed(seed)
        for a, b in map(matrix_keys, self.names):
            yield (
                a,
                nn.init.kaiming_uniform_(torch.empty(weights[a].shape), math.sqrt(5), generator=generator),
            )
            yield b, torch.zeros(weights[b].shape)

    def change(self, a: Tensor, b: Tensor) -> Tensor:
        """What an adapter adds to its layer's weight."""
        change = b @ a * (self.alpha / self.rank)
        return change.T if self.transposed else change

    def _peft_keys(self) -> dict[str, Any]:
        return dict(zip(_PEFT_KEYS, vars(self).values(), strict=True))


_PEFT_KEYS = (
    "target_modules",
    "r",
    "lora_alpha",
    "lora_dropout",
    "fan_in_fan_out",
    "base_model_name_or_path",
)


def matrix_keys(layer: str) -> tuple[str, str]:
    """The names of A and B in the model's state dict."""
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def exported_key(key: str) -> str:
    """A matrix's name in PEFT's file."""
    return "base_model.model." + key.replace(".default.", ".")


def base_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the model itself, under the names that they have without adapters."""
    suffix = matrix_keys("")[0]
    layers = {key.removesuffix(suffix) for key in weights if key.endswith(suffix)}
    matrices = {key for layer in layers for key in matrix_keys(layer)}
    return {
        key.replace(".base_layer.", ".") if key.partition(".base_layer.")[0] in layers else key: tensor
        for key, tensor in weights.items()
        if key not in matrices
    }


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """The starting model. PEFT's own switch changes `requires_grad`, which FSDP reads only once."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)

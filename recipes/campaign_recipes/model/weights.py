"""Fills a sharded model from a folder, each rank reading only its own slices."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from campaign.base.errors import BadInput
from campaign.train import CheckpointUnreadable
from campaign.train.ranks import Ranks
from campaign.train.reader import Reader
from campaign.train.store import METADATA
from campaign_recipes.model.lora import LoraLayers, base_weights, matrix_keys

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def own_weights(model: Any) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    state = model.state_dict()
    aliases = (
        dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    )
    return {name: tensor for name, tensor in state.items() if name not in aliases}


def load(model: Any, folder: Path, ranks: Ranks) -> None:
    targets = base_weights(own_weights(model))
    try:
        if (folder / METADATA).exists():
            _load_checkpoint(targets, folder, ranks)
        else:
            ranks.each(lambda: _load_hugging_face(targets, model.base_model_prefix, folder))
    except (CheckpointUnreadable, SafetensorError) as error:
        # Not CheckpointUnreadable, which would have the stage fall back among its own checkpoints.
        raise BadInput(f"the model input {folder} is damaged: {error}") from None


@torch.no_grad()
def start_adapters(model: Any, adapters: LoraLayers, seed: int) -> None:
    targets = own_weights(model)
    for key, first in adapters.first_weights(targets, seed):
        _fill(targets[key], first)


@torch.no_grad()
def _load_checkpoint(targets: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """The adapters of a LoRA stage's checkpoint are merged into the weights."""
    adapters = ranks.first(lambda: LoraLayers.stored_in(folder))
    if adapters is None:
        Reader(folder, ranks).load_weights(targets)
        return
    stored = dict(targets)
    for name in adapters.names:
        for key in {f"{name}.weight", f"{name}.bias"} & targets.keys():
            stored[key.replace(name, f"{name}.base_layer")] = stored.pop(key)
        weight, (a, b) = targets[f"{name}.weight"], matrix_keys(name)
        rows, columns = reversed(weight.shape) if adapters.transposed else weight.shape
        stored[a] = torch.empty(adapters.rank, columns, device=weight.device)
        stored[b] = torch.empty(rows, adapters.rank, device=weight.device)
    Reader(folder, ranks).load_weights(dict(sorted(stored.items())))
    for name in adapters.names:
        local, window = _own_part(targets[f"{name}.weight"])
        if local.numel():
            local += adapters.change(*(stored[key] for key in matrix_keys(name)))[window]


def _own_part(target: Tensor) -> tuple[Tensor, Any]:
    """What this rank holds of a tensor, and where that lies in the whole."""
    if not isinstance(target, DTensor):
        return target, ...
    (chunk,) = target.__create_chunk_list__()  # type: ignore[no-untyped-call]
    window = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return target.to_local(), window


def _fill(target: Tensor, source: Any) -> None:
    local, window = _own_part(target)
    if local.numel():
        local.copy_(source[window])


@torch.no_grad()
def _load_hugging_face(targets: Mapping[str, Tensor], prefix: str, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        stored: dict[str, Any] = {}
        for path in _safetensors(folder):
            file: Any = stack.enter_context(safe_open(path, "pt"))
            stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        sources: dict[str, Any] = {
            name: stored.get(name, stored.get(name.removeprefix(f"{prefix}."))) for name in targets
        }
        if any(
            source is None or source.get_shape() != list(targets[name].shape)
            for name, source in sources.items()
        ):
            sources = _converted(folder)
        for name, target in targets.items():
            _fill(target, sources[name])


def _safetensors(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        return sorted(
            {folder / name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
        )
    if not any(folder.glob("pytorch_model*.bin")):
        raise BadInput(
            f"{folder} holds no weights; to train a new model, give pretrain the folder as `config`"
        )
    return []


def _converted(folder: Path) -> dict[str, Any]:
    """Weights that transformers has to rename or fuse as it loads. Every rank then holds the whole model."""
    open_model: Any = AutoModelForCausalLM.from_pretrained
    whole, report = open_model(folder, dtype="auto", output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return dict(whole.state_dict())

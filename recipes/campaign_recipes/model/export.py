"""Writes a sharded model as a Hugging Face folder."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train.ranks import Ranks
from campaign_recipes.model import lora
from campaign_recipes.model.policy import Policy
from campaign_recipes.model.source import ModelSource
from campaign_recipes.model.weights import INDEX, WEIGHTS, own_weights

FILE_BYTES = 4 << 30


@torch.no_grad()
def export(policy: Policy, source: ModelSource, folder: Path, dtype: torch.dtype, ranks: Ranks) -> None:
    """Tensors are gathered one at a time and files are spread over the ranks, so none holds over a file.

    LoRA adapters are merged into the weights, and also written apart, as PEFT stores them.
    """
    model, adapters = policy.model, policy.adapters
    state = own_weights(model)
    weights = lora.base_weights(state)
    pairs = {f"{name}.weight": lora.matrix_keys(name) for name in (adapters.names if adapters else ())}
    matrices = {lora.exported_key(key): key for pair in pairs.values() for key in pair}

    def gathered(key: str) -> Tensor:
        if key in matrices:
            return _whole(state[matrices[key]])
        if adapters and key in pairs:
            return _whole(weights[key]) + adapters.change(*(_whole(state[each]) for each in pairs[key]))
        return _whole(weights[key])

    files = _assign(weights, dtype)
    ranks.first(lambda: folder.mkdir(parents=True, exist_ok=True))
    if adapters:
        _write_round({lora.WEIGHTS: list(matrices)}, gathered, folder, dtype, ranks)
    names = list(files)
    for start in range(0, len(names), ranks.size):
        batch = {file: files[file] for file in names[start : start + ranks.size]}
        _write_round(batch, gathered, folder, dtype, ranks)

    config = deepcopy(source.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]

    def describe() -> None:
        if len(files) > 1:
            size = sum(tensor.numel() * dtype.itemsize for tensor in weights.values())
            places = {key: file for file, keys in files.items() for key in keys}
            (folder / INDEX).write_text(
                json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=1)
            )
        small = dataclasses.replace(source, config=config).files()
        for name, content in (small | (adapters.config_file() if adapters else {})).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    ranks.first(describe)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _assign(weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    used = 0
    for key, tensor in weights.items():
        size = tensor.numel() * dtype.itemsize
        if used and used + size > FILE_BYTES:
            groups.append([])
            used = 0
        groups[-1].append(key)
        used += size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{at:05d}-of-{len(groups):05d}.safetensors": keys for at, keys in enumerate(groups, 1)}


def _write_round(
    files: Mapping[str, list[str]],
    gathered: Callable[[str], Tensor],
    folder: Path,
    dtype: torch.dtype,
    ranks: Ranks,
) -> None:
    mine: dict[str, dict[str, Tensor]] = {}
    for turn, (file, keys) in enumerate(files.items()):
        for key in keys:
            whole = gathered(key)
            if turn * ranks.size // len(files) == ranks.rank:
                kept = whole.to("cpu", dtype if whole.is_floating_point() else whole.dtype)
                mine.setdefault(file, {})[key] = kept.contiguous()

    def write() -> None:
        for file, tensors in mine.items():
            (folder / file).parent.mkdir(exist_ok=True)
            save_file(tensors, folder / file, metadata={"format": "pt"})
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner

    ranks.each(write)

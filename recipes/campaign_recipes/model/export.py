"""Writes a sharded model as a Hugging Face folder."""

import dataclasses
import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train.ranks import Ranks
from campaign_recipes.model.source import ModelSource
from campaign_recipes.model.weights import INDEX, WEIGHTS, own_weights

FILE_BYTES = 4 << 30


@torch.no_grad()
def export(model: Any, source: ModelSource, folder: Path, dtype: torch.dtype, ranks: Ranks) -> None:
    """Tensors are gathered one at a time and files are spread over the ranks, so none holds over a file."""
    weights = own_weights(model)
    files = _assign(weights, dtype)
    ranks.first(lambda: folder.mkdir(parents=True, exist_ok=True))
    names = list(files)
    for start in range(0, len(names), ranks.size):
        batch = names[start : start + ranks.size]
        writers = {file: turn * ranks.size // len(batch) for turn, file in enumerate(batch)}
        _write_round(
            {file: {key: weights[key] for key in files[file]} for file in batch},
            writers,
            folder,
            dtype,
            ranks,
        )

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
        for name, content in dataclasses.replace(source, config=config).files().items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    ranks.first(describe)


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
    files: Mapping[str, Mapping[str, Tensor]],
    writers: Mapping[str, int],
    folder: Path,
    dtype: torch.dtype,
    ranks: Ranks,
) -> None:
    mine: dict[str, dict[str, Tensor]] = {}
    for file, tensors in files.items():
        for key, tensor in tensors.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if writers[file] == ranks.rank:
                kept = whole.to("cpu", dtype if whole.is_floating_point() else whole.dtype)
                mine.setdefault(file, {})[key] = kept.contiguous()

    def write() -> None:
        for file, tensors in mine.items():
            save_file(tensors, folder / file, metadata={"format": "pt"})
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner

    ranks.each(write)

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
    targets = own_weights(model)
    try:
        if (folder / METADATA).exists():
            Reader(folder, ranks).load_weights(targets)
        else:
            ranks.each(lambda: _load_hugging_face(targets, model.base_model_prefix, folder))
    except (CheckpointUnreadable, SafetensorError) as error:
        # Not CheckpointUnreadable, which would have the stage fall back among its own checkpoints.
        raise BadInput(f"the model input {folder} is damaged: {error}") from None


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
            if isinstance(target, DTensor):
                (chunk,) = target.__create_chunk_list__()  # type: ignore[no-untyped-call]
                if (local := target.to_local()).numel():
                    window = tuple(
                        slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)
                    )
                    local.copy_(sources[name][window])
            else:
                target.copy_(sources[name][...])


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

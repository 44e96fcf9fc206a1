"""Loads only the weights of a checkpoint or an export, with which a branch starts.

It raises where they do not fit the model, since the branch would otherwise train from other weights than its
lineage names.
"""

from __future__ import annotations

import glob
import os
from typing import Any

import torch
from safetensors.torch import load_file

_WHOLE_MODEL = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")


class WeightsDoNotFit(RuntimeError):
    def __init__(self, folder: str, why: str) -> None:
        super().__init__(f"The model cannot start from the weights in {folder}: {why}.")


def _files(folder: str, *patterns: str) -> list[str]:
    found = (sorted(glob.glob(os.path.join(glob.escape(folder), pattern))) for pattern in patterns)
    return next((files for files in found if files), [])


def was_loaded_from(model: Any, folder: str) -> bool:
    """Whether the script has loaded them itself, with `from_pretrained`."""
    source = getattr(getattr(model, "config", None), "name_or_path", None)
    return bool(source) and os.path.realpath(str(source)) == os.path.realpath(folder)


def has_weights(folder: str) -> bool:
    """PEFT puts an adapter that is not named `default` in a folder of its own."""
    return bool(_files(folder, *_WHOLE_MODEL, "adapter_model.*", "*/adapter_model.*"))


def has_only_fsdp_shards(folder: str) -> bool:
    """The Trainer can load those, once it has wrapped the model."""
    return bool(_files(folder, "pytorch_model_fsdp*")) and not _files(
        folder, *_WHOLE_MODEL, "adapter_model.*"
    )


def load_weights(model: Any, folder: str) -> None:
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise WeightsDoNotFit(folder, "ZeRO-3 has split the model, so the script must load them itself")
    if _files(folder, "adapter_model.*"):
        _load_peft_adapter(model, folder)
    elif hasattr(model, "peft_config"):
        # Its checkpoints would not hold the frozen weights, so a resume would lose them.
        raise WeightsDoNotFit(
            folder, "it trains a PEFT adapter, so the script must load them as its base model"
        )
    else:
        _load_whole_model(model, folder)


def _load_peft_adapter(model: Any, folder: str) -> None:
    if not hasattr(model, "peft_config"):
        raise WeightsDoNotFit(folder, "they are a PEFT adapter's, and the model has no adapter")
    from peft import load_peft_weights, set_peft_model_state_dict

    name = model.active_adapters
    name = (name() if callable(name) else name)[0]
    result: Any = set_peft_model_state_dict(model, load_peft_weights(folder, device="cpu"), adapter_name=name)
    if result.unexpected_keys:
        raise WeightsDoNotFit(folder, f"the model has no {result.unexpected_keys[0]}")


def _load_whole_model(model: Any, folder: str) -> None:
    files = _files(folder, *_WHOLE_MODEL)
    if not files:
        raise WeightsDoNotFit(folder, "there is no model.safetensors or pytorch_model.bin")
    saved: set[str] = set()
    unused: list[str] = []
    for file in files:
        is_pickle = file.endswith(".bin")
        weights = torch.load(file, map_location="cpu", weights_only=True) if is_pickle else load_file(file)
        saved.update(weights)
        unused += model.load_state_dict(weights, strict=False).unexpected_keys
    # Tied weights are saved under one of their names.
    loaded = {id(weight) for name, weight in model.named_parameters(remove_duplicate=False) if name in saved}
    missing = [name for name, weight in model.named_parameters() if id(weight) not in loaded]
    if (unused or missing) and not load_renamed_weights(model, folder):
        raise WeightsDoNotFit(
            folder, f"the model has no {unused[0]}" if unused else f"they lack {missing[0]}"
        )


def load_renamed_weights(model: Any, folder: str) -> bool:
    """Some models, such as mixtures of experts, are saved under other names than they have in memory.

    Only `from_pretrained` translates them. Returns whether they are just those that the model needs.
    """
    if not hasattr(model, "from_pretrained") or not _files(folder, "config.json"):
        return False
    with torch.random.fork_rng(devices=[]):
        copy, found = type(model).from_pretrained(
            folder, config=model.config, dtype=model.dtype, output_loading_info=True
        )
    if found["missing_keys"] or found["unexpected_keys"]:
        return False
    model.load_state_dict(copy.state_dict(), strict=False)
    return True

"""The state of every random generator that shuffles batches or drops activations, as text.

Text keeps a checkpoint loadable with `weights_only=True`.
"""

from __future__ import annotations

import base64
import json
import random
import sys
from typing import Any

import torch


def capture(device: torch.device, loaders: list[Any]) -> str:
    numpy, module = sys.modules.get("numpy"), _device_module(device)
    state = {
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(legacy=False),
        "torch": _text(torch.get_rng_state()),
        "device": module and _text(module.get_rng_state(device)),
        "loaders": [_text(generator.get_state()) for generator in _generators(loaders)],
    }
    return json.dumps(state, default=lambda array: array.tolist())


def restore(text: str, device: torch.device, loaders: list[Any]) -> None:
    state, numpy, module = json.loads(text), sys.modules.get("numpy"), _device_module(device)
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if numpy and state["numpy"]:
        numpy.random.set_state(state["numpy"])
    torch.set_rng_state(_tensor(state["torch"]))
    if module and state["device"]:
        module.set_rng_state(_tensor(state["device"]), device)
    for generator, saved in zip(_generators(loaders), state["loaders"]):
        generator.set_state(_tensor(saved))


def _device_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


def _generators(loaders: list[Any]) -> list[torch.Generator]:
    """Those that a script has given to its loaders or their samplers."""
    holders = []
    for loader in loaders:
        batch_sampler = getattr(loader, "batch_sampler", None)
        holders += [loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
    found = {id(each): each for each in (getattr(holder, "generator", None) for holder in holders)}
    return [each for each in found.values() if isinstance(each, torch.Generator)]


def _text(state: torch.Tensor) -> str:
    return base64.b64encode(bytes(state.tolist())).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.tensor(list(base64.b64decode(text)), dtype=torch.uint8, device="cpu")

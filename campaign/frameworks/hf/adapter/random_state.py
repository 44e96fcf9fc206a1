"""A rank's random state as the Trainer stores it, which one rank can then write for another."""

from __future__ import annotations

import os
import random
from typing import Any

import numpy as np
import torch

_DEVICES = ("cuda", "npu", "hpu", "mlu", "musa")  # those whose state the Trainer loads


class RandomState:
    def __init__(self) -> None:
        modules = {name: getattr(torch, name) for name in _DEVICES if hasattr(torch, name)}
        self._devices = {name: module for name, module in modules.items() if module.is_available()}

    def take(self) -> dict[str, Any]:
        states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        for name, module in self._devices.items():
            source = getattr(module, "random", module)
            is_alone = not torch.distributed.is_initialized()
            states[name] = source.get_rng_state() if is_alone else source.get_rng_state_all()
        return states

    @staticmethod
    def file(checkpoint: str, rank: int, size: int) -> str:
        return os.path.join(checkpoint, f"rng_state_{rank}.pth" if size > 1 else "rng_state.pth")

    @staticmethod
    def save(states: dict[str, Any], checkpoint: str, rank: int, size: int) -> None:
        torch.save(states, RandomState.file(checkpoint, rank, size))

"""Switches between torch's fast kernels and its deterministic ones."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch


def prepare() -> None:
    """cuBLAS reads this before its first product, however much later the mode is switched on."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextlib.contextmanager
def deterministic(*, strict: bool) -> Iterator[None]:
    """An operation that has no deterministic kernel raises if `strict`, and otherwise warns."""
    memory: Any = torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    before = torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=not strict and (lenient or not enabled))
    # New memory would be filled with NaN, which costs a pass and could pass for the fault that is sought.
    torch.backends.cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=lenient)
        torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory = before

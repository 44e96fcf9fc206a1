"""Switches between torch's fast kernels and its deterministic ones."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch


def prepare() -> None:
    """cuBLAS reads this before its first product, however much later the mode is switched on."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def for_a_replay(modes: contextlib.ExitStack) -> bool:
    """Enter what a replay can bear. On an XPU that is nothing: the mode rules out its fused attention."""
    if _in_use("xpu"):
        return False
    modes.enter_context(deterministic(strict=False))
    if _in_use("cuda") and torch.is_deterministic_algorithms_warn_only_enabled():
        modes.enter_context(_strict_attention())
    return True


def _in_use(kind: str) -> bool:
    return bool(torch.get_device_module(kind).is_initialized())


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


@contextlib.contextmanager
def _strict_attention() -> Iterator[None]:
    """Make the lenient mode strict while attention runs, forward and backward.

    CUDA's fused attention takes its deterministic path only in the strict mode. For the whole step, that
    mode would end the run at any operation that has no such path.
    """
    functional: Any = torch.nn.functional
    attention = functional.scaled_dot_product_attention

    def strictly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return attention(*args, **kwargs)
        with deterministic(strict=True):
            result = attention(*args, **kwargs)
        if node := _fused_backward(result):
            node.register_prehook(lambda *_: torch.use_deterministic_algorithms(True))
            node.register_hook(lambda *_: torch.use_deterministic_algorithms(True, warn_only=True))
        return result

    functional.scaled_dot_product_attention = strictly
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = attention


def _fused_backward(result: torch.Tensor) -> Any:
    """The kernel's node in the graph, if it is a fused one. A slice follows it where heads were padded."""
    last: Any = result.grad_fn
    nodes = [last, *(node for node, _ in last.next_functions)] if last else []
    return next((node for node in nodes if node and "Attention" in node.name()), None)

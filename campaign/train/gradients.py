"""Checks a rank's own gradients for NaN, before the all-reduce spreads a bad one to every rank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle


class LocalGradientCheck:
    """Takes the norm of each gradient in a hook, and waits for the device only in `all_finite`."""

    def __init__(self, model: nn.Module) -> None:
        self._norms: list[Tensor] = []
        self._watched: set[Tensor] = set()
        self._waiting: dict[nn.Module, RemovableHandle] = {}
        self._watch(model)
        # FSDP trains a gathered copy of each parameter, which exists from the first forward pass on.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                hook = torch.compiler.disable(self._watch_gathered)  # type: ignore[no-untyped-call]
                self._waiting[module] = module.register_forward_pre_hook(hook)

    def all_finite(self) -> bool:
        """Whether all were finite since the last call."""
        norms, self._norms = self._norms, []
        return not norms or bool(torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all())

    def forget(self) -> None:
        self._norms = []

    def _watch_gathered(self, module: nn.Module, _: Any) -> None:
        self._watch(module)
        self._waiting.pop(module).remove()

    def _watch(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                parameter.register_hook(self._record_norm)  # type: ignore[no-untyped-call]

    def _record_norm(self, gradient: Tensor) -> None:
        own = gradient.detach()
        if isinstance(own, DTensor):
            own = own.to_local()
        elif own.is_sparse:
            own = own._values()
        wide = torch.float32 if own.dtype == torch.float16 else None
        self._norms.append(torch.linalg.vector_norm(own, dtype=wide))

"""Tensor parallelism, from the plan that a Hugging Face config carries."""

from fnmatch import fnmatch
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from campaign.base.errors import BadInput

_STYLES: dict[str, type[ParallelStyle]] = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
_LEFT_WHOLE = ("replicated_with_grad_allreduce", "embedding_rowwise")
_UNEVEN_SINCE = "2.13"  # the first release known to be right; 2.8 gathers the rows in the wrong order

Plan = dict[nn.Module, str]


def plan(model: Any, size: int, shards: int) -> Plan:
    config = model.config.get_text_config()
    rules = {
        name: style for name, style in (config.base_model_tp_plan or {}).items() if style not in _LEFT_WHOLE
    }
    found = {
        module: style
        for name, module in model.base_model.named_modules()
        for pattern, style in rules.items()
        if fnmatch(name, pattern)
    }
    if not found or not set(rules.values()) <= set(_STYLES):
        raise BadInput(f"{config.model_type} has no plan of column and row splits: set tensor_parallel to 1")
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if (getattr(config, key, None) or size) % size:
            raise BadInput(f"tensor_parallel is {size}, which does not divide {key} ({getattr(config, key)})")
    for module, style in found.items():
        rows = module.weight.shape[0]
        if style == "colwise" and rows % (size * shards) and torch.__version__ < _UNEVEN_SINCE:
            raise BadInput(
                f"torch {torch.__version__} may scramble a matrix of {rows} rows cut into {size} x {shards} "
                "uneven pieces: change shards or tensor_parallel so that their product divides it"
            )
    return found


def apply(layer: nn.Module, styles: Plan, mesh: DeviceMesh) -> None:
    for module in list(layer.modules()):
        if module in styles:
            parallelize_module(module, mesh, _STYLES[styles[module]](), src_data_rank=None)


class Unsplit:
    """The parameters that every tensor-parallel rank holds a copy of, and that must stay equal."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._parameters = [parameter for parameter in model.parameters() if not _is_split(parameter)]
        # One that sits between a column and a row split, as a norm of each head does, sees only some heads.
        self._partial = {
            parameter
            for module in model.modules()
            if any(_is_split(getattr(child, "weight", None)) for child in module.children())
            for parameter in module.parameters()
        }

    def reconcile_gradients(self) -> None:
        for parameter in self._parameters:
            if isinstance(parameter.grad, DTensor):
                local = parameter.grad.to_local()
                dist.all_reduce(local, group=self._mesh.get_group())
                if parameter not in self._partial:
                    local /= self._mesh.size()


def _is_split(parameter: Tensor | None) -> bool:
    return isinstance(parameter, DTensor) and "tensor" in (parameter.device_mesh.mesh_dim_names or ())

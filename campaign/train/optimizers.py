"""Optimizer state keyed by parameter name, so that it survives resharding.

torch's `get_state_dict` takes a dummy step on an optimizer with no state, and its counterpart restores only
what the new optimizer already has. Here the checkpoint says which tensors exist, and those are allocated.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from campaign.base.errors import BadInput
from campaign.train.errors import CheckpointMismatch

OptimizerOutline = dict[str, Any]  # everything but the tensors' contents

# How a step is computed follows the hardware at hand, not the checkpoint.
_IMPLEMENTATION = ("foreach", "fused", "capturable")


def split(
    optimizer: Optimizer, index: int, names: Mapping[Tensor, str], tensors: dict[str, Tensor]
) -> OptimizerOutline:
    """Add the optimizer's tensors to `tensors`, and return the rest."""
    state = optimizer.state_dict()
    members = _members(optimizer, names)
    order = [name for group in members for name in group]
    parameters = _parameters(optimizer, names)
    shapes: dict[tuple[str, str], dict[str, Any]] = {}
    values: dict[tuple[str, str], Any] = {}
    for position, entries in state["state"].items():
        name = order[position]
        for field, value in entries.items():
            if isinstance(value, Tensor):
                tensors[_key(index, name, field)] = value
                shapes[name, field] = _describe(value, parameters[name])
            else:
                values[name, field] = value
    groups = [
        group | {"params": group_names}
        for group, group_names in zip(state["param_groups"], members, strict=True)
    ]
    return {"class": type(optimizer).__name__, "groups": groups, "shapes": shapes, "values": values}


def allocate(
    optimizer: Optimizer, index: int, names: Mapping[Tensor, str], saved: OptimizerOutline
) -> dict[str, Tensor]:
    """Check that the saved optimizer fits this one, and make empty tensors to load its state into."""
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointMismatch(f"its optimizer is {saved['class']}, not {type(optimizer).__name__}")
    if [set(group["params"]) for group in saved["groups"]] != [
        set(group) for group in _members(optimizer, names)
    ]:
        raise CheckpointMismatch("its optimizer has other parameters, or groups them differently")
    optimizer.state.clear()  # or the device would hold the moments twice
    parameters = _parameters(optimizer, names)
    return {
        _key(index, name, field): _empty(shape, parameters[name])
        for (name, field), shape in saved["shapes"].items()
    }


def join(
    optimizer: Optimizer,
    index: int,
    names: Mapping[Tensor, str],
    saved: OptimizerOutline,
    tensors: Mapping[str, Tensor],
) -> None:
    """Put the loaded tensors and the saved outline back into the optimizer."""
    position = {name: number for number, name in enumerate(_parameters(optimizer, names))}
    state: dict[int, dict[str, Any]] = {}
    loaded = {(name, field): tensors[_key(index, name, field)] for name, field in saved["shapes"]}
    for (name, field), value in (loaded | saved["values"]).items():
        state.setdefault(position[name], {})[field] = value
    groups = [
        before
        | {key: now[key] for key in _IMPLEMENTATION if key in now}
        | {"params": [position[names[parameter]] for parameter in now["params"]]}
        for before, now in zip(saved["groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _key(index: int, name: str, field: str) -> str:
    return f"optimizer.{index}.{name}.{field}"


def _members(optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[list[str]]:
    try:
        return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    except KeyError:
        raise BadInput(
            "the optimizer has a parameter that the model lacks: "
            "build it after sharding, and pass several models as an nn.ModuleDict"
        ) from None


def _parameters(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
    return {names[parameter]: parameter for group in optimizer.param_groups for parameter in group["params"]}


def _describe(value: Tensor, parameter: Tensor) -> dict[str, Any]:
    if value.ndim and value.shape == parameter.shape:
        return {"dtype": value.dtype}
    placements = value.placements if isinstance(value, DTensor) else None
    return {"dtype": value.dtype, "size": tuple(value.shape), "placements": placements}


def _empty(shape: Mapping[str, Any], parameter: Tensor) -> Tensor:
    if "size" not in shape:
        return torch.empty_like(parameter, dtype=shape["dtype"])
    if shape["placements"] and isinstance(parameter, DTensor):  # such as Adafactor's row variances
        return dtensor.empty(
            shape["size"],
            dtype=shape["dtype"],
            device_mesh=parameter.device_mesh,
            placements=shape["placements"],
        )
    return torch.empty(shape["size"], dtype=shape["dtype"], device="cpu")

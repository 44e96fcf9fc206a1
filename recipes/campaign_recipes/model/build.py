"""Builds a sharded model without ever holding the whole of it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from campaign.base.errors import BadInput
from campaign_recipes.layout import Layout
from campaign_recipes.model import tensor_parallel

SMALLEST_UNIT = 100_000  # parameters; smaller layers are gathered with the root, in one collective


def skeleton(config: Any) -> Any:
    """The model with its matrices on the meta device.

    Vectors and buffers are real: they are small, and some get their values only in the constructor.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or parameter.ndim < 2:
            return None  # a tied weight stays the same object
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    build: Any = AutoModelForCausalLM.from_config
    # torch's kernels cannot cap attention scores, and transformers 4 would leave the cap out in silence.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    attention = {"attn_implementation": "eager"} if is_capped else {}
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            return build(copy.deepcopy(config), dtype=torch.float32, **attention)
        except ValueError as error:
            raise BadInput(f"{config.model_type}: {str(error).splitlines()[0]}") from None


def blocks(model: Any) -> list[nn.Module]:
    """The transformer's layers, which are the units of sharding."""
    names = set(model._no_split_modules or ())
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    found = [block for stack in stacks for block in stack if type(block).__name__ in names]
    return found or list(
        max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[])
    )


def materialize(model: Any, layout: Layout, dtype: torch.dtype, *, initialize: bool, recompute: bool) -> None:
    """Give a skeleton its memory, sharding each layer before the next is made.

    With `initialize`, every rank draws the same whole layer and keeps its part, so that the first weights do
    not depend on the number of ranks. Otherwise the caller fills them.
    """
    layers = blocks(model)
    inside = {module for layer in layers for module in layer.modules()}
    plan = tensor_parallel.plan(model, layout.tensor_parallel, layout.shards) if layout.tensor_mesh else {}

    def make(modules: list[nn.Module]) -> None:
        _allocate(modules, layout.device, initialize)
        if initialize:
            _initialize(modules, model._init_weights)

    make([module for module in model.modules() if module not in inside])
    for layer in layers:
        make(list(layer.modules()))
        if layout.tensor_mesh:
            tensor_parallel.apply(layer, plan, layout.tensor_mesh)
        if recompute:
            layer.forward = functools.partial(_recomputed, layer.forward)
        if layout.data_mesh and sum(each.numel() for each in layer.parameters()) >= SMALLEST_UNIT:
            _shard(layer, layout.data_mesh, dtype)
    if layout.data_mesh:
        _shard(model, layout.data_mesh, dtype)
        for module in model.modules():
            if isinstance(getattr(module, "experts", None), nn.ModuleList):
                module.register_forward_pre_hook(_use_every_expert)


def _use_every_expert(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives a zero gradient to an expert that gets none of this rank's tokens.

    FSDP adds up the gradients that each rank has, in order, and so would add those of different experts.
    """
    trained = [each for each in module.experts.parameters() if each.requires_grad]
    if not (trained and inputs and torch.is_grad_enabled()):
        return inputs
    return inputs[0] + 0 * sum(each.flatten()[0] for each in trained), *inputs[1:]


def _shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
    # Gradients are summed, which every backend gets right: asked for a mean, gloo in torch 2.8 sums anyway.
    sharded.set_force_sum_reduction_for_comms(True)
    sharded.set_gradient_divide_factor(1.0)


def _allocate(modules: list[nn.Module], device: torch.device, poison: bool) -> None:
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in modules:
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                data = torch.empty_like(old, device=device) if old.is_meta else old.detach().to(device)
                made[old] = nn.Parameter(
                    data.fill_(torch.nan) if old.is_meta and poison else data, old.requires_grad
                )
            setattr(module, name, made[old])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))


@torch.no_grad()
def _initialize(modules: list[nn.Module], initializer: Callable[[nn.Module], None]) -> None:
    for module in reversed(modules):  # children first, since a parent may rescale them
        initializer(module)
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.isnan().any():
                raise BadInput(
                    f"transformers does not initialize {type(module).__name__}.{name}: "
                    "save a new model with save_pretrained, and give it as the model input"
                )


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)

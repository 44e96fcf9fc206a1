"""Attention for examples that lie end to end in one row.

Each example gets a causal call of its own. A block-diagonal mask would do the same, but rules out the fused
kernels, and costs the square of the whole row.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from campaign.base.errors import BadInput

_NAME = "campaign_packed"


def check(config: Any, seq_len: int) -> None:
    """Refuses what the config of a built model rules out. `Policy.pack` tries the model itself."""
    config = config.get_text_config()
    if config._attn_implementation == "eager":
        raise BadInput(f"packing: {config.model_type} does not use torch's attention; turn packing off")
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention", "chunked_attention"])
    if others := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise BadInput(f"packing: {config.model_type} has {min(others)} layers, which would mix the examples")
    for kind, key in (("sliding_attention", "sliding_window"), ("chunked_attention", "attention_chunk_size")):
        if kind in kinds and (window := getattr(config, key, None)) and window < seq_len:
            raise BadInput(f"packing needs a seq_len of at most the model's {key}, {window}")


def enable(model: Any) -> None:
    """From now on the model makes no mask, so it cannot generate from padded prompts."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise BadInput(f"packing: {model.config.model_type} takes no position_ids; turn packing off")
    AttentionInterface.register(_NAME, _attend)
    model.config._attn_implementation = _NAME


def model_arguments(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    return {"position_ids": positions, "example_lengths": lengths}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    example_lengths: Sequence[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if example_lengths is None or attention_mask is not None:
        raise BadInput(f"packing: {type(module).__name__} cannot keep examples apart; turn packing off")
    examples = zip(
        *(torch.split(each, list(example_lengths), 2) for each in (query, key, value)), strict=True
    )
    return torch.cat(
        [sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in examples], 1
    ), None

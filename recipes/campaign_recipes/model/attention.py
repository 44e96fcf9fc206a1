"""Finds out which kernel a model's attention gets, and refuses one that cannot fit on the device.

Where no fused kernel takes its arguments, torch falls back in silence to the math kernel. That keeps a
matrix of length x length for each head, and is many times slower.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from campaign.base.errors import CampaignError

LONG = 2048  # tokens, from which the math kernel is worth a warning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttentionCall:
    """One call of `scaled_dot_product_attention`."""

    kernel: str  # such as "flash_attention" or "math"
    length: int
    scores: int  # the elements of its attention matrices
    has_mask: bool


def describe(call: AttentionCall, layers: int, memory: int | None) -> str:
    """A line for the log. `layers` keep their matrices at the same time, in `memory` bytes."""
    line = f"attention: torch's {call.kernel} kernel"
    if call.kernel != "math" or call.length < LONG:
        return line
    needed = 4 * call.scores * layers  # it computes in fp32
    cause = "the model passes a dense mask" if call.has_mask else "no fused kernel takes this model here"
    line += f", since {cause}; at {call.length} tokens it is slow and keeps {needed / 2**30:.1f} GiB"
    if memory is not None and needed > memory:
        raise CampaignError(
            f"{line}, of the device's {memory / 2**30:.0f}: use a newer torch, a shorter seq_len, "
            "or activation_checkpointing"
        )
    return line


class AttentionCheck(TorchFunctionMode):
    """Looks at the first attention of the forward pass that runs inside it."""

    def __init__(self, layers: int, say: Callable[[str], None]) -> None:
        super().__init__()
        self._layers, self._say = layers, say
        self._has_looked = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == "scaled_dot_product_attention" and not self._has_looked:
            self._has_looked = True
            self._look(args, kwargs)
        return func(*args, **kwargs)

    def _look(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            args, kwargs = tree_map_only(Tensor, _autocast, (tuple(args), kwargs))
            kernel = SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.lower()
        except (AttributeError, RuntimeError, TypeError) as error:  # it is private, and MPS lacks it
            log.debug("torch does not say which attention kernel it takes: %s", error)
            return
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        query, key = named["query"], named["key"]
        scores = query.shape[:-1].numel() * key.shape[-2]
        call = AttentionCall(kernel, query.shape[-2], scores, named.get("attn_mask") is not None)
        self._say(describe(call, self._layers, _memory_of(query)))


def _autocast(tensor: Tensor) -> Tensor:
    """A mode sees the arguments before autocast has converted them."""
    kind = tensor.device.type
    is_converted = tensor.is_floating_point() and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if is_converted else tensor


def _memory_of(tensor: Tensor) -> int | None:
    if tensor.device.type not in ("cuda", "xpu"):
        return None
    return int(torch.get_device_module(tensor.device).get_device_properties(tensor.device).total_memory)

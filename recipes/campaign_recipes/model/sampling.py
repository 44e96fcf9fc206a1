"""Generation on a sharded model.

`generate()` would apply the model's own sampling settings, such as top-k, which GRPO's gradient ignores.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from campaign_recipes.model.policy import TOKENS_PER_PASS, Policy

_GATHERED_BYTES = 8 << 30  # a model up to this size is gathered once for all tokens


@torch.no_grad()
def complete(
    policy: Policy,
    prompts: Sequence[list[int]],
    limit: int,
    stops: Collection[int],
    draws: Tensor | None = None,
    temperature: float = 1.0,
) -> list[list[int]]:
    """Each prompt's continuation, with its stop token.

    `draws` holds a uniform number for each prompt and position, so that a sample does not depend on which
    rank makes it. Without them the likeliest token is taken.
    """
    answers: list[list[int]] = []
    with _gathered(policy), policy.precision():
        for rows in policy.passes([len(prompt) + limit for prompt in prompts], 8 * TOKENS_PER_PASS):
            share = None if draws is None or not prompts[rows] else draws[rows].to(policy.layout.device)
            answers += _complete(policy, prompts[rows], limit, stops, share, temperature)
    return answers


def _complete(
    policy: Policy,
    prompts: Sequence[list[int]],
    limit: int,
    stops: Collection[int],
    draws: Tensor | None,
    temperature: float,
) -> list[list[int]]:
    device = policy.layout.device
    rows = prompts or [[0]]  # an idle rank still has to join every forward pass
    width = max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    stop_ids = torch.tensor(list(stops), device=device)
    finished = torch.full((len(rows),), not prompts, device=device)
    decoder = _Decoder(policy.model)
    for position in range(limit):
        logits = decoder.next_logits(tokens, mask)
        chosen = logits.argmax(-1) if draws is None else _draw(logits / temperature, draws[:, position])
        tokens = torch.cat([tokens, chosen[:, None]], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        finished |= torch.isin(chosen, stop_ids)
        if policy.layout.most(int(not finished.all())) == [0]:
            break
    answers = tokens[: len(prompts), width:].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)] for row in answers]


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp(max=logits.shape[-1] - 1)


class _Decoder:
    """Feeds only the new token where the model has a key-value cache, whatever this release calls it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepts = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "past_key_values") if name in self._accepts), None
        )
        self._cache: Any = None

    def next_logits(self, tokens: Tensor, mask: Tensor) -> Tensor:
        new = slice(None) if self._cache is None else slice(-1, None)
        optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new], "logits_to_keep": 1}
        arguments = {name: value for name, value in optional.items() if name in self._accepts}
        if self._cache_name:
            arguments[self._cache_name] = self._cache
        output = self._model(
            input_ids=tokens[:, new], attention_mask=mask, use_cache=bool(self._cache_name), **arguments
        )
        self._cache = getattr(output, self._cache_name, None) if self._cache_name else None
        logits: Tensor = output.logits[:, -1].float()
        return logits


@contextlib.contextmanager
def _gathered(policy: Policy) -> Iterator[None]:
    model = policy.model
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    size = sum(parameter.numel() for parameter in model.parameters()) * policy.dtype.itemsize
    kept = sharded[1:] if size <= _GATHERED_BYTES * policy.layout.tensor_parallel else []
    for layer in kept:
        layer.set_reshard_after_forward(False, recurse=False)
    yield
    for layer in kept:
        layer.set_reshard_after_forward(True, recurse=False)
    for module in sharded:
        module.reshard()

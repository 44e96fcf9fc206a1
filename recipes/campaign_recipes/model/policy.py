"""A language model on its ranks, as the recipes use it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.layout import Layout

TOKENS_PER_PASS = 4096
_FILLER = TokenSequence([0, 0], [False, False])


@dataclass(frozen=True)
class Batch:
    """Samples padded on the right, where a causal model needs no attention mask."""

    rows: slice  # of the samples that it was cut from
    tokens: Tensor
    scored: Tensor  # whether the token after each position counts

    @property
    def owners(self) -> Tensor:
        """For each scored token, the row that it belongs to."""
        return self.scored.nonzero()[:, 0]


@dataclass(frozen=True)
class Policy:
    """Runs forward passes in micro-batches, as many on every rank."""

    model: Any
    layout: Layout
    dtype: torch.dtype
    micro_batch_size: int | None

    def passes(self, lengths: Sequence[int], budget: int = TOKENS_PER_PASS) -> list[slice]:
        """Cut this rank's rows into forward passes.

        A pass is a collective, so every rank makes as many as the busiest one, with empty slices if need be.
        """
        longest, most = self.layout.most(max(lengths, default=1), len(lengths))
        size = self.micro_batch_size or max(1, budget // longest)
        return [slice(start, start + size) for start in range(0, most, size)]

    def batches(self, samples: Sequence[TokenSequence]) -> list[Batch]:
        return [
            self._pad(samples[rows] or [_FILLER], rows)
            for rows in self.passes([len(sample.tokens) - 1 for sample in samples])
        ]

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Of each scored token, in one flat tensor."""
        with self.precision():
            logits = self.model(input_ids=batch.tokens[:, :-1], use_cache=False).logits
        logits = logits.flatten(0, 1) if batch.scored.all() else logits[batch.scored]
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        return -cross_entropy(logits, batch.tokens[:, 1:][batch.scored], reduction="none")

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """FSDP casts a sharded model's weights itself."""
        cast = self.layout.data_mesh is None and self.dtype != torch.float32
        with torch.autocast(self.layout.device.type, self.dtype) if cast else contextlib.nullcontext():
            yield

    def _pad(self, samples: Sequence[TokenSequence], rows: slice) -> Batch:
        width = max(2, *(len(sample.tokens) for sample in samples))
        tokens = [sample.tokens + [0] * (width - len(sample.tokens)) for sample in samples]
        scored = [sample.scored[1:] + [False] * (width - len(sample.scored)) for sample in samples]
        return Batch(
            rows,
            torch.tensor(tokens, device=self.layout.device),
            torch.tensor(scored, device=self.layout.device),
        )

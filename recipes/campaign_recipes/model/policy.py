"""A language model on its ranks, as the recipes use it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy

from campaign.base.errors import BadInput
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.layout import Layout
from campaign_recipes.model import packing
from campaign_recipes.model.attention import AttentionCheck
from campaign_recipes.model.head import ChunkedHead
from campaign_recipes.model.lora import LoraLayers

TOKENS_PER_PASS = 4096
_FILLER = TokenSequence([0, 0], [False, False])


@dataclass(frozen=True)
class Batch:
    """Samples padded on the right, where no causal model looks at the padding; or packed into one row."""

    rows: slice  # of the samples that it was cut from
    tokens: Tensor
    scored: Tensor  # whether the token after each position counts
    targets: Tensor  # those tokens
    lengths: list[int]  # of the samples, without their last token; none on an idle rank

    @property
    def owners(self) -> Tensor:
        """For each scored token, the row that it belongs to."""
        return self.scored.nonzero()[:, 0]


@dataclass
class Policy:
    """Runs forward passes in micro-batches, as many on every rank."""

    model: Any
    layout: Layout
    dtype: torch.dtype
    micro_batch_size: int | None
    attention_check: AttentionCheck | None = None  # until the first pass that trains
    adapters: LoraLayers | None = None
    _head: ChunkedHead | None = field(default=None, init=False)
    _is_packed: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        one = torch.zeros(1, 1, dtype=torch.long, device=self.layout.device)
        with self.scoring():
            self._head = ChunkedHead.of(self.model, lambda: self._forward(one, None).logits)

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """For passes that leave no trace: no gradient, no dropout, and no gathered weights afterwards."""
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train(was_training)
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def pack(self, check: bool = True) -> None:
        """Pack samples from now on. With `check`, the model must show that one does not affect the next."""
        if self._is_packed:
            return
        packing.enable(self.model)
        self._is_packed = True
        if not check:
            return
        # The scored sample keeps its place in the row. Moved, it is rounded otherwise, and a real model
        # magnifies that.
        scored = TokenSequence.of([1], [2, 3, 4])
        with self.scoring():
            first, second = (
                self.log_probs(self._batch([TokenSequence.of(before, []), scored], slice(2)))
                for before in ([5, 6, 7, 8], [8, 7, 6, 5])
            )
        rounding = 1e-4 if self.dtype == torch.float32 else 0.02
        if (first - second).abs().max() > rounding * first.abs().max():
            kind = self.model.config.model_type
            raise BadInput(f"packing: in {kind}, an example changes the loss of the next; turn packing off")

    def passes(self, lengths: Sequence[int], budget: int = TOKENS_PER_PASS) -> list[slice]:
        """Cut this rank's rows into forward passes.

        A pass is a collective, so every rank makes as many as the busiest one, with empty slices if need be.
        """
        longest, most = self.layout.most(max(lengths, default=1), len(lengths))
        size = self.micro_batch_size or max(1, budget // longest)
        return [slice(start, start + size) for start in range(0, most, size)]

    def batches(self, samples: Sequence[TokenSequence]) -> list[Batch]:
        lengths = [len(sample.tokens) - 1 for sample in samples]
        by_tokens = self._is_packed and not self.micro_batch_size
        passes = self._packed_passes(lengths) if by_tokens else self.passes(lengths)
        return [self._batch(samples[rows], rows) for rows in passes]

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Of each scored token, in one flat tensor."""
        lengths = (batch.lengths or [1]) if self._is_packed else None
        if self._head:
            with self._head.scoring(self.model, batch.scored, batch.targets, temperature, self.dtype):
                log_probs: Tensor = self._forward(batch.tokens, lengths)
            return log_probs
        logits = self._forward(batch.tokens, lengths).logits
        logits = logits.flatten(0, 1) if batch.scored.all() else logits[batch.scored]
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        return -cross_entropy(logits, batch.targets, reduction="none")

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """FSDP casts a sharded model's weights itself."""
        cast = self.layout.data_mesh is None and self.dtype != torch.float32
        with torch.autocast(self.layout.device.type, self.dtype) if cast else contextlib.nullcontext():
            yield

    def _checked_once(self) -> contextlib.AbstractContextManager[Any]:
        check = self.attention_check
        if check is None or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        self.attention_check = None
        return check

    def _forward(self, tokens: Tensor, packed: list[int] | None) -> Any:
        # Without a mask, some releases of transformers assume packed rows and rule out the fused kernels.
        mask = {"attention_mask": torch.ones_like(tokens)}
        more = packing.model_arguments(packed, tokens.device) if packed else mask
        with self.precision(), self._checked_once():
            return self.model(input_ids=tokens, use_cache=False, **more)

    def _packed_passes(self, lengths: Sequence[int]) -> list[slice]:
        starts, used = [0], 0
        for at, length in enumerate(lengths):
            if used and used + length > TOKENS_PER_PASS:
                starts.append(at)
                used = 0
            used += length
        (most,) = self.layout.most(len(starts))
        edges = starts + [len(lengths)] * (most + 1 - len(starts))
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def _batch(self, samples: Sequence[TokenSequence], rows: slice) -> Batch:
        samples = [each if len(each.tokens) > 1 else _FILLER for each in samples]
        lengths, samples = [len(each.tokens) - 1 for each in samples], samples or [_FILLER]
        targets = [
            token for each in samples for token in itertools.compress(each.tokens[1:], each.scored[1:])
        ]
        if self._is_packed:
            tokens = [[token for each in samples for token in each.tokens[:-1]]]
            scored = [[counts for each in samples for counts in each.scored[1:]]]
        else:
            width = max(len(each.tokens) for each in samples)
            tokens = [(each.tokens + [0] * (width - len(each.tokens)))[:-1] for each in samples]
            scored = [each.scored[1:] + [False] * (width - len(each.scored)) for each in samples]
        tensor = functools.partial(torch.tensor, device=self.layout.device)
        return Batch(rows, tensor(tokens), tensor(scored), tensor(targets, dtype=torch.long), lengths)

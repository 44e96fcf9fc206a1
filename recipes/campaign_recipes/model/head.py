"""Log-probabilities without the logits of a whole batch, which for a large vocabulary outweigh the model.

Logits are made only where the loss is taken, for a slice of the vocabulary at a time, and made again in the
backward pass.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_VOCABULARY = 2048  # below it, the logits are no larger than a layer's activations
CPU_CHUNK = 1 << 21  # logits at a time; these stay in a CPU's cache
DEVICE_CHUNK = 1 << 26
_FEWEST_WORDS = 256  # of a chunk, so that its product is still a large one


@dataclass(frozen=True)
class ChunkedHead:
    """A model's output layer, and what the model does to that layer's result."""

    layer: nn.Linear
    scale: float = 1.0
    cap: float | None = None  # logits become cap * tanh(logits / cap)

    @classmethod
    def of(cls, model: Any, forward: Callable[[], Tensor]) -> "ChunkedHead | None":
        """None if the model's logits are not ours. `forward` makes a pass over one token, and gives them."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if type(layer) is not nn.Linear or layer.out_features < SMALLEST_VOCABULARY:
            return None
        known = torch.linspace(-64, 64, layer.out_features, device=layer.weight.device).view(1, 1, -1)
        with _replaced(layer, lambda _: known.clone()):
            logits = forward()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        for head in (cls(layer), cls(layer, scale, getattr(config, "final_logit_softcapping", None))):
            if logits.shape == known.shape and torch.allclose(logits.float(), head.finish(known.clone())):
                return head
        return None

    def finish(self, logits: Tensor) -> Tensor:
        """In place."""
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    @contextlib.contextmanager
    def scoring(
        self, model: nn.Module, scored: Tensor, targets: Tensor, temperature: float, dtype: torch.dtype
    ) -> Iterator[None]:
        """Inside, the model returns the log-probabilities of `targets`, at the positions `scored`."""
        inputs: list[Tensor] = []

        def keep(hidden: Tensor) -> Tensor:
            inputs.append(hidden[scored])
            return hidden.new_zeros(len(hidden), 0, self.layer.out_features)

        def score(*_: Any) -> Any:
            function: Any = _LogProbs
            layer = self.layer
            return function.apply(inputs.pop(), layer.weight, layer.bias, targets, self, temperature, dtype)

        # Ahead of FSDP's hook, which frees the layer's weights and must see what the loss is taken of.
        with _replaced(self.layer, keep), model.register_forward_hook(score, prepend=True):
            yield


@contextlib.contextmanager
def _replaced(layer: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice of the vocabulary, with its rows of the weight and its logits in fp32."""
    room = CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK
    width = max(1, room // max(1, len(hidden)) // _FEWEST_WORDS) * _FEWEST_WORDS
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        rows = weight[words].to(hidden.dtype)
        logits = nn.functional.linear(hidden, rows, None if bias is None else bias[words].to(hidden.dtype))
        yield words, rows, head.finish(logits.float())


def _within(targets: Tensor, words: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in this slice, and whether it lies there at all."""
    columns = targets[:, None] - words.start
    nearest = columns.clamp(0, logits.shape[1] - 1)
    return nearest, columns == nearest


class _LogProbs(torch.autograd.Function):
    """`log_softmax(logits / temperature)` at each target. Each row of the weight's gradient is made once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: ChunkedHead,
        temperature: float,
        dtype: torch.dtype,
    ) -> Tensor:
        hidden = hidden.to(dtype)
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        total = torch.full_like(chosen, -torch.inf)
        for words, _, logits in _chunks(hidden, weight, bias, head):
            logits = logits if temperature == 1 else logits.div_(temperature)
            columns, is_here = _within(targets, words, logits)
            chosen = torch.where(is_here, logits.gather(1, columns), chosen)
            total = torch.logaddexp(total, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        ctx.head, ctx.temperature = head, temperature
        return (chosen - total)[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = upstream[:, None] * (-head.scale / temperature)
        for words, rows, logits in _chunks(hidden, weight, bias, head):
            slope = 1 - (logits / head.cap).square_() if head.cap else None
            logits = logits if temperature == 1 else logits.div_(temperature)
            columns, is_here = _within(targets, words, logits)
            of_logits = logits.sub_(total).exp_().scatter_add_(1, columns, -is_here.float()).mul_(factor)
            of_logits = (of_logits if slope is None else of_logits.mul_(slope)).to(hidden.dtype)
            of_hidden += of_logits @ rows
            if of_weight is not None:
                of_weight[words] = of_logits.T @ hidden
            if of_bias is not None:
                of_bias[words] = of_logits.sum(0)
        return of_hidden, of_weight, of_bias, None, None, None, None

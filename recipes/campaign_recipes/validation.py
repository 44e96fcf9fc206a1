"""Scores the `validation` input during training. It holds no state, and changes nothing that is learned."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from campaign_recipes.catalog import VALIDATION, Training
from campaign_recipes.context import Context, input_path
from campaign_recipes.data.ahead import ReadAhead
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import Row
from campaign_recipes.data.rows import Rows
from campaign_recipes.model.policy import Policy

T = TypeVar("T")


def held_out(
    context: Context,
    arguments: Training,
    interpret: Callable[[Row], Example],
    encode: Callable[[Rows[Example], int, Example], T],
) -> Callable[[], Iterator[list[T]]] | None:
    """What gives this rank's share of each batch of validation rows. None without the input."""
    if not input_path(VALIDATION):
        return None
    rows, size = context.rows(VALIDATION, "validation", interpret), arguments.batch_size
    count = min(len(rows), arguments.validation_limit or len(rows))

    def read(start: int) -> list[T]:
        mine = context.layout.share(min(size, count - start))
        # Evenly spread, as files are often sorted.
        indices = [(start + at) * len(rows) // count for at in mine]
        return [encode(rows, index, rows[index]) for index in indices]

    def batches() -> Iterator[list[T]]:
        ahead = ReadAhead(read)
        for start in range(0, count, size):
            yield ahead.get(start, then=start + size if start + size < count else None)

    return batches


def loss_on(policy: Policy, batches: Iterable[list[TokenSequence]]) -> dict[str, float]:
    """The mean over every rank's scored tokens. The caller turns gradients and dropout off."""
    loss = targets = 0.0
    for samples in batches:
        loss -= sum(policy.log_probs(batch).sum().item() for batch in policy.batches(samples))
        targets += sum(sample.targets for sample in samples)
    loss, targets = policy.layout.total([loss, targets])
    return {"loss": loss / max(1, targets)}

"""Several data inputs as one stream, each with its weight's share of every batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from campaign_recipes.data.ahead import ReadAhead
from campaign_recipes.data.order import Interleaving
from campaign_recipes.data.packed import Lanes
from campaign_recipes.data.rows import Rows

T = TypeVar("T")


class MixedRows(Generic[T]):
    """Each part goes through its own shuffled epochs. Without weights, a part's weight is its size."""

    def __init__(self, parts: Mapping[str, Rows[T]], weights: Mapping[str, float], seed: int) -> None:
        self._names, self._parts, self._seed = list(parts), list(parts.values()), seed
        self._weights = [weights.get(name, len(rows)) for name, rows in parts.items()]
        self._order = Interleaving(self._weights)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, position: int) -> tuple[Rows[T], int]:
        """The part at this position of the endless stream, and the index of its row."""
        part, place = self._order[position]
        return self._parts[part], self._parts[part].shuffled(place, self._seed)

    def describe(self, drawn: int) -> str:
        """How often so many rows go through each part."""
        shares = (weight / sum(self._weights) for weight in self._weights)
        return "; ".join(
            f"{name}: {len(rows):,} rows, {share:.1%} of each batch, {drawn * share / len(rows):.3g} epochs"
            for name, rows, share in zip(self._names, self._parts, shares, strict=True)
        )


class RowBatches(Generic[T]):
    """Each step's batch, prepared during the step before.

    `prepare` gets the batch's positions, and this rank's `share` of the work on them. The state is the count
    of rows used, which is the same on every rank, so any number of ranks can go on.
    """

    def __init__(self, size: int, share: Callable[[], range], prepare: Callable[[range, range], T]) -> None:
        self._size, self._share, self._used = size, share, 0
        self._ahead = ReadAhead[tuple[int, range], T](
            lambda key: prepare(range(key[0], key[0] + size), key[1])
        )

    def draw(self) -> T:
        self._used += self._size
        mine = self._share()
        return self._ahead.get((self._used - self._size, mine), then=(self._used, mine))

    def state_dict(self) -> dict[str, int]:
        return {"used": self._used}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._used = state["used"]


class MixedLanes:
    """Each row of the batch takes turns among the corpora, and has a lane in each.

    `share` gives the rows that this rank reads, which change in a replay. All ranks make the same calls.
    """

    def __init__(
        self, parts: Mapping[str, Lanes], weights: Sequence[float], share: Callable[[], range]
    ) -> None:
        self._parts, self._order, self._share = parts, Interleaving(weights), share
        self._taken = 0

    def take(self, length: int) -> list[list[int]]:
        mine, rows = self._share(), dict[int, list[int]]()
        for part, lanes in enumerate(self._parts.values()):
            chosen = [lane for lane in mine if self._order[self._taken + lane][0] == part]
            rows.update(zip(chosen, lanes.take(length, chosen), strict=True))
        self._taken += 1
        return [rows[lane] for lane in mine]

    def hand_over(self) -> None:
        """Call when `share` has changed."""
        for lanes in self._parts.values():
            lanes.hand_over(self._share())

    def state_dict(self) -> dict[str, Any]:
        return {
            "taken": self._taken,
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("parts", {"data": state})  # the first release stored the lanes of one corpus
        self._taken = state.get("taken", 0)
        for name, lanes in self._parts.items():
            if name in saved:
                lanes.load_state_dict(saved[name])
        if saved.keys() != self._parts.keys() and self._share()[:1] == range(1):
            print("the mixture has other parts than it had; new ones are read from their start", flush=True)

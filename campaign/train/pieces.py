"""Which piece of each tensor a rank holds, and which ranks hold the same.

Replicas send the same list, so it travels up the tree once. Rank 0's work then follows the number of
different pieces, and not the number of ranks.
"""

import pickle
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train.rank_tree import RankTree

T = TypeVar("T", bound=Hashable)

Shape = tuple[int, ...]
Listings = dict[str, tuple[bytes, list[int]]]  # by digest: a pickled list, and the ranks that have sent it


class Piece(NamedTuple):
    """A box within the tensor named `key`, whose own shape is `whole`."""

    key: str
    offsets: Shape
    sizes: Shape
    whole: Shape


class Holders(NamedTuple, Generic[T]):
    """Items that exactly these ranks hold."""

    ranks: list[int]  # in order
    items: list[T]


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def pieces_of(tensors: Mapping[str, Tensor]) -> list[Piece]:
    """This rank's piece of each tensor. It has none where an uneven split has left it nothing."""
    boxes: dict[Hashable, tuple[Shape, Shape]] = {}  # most tensors share their shape and placements
    pieces = []
    for key, tensor in tensors.items():
        whole = tuple(tensor.shape)
        box = (0,) * len(whole), whole
        if isinstance(tensor, DTensor) and 0 not in whole:
            layout = whole, tensor.placements, id(tensor.device_mesh)
            if layout not in boxes:
                (chunk,) = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]
                boxes[layout] = tuple(chunk.offsets), tuple(chunk.sizes)
            box = boxes[layout]
        if 0 in whole or 0 not in box[1]:
            pieces.append(Piece(key, *box, whole))
    return pieces


def listing_of(items: Sequence[Hashable], rank: int) -> Listings:
    return {xxhash.xxh3_128_hexdigest(repr(items).encode()): (pickle.dumps(items), [rank])}


def merge_listings(parts: list[Listings]) -> Listings:
    merged: Listings = {}
    for part in parts:
        for digest, (packed, ranks) in part.items():
            merged.setdefault(digest, (packed, []))[1].extend(ranks)
    return merged


def find_holders(ranks: RankTree, items: Sequence[T]) -> list[Holders[T]]:
    """On rank 0: every rank's items, grouped by who holds them, the lowest ranks' first."""
    listings = list(ranks.reduce(listing_of(items, ranks.rank), merge_listings).values())
    if ranks.rank:
        return []
    listed_in: dict[T, list[int]] = defaultdict(list)
    for number, (packed, _) in enumerate(listings):
        for item in pickle.loads(packed):
            listed_in[item].append(number)
    groups: dict[tuple[int, ...], list[T]] = defaultdict(list)
    for item, numbers in listed_in.items():
        groups[tuple(numbers)].append(item)
    return [
        Holders(sorted(rank for number in numbers for rank in listings[number][1]), held)
        for numbers, held in groups.items()
    ]

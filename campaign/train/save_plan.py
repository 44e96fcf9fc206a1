"""Which rank writes each piece of a checkpoint, and the DCP metadata that says where the pieces lie."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from campaign.train.errors import CheckpointFailed
from campaign.train.pieces import Holders, Piece, Shape

SHARD_SUFFIX = ".distcp"


class Offer(NamedTuple):
    """A piece that a rank could write."""

    piece: Piece
    size: int  # in bytes
    is_learned: bool  # so that its replicas are equal; a buffer's need not be


class WrittenPiece(NamedTuple):
    """Where in a rank's file a piece lies."""

    piece: Piece
    dtype: torch.dtype
    start: int
    length: int


def shard_name(rank: int) -> str:
    return f"__{rank}_0{SHARD_SUFFIX}"


def assign_writers(groups: Sequence[Holders[Offer]], size: int) -> list[list[str]]:
    """The keys that each rank writes. Replicas share their pieces out evenly, by bytes."""
    keys: list[list[str]] = [[] for _ in range(size)]
    loads = [0] * size
    taken: dict[tuple[str, Shape], Piece] = {}
    wholes: dict[str, Shape] = {}
    for ranks, offers in groups:
        least_loaded = sorted((loads[rank], rank) for rank in ranks)
        for piece, weight, is_learned in sorted(offers, key=lambda offer: -offer.size):
            if wholes.setdefault(piece.key, piece.whole) != piece.whole and is_learned:
                raise CheckpointFailed(
                    f"{piece.key} has the shape {list(wholes[piece.key])} on one rank and "
                    f"{list(piece.whole)} on rank {ranks[0]}; a sharded tensor has to be a DTensor"
                )
            if taken.setdefault((piece.key, piece.offsets), piece) is not piece:
                continue
            # Under DDP it is rank 0's buffers that count.
            writer = least_loaded[0][1] if is_learned else ranks[0]
            loads[writer] += weight
            keys[writer].append(piece.key)
            if is_learned:
                heapq.heapreplace(least_loaded, (loads[writer], writer))
    check_coverage(list(taken.values()))
    return keys


def share_out(sizes: Mapping[str, int], number: int, of: int) -> set[str]:
    """One of several even shares of some keys, by bytes. Each replica works out its own, with no message."""
    loads, mine = [(0, share) for share in range(min(of, len(sizes)))], set()
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        load, share = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], share))
        if share == number:
            mine.add(key)
    return mine


def check_coverage(pieces: Sequence[Piece]) -> None:
    elements: Counter[str] = Counter()
    for piece in pieces:
        elements[piece.key] += math.prod(piece.sizes)
    for piece in pieces:
        if elements[piece.key] != math.prod(piece.whole):
            raise CheckpointFailed(
                f"the ranks hold {elements[piece.key]} elements of {piece.key}, which has the shape "
                f"{list(piece.whole)}"
            )


def build_metadata(files: Sequence[Sequence[WrittenPiece]]) -> Metadata:
    """`files` has an entry for each rank."""
    tensors: dict[str, Any] = {}
    places = {}
    for rank, written in enumerate(files):
        name = shard_name(rank)
        for (key, offsets, sizes, whole), dtype, start, length in written:
            if key not in tensors:
                tensors[key] = TensorStorageMetadata(TensorProperties(dtype), torch.Size(whole), [])
            chunks = tensors[key].chunks
            places[MetadataIndex(key, offsets, len(chunks))] = filesystem._StorageInfo(name, start, length)
            chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    metadata = Metadata(tensors, planner_data={key: (key,) for key in tensors}, storage_data=places)
    metadata.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
    return metadata

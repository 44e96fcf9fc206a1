"""Which rank reads each piece of a checkpoint, and to which replicas it passes that on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata

from campaign.train.pieces import Holders, Piece, Shape

Sources = dict[str, dict[str, int]]  # by replica group and key: the rank that broadcasts the piece


class ReplicaGroup(NamedTuple):
    """A process group of the trainer's, whose ranks should all want the same piece."""

    name: str
    size: int


class Want(NamedTuple):
    piece: Piece
    group: ReplicaGroup | None


class Stored(NamedTuple):
    """A box of a tensor, and where it lies in the checkpoint."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


@dataclass
class RankReads:
    """One rank's part of a load."""

    pieces: list[tuple[Piece, list[Stored]]] = field(default_factory=list)
    for_others: set[str] = field(default_factory=set)  # its files that other ranks read from the shared disk


def owner_of(file: str, size: int) -> int:
    """The rank that verifies a shard. With the layout that saved it, that rank wrote it and needs it all."""
    return int(file.split("_")[2]) % size


class StoredTensor:
    """The boxes in which one tensor was saved."""

    def __init__(self, boxes: Sequence[Stored]) -> None:
        self.boxes = boxes
        self._exact = {(box.offsets, box.sizes): box for box in boxes}
        self._bounds: Any = None

    def overlapping(self, piece: Piece) -> list[Stored]:
        if exact := self._exact.get((piece.offsets, piece.sizes)):
            return [exact]
        if self._bounds is None:
            starts = np.array([box.offsets for box in self.boxes])
            self._bounds = starts, starts + np.array([box.sizes for box in self.boxes])
        starts, ends = self._bounds
        shared = np.minimum(ends, np.add(piece.offsets, piece.sizes)) - np.maximum(starts, piece.offsets)
        return [self.boxes[at] for at in np.flatnonzero((shared > 0).all(axis=1)).tolist()]


def stored_tensors(metadata: Metadata) -> dict[str, StoredTensor]:
    places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        boxes = []
        for chunk in getattr(entry, "chunks", ()):
            if 0 not in chunk.sizes:
                place = places[key, tuple(chunk.offsets)]
                where = place.relative_path, place.offset, place.length
                boxes.append(Stored(tuple(chunk.offsets), tuple(chunk.sizes), *where))
        tensors[key] = StoredTensor(boxes)
    return tensors


def plan_reads(
    groups: Sequence[Holders[Want]], stored: dict[str, StoredTensor], size: int
) -> tuple[list[RankReads], Sources]:
    """One rank of a replica group reads a piece, the file's owner if it can. Any other reads for itself."""
    reads = [RankReads() for _ in range(size)]
    sources: Sources = defaultdict(dict)
    for ranks, wants in groups:
        members = set(ranks)
        for turn, (piece, group) in enumerate(wants):
            boxes = stored[piece.key].overlapping(piece)
            readers = ranks
            if group and group.size == len(ranks):
                owners = (owner_of(box.file, size) for box in boxes)
                readers = [next((rank for rank in owners if rank in members), ranks[turn % len(ranks)])]
                sources[group.name][piece.key] = readers[0]
            for rank in readers:
                reads[rank].pieces.append((piece, boxes))
                for box in boxes:
                    if (owner := owner_of(box.file, size)) != rank:
                        reads[owner].for_others.add(box.file)
    return reads, dict(sources)

"""The norms and sums of a snapshot's tensors, in a form that can be combined on its way to rank 0."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train.interpreter_time import InterpreterTime
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import MODEL

WEIGHTS = "weights"
# Of a tensor's norm. Fast kernels let tensor-parallel replicas differ in the last bits.
REPLICA_TOLERANCE = 1e-4
MOST_DOUBTED = 16  # tensors of one group whose replicas are compared one by one

_MEASURED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PIECE = 1 << 18  # elements

Figures = NDArray[np.float64]  # a row for each tensor: its norm and its sum


class TensorGroup(NamedTuple):
    """Tensors that are sharded over the ranks in the same way."""

    keys: list[str]
    figures: Figures
    has_replicas: bool


class ReplicaReading(NamedTuple):
    """One rank's figures for some tensors of a group."""

    group: str
    rank: int
    host: str
    keys: list[str]
    figures: Figures


@dataclass(frozen=True)
class RankFigures:
    """What one rank has measured. `fault` names a tensor that is not finite."""

    fault: str | None = None
    groups: dict[str, TensorGroup] = field(default_factory=dict)  # ranks that have the same key are replicas

    def readings(self, doubted: Mapping[str, list[int]], rank: int, host: str) -> list[ReplicaReading]:
        return [
            ReplicaReading(name, rank, host, [group.keys[row] for row in rows], group.figures[rows])
            for name, group in self.groups.items()
            if (rows := doubted.get(name))
        ]


class _GroupRange(NamedTuple):
    squares: dict[str, float]  # of the first replica, by quantity
    lowest: Figures  # over the replicas; empty where there can be none
    highest: Figures


@dataclass(frozen=True)
class Summary:
    """The figures of some ranks. Its size follows the number of different shards, and not of replicas."""

    fault: str | None  # of the lowest rank that has one
    loss_sum: float
    losses: int
    groups: dict[str, _GroupRange]

    @classmethod
    def of(cls, own: RankFigures, refusal: str | None, loss: float | None) -> "Summary":
        groups = {}
        for name, (keys, figures, has_replicas) in own.groups.items():
            squares: dict[str, float] = defaultdict(float)
            for key, norm in zip(keys, figures[:, 0].tolist(), strict=True):
                squares[quantity_of(key)] += norm * norm
            compared = figures if has_replicas else figures[:0]
            groups[name] = _GroupRange(dict(squares), compared, compared)
        return cls(own.fault or refusal, loss or 0.0, int(loss is not None), groups)

    @classmethod
    def combine(cls, parts: Sequence["Summary"]) -> "Summary":
        groups: dict[str, _GroupRange] = {}
        for part in parts:
            for name, new in part.groups.items():
                squares, lowest, highest = groups.get(name, new)
                groups[name] = _GroupRange(
                    squares, np.minimum(lowest, new.lowest), np.maximum(highest, new.highest)
                )
        fault = next((part.fault for part in parts if part.fault), None)
        return cls(fault, sum(part.loss_sum for part in parts), sum(part.losses for part in parts), groups)

    def norms(self) -> dict[str, float]:
        squares: dict[str, float] = defaultdict(float)
        for group in self.groups.values():
            for quantity, square in group.squares.items():
                squares[quantity] += square
        return {quantity: math.sqrt(square) for quantity, square in squares.items()}

    def doubted(self) -> dict[str, list[int]]:
        """By group, the rows on which replicas lie further apart than the tolerance; the furthest only."""
        found = {}
        for name, (_, lowest, highest) in self.groups.items():
            spread = (highest - lowest).max(axis=1)
            if len(rows := np.flatnonzero(spread > REPLICA_TOLERANCE * lowest[:, 0])):
                furthest = np.argsort(lowest[rows, 0] / spread[rows], kind="stable")[:MOST_DOUBTED]
                found[name] = sorted(rows[furthest].tolist())
        return found


def measure(snapshot: StateSnapshot, rank: int, size: int, interpreter: InterpreterTime) -> RankFigures:
    by_shard: dict[tuple[object, int], dict[str, tuple[float, float]]] = defaultdict(dict)
    scratch = torch.empty(_PIECE, dtype=torch.float64, device="cpu")
    for key, copy in snapshot.copies.items():
        values = torch.view_as_real(copy) if copy.is_complex() else copy
        live = snapshot.state.tensors[key]
        is_elsewhere = isinstance(live, DTensor) and live.device_mesh.get_coordinate() is None
        if key in snapshot.state.learned and values.dtype in _MEASURED and not is_elsewhere:
            with interpreter.unless_bulk(copy.nbytes):
                figures = _norm_and_sum(values, scratch)
            if not math.isfinite(figures[0]):
                return RankFigures(f"{key} holds NaN or infinity")
            by_shard[_shard_of(live, rank, size)][key] = figures
    groups = {
        xxhash.xxh3_64_hexdigest(repr((shard, list(found))).encode()): TensorGroup(
            list(found), np.array([*found.values()]), shards < size
        )
        for (shard, shards), found in by_shard.items()
    }
    return RankFigures(None, groups)


def norm_of(copy: Tensor) -> float | None:
    """As `measure` takes it. None for a type that is not measured."""
    values = torch.view_as_real(copy) if copy.is_complex() else copy
    if values.dtype not in _MEASURED:
        return None
    return _norm_and_sum(values, torch.empty(_PIECE, dtype=torch.float64, device="cpu"))[0]


def quantity_of(key: str) -> str:
    return WEIGHTS if key.startswith(MODEL) else f"optimizer's {key.rpartition('.')[2]}"


def _shard_of(tensor: Tensor, rank: int, size: int) -> tuple[object, int]:
    """Which part of the tensor this rank holds, and of how many."""
    if not isinstance(tensor, DTensor):
        return (), 1
    if any(way.is_partial() for way in tensor.placements):
        return rank, size
    mesh = tensor.device_mesh
    places = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    split = tuple((repr(way), place, count) for way, place, count in places if not way.is_replicate())
    return (mesh.mesh_dim_names, mesh.shape, split), math.prod(count for _, _, count in split)


def _norm_and_sum(values: Tensor, scratch: Tensor) -> tuple[float, float]:
    """In double precision, where squares neither overflow nor fall to slow subnormal numbers."""
    square = total = 0.0
    for piece in torch.split(values.view(-1), len(scratch)):
        wide = scratch[: len(piece)].copy_(piece)
        square, total = square + float(wide.dot(wide)), total + float(wide.sum())
    return math.sqrt(square), total

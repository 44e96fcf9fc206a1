"""Passes Python values up and down a binomial tree of the ranks.

A rank talks only to its parent and children, so it holds at most log2(N) connections. gloo's own gather
connects rank 0 to every rank, and its all-reduce takes N hops.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from campaign.node.trainer.side_group import new_side_group, parent_of, subtrees_of

T = TypeVar("T")


class RankTree:
    """All the trainer's processes, joined by a gloo group that training does not use.

    A background thread that shared the training group would interleave its collectives and deadlock.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self._group = new_side_group() if self.size > 1 else None
        self._subtrees = list(subtrees_of(self.rank, self.size))

    def reduce(self, value: T, combine: Callable[[list[T]], T]) -> T:
        """Combine everyone's value, in the order of the ranks. Only rank 0 gets the whole result."""
        below = [pickle.loads(self._receive(ranks.start)) for ranks in self._subtrees]
        result = combine([value, *below])
        if self.rank:
            self._send(pickle.dumps(result), parent_of(self.rank))
        return result

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        if self.size == 1:
            return value
        packed = self._receive(parent_of(self.rank)) if self.rank else pickle.dumps(value)
        for ranks in reversed(self._subtrees):
            self._send(packed, ranks.start)
        return cast(T, pickle.loads(packed)) if self.rank else value

    def scatter(self, values: Sequence[T]) -> T:
        """This rank's entry of rank 0's list."""
        if self.rank:
            values = pickle.loads(self._receive(parent_of(self.rank)))
        for ranks in reversed(self._subtrees):
            self._send(pickle.dumps(values[ranks.start - self.rank : ranks.stop - self.rank]), ranks.start)
        return values[0]

    def send(self, value: object, rank: int) -> None:
        """To any rank, which opens one more connection."""
        self._send(pickle.dumps(value), rank)

    def receive(self, rank: int) -> Any:
        return pickle.loads(self._receive(rank))

    def send_tensor(self, tensor: torch.Tensor, rank: int) -> None:
        dist.send(tensor, rank, self._group)

    def receive_tensor(self, tensor: torch.Tensor, rank: int) -> None:
        dist.recv(tensor, rank, self._group)

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)

    def _send(self, packed: bytes, rank: int) -> None:
        dist.send(torch.tensor([len(packed)], device="cpu"), rank, self._group)
        dist.send(torch.frombuffer(bytearray(packed), dtype=torch.uint8), rank, self._group)

    def _receive(self, rank: int) -> bytes:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, rank, self._group)
        packed = bytearray(int(length))
        dist.recv(torch.frombuffer(packed, dtype=torch.uint8), rank, self._group)
        return bytes(packed)

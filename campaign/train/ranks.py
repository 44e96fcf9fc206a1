"""Runs work on every rank, and raises one rank's error on all, so that none waits in a collective."""

import itertools
import logging
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from campaign.train.errors import one_line
from campaign.train.rank_tree import RankTree

T = TypeVar("T")

log = logging.getLogger(__name__)


class Ranks(RankTree):
    """Work that all ranks do together, or that rank 0 does for all."""

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails anywhere, all raise the lowest such rank's error."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            if (failure := self._first_failure(error)) is error:
                raise
            raise cast(Exception, failure) from None
        if failure := self._first_failure(None):
            raise failure
        return result

    def only_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. All get its error, and the others None for its result."""
        return cast(T, self.each(lambda: work() if self.rank == 0 else None))

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give everyone its result or its error."""
        return self.broadcast(self.only_first(work))

    def gather(self, value: T) -> list[T]:
        """Everyone's value, on rank 0. The others get an empty list."""
        values = self.reduce([value], _concatenate)
        return [] if self.rank else values

    def total(self, counts: Sequence[int]) -> list[int]:
        return self.broadcast(self.reduce(list(counts), _add))

    def any(self, flag: bool) -> bool:
        return self.broadcast(self.reduce(flag, any))

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(f"{message}\n", end="", flush=True)  # one write, so that threads do not split the line

    def _first_failure(self, mine: Exception | None) -> Exception | None:
        own = [] if mine is None else [(self.rank, _portable(mine))]
        for rank, failure in self.broadcast(self.reduce(own, _keep_first)):
            return mine if rank == self.rank else failure
        return None


def _concatenate(parts: list[list[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(parts))


def _keep_first(parts: list[list[T]]) -> list[T]:
    return _concatenate(parts)[:1]


def _add(parts: list[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*parts, strict=True)]


def everywhere(values: Sequence[float], operation: Any) -> list[float]:
    """Each value, reduced over the ranks. Runs on the training group, whose all-reduce scales best."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return list(values)
    on_host = "gloo" in dist.get_backend_config()
    device = None if on_host else torch.accelerator.current_accelerator()
    reduced = torch.tensor(values, dtype=torch.float32, device=device or "cpu")
    dist.all_reduce(reduced, operation)
    return reduced.tolist()


def anywhere(flags: Sequence[bool]) -> list[bool]:
    """Which flags are set on any rank."""
    return [bool(vote) for vote in everywhere(flags, dist.ReduceOp.MAX)]


def _portable(error: Exception) -> Exception:
    """The error if it survives pickling, and else its text in a RuntimeError."""
    try:
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    except Exception as refusal:
        log.debug("Cannot pickle %r for the other ranks: %r", error, refusal)
        return RuntimeError(one_line(error))

"""Runs work on every rank, and raises one rank's error on all, so that none waits in a collective."""

import logging
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from campaign.train.errors import one_line

T = TypeVar("T")

log = logging.getLogger(__name__)


class Ranks:
    """All the trainer's processes, joined by a gloo group that training does not use.

    A background thread that shared the training group would interleave its collectives and deadlock.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.group: dist.ProcessGroup | None = dist.new_group(backend="gloo") if self.size > 1 else None

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails anywhere, all raise the lowest such rank's error."""
        if self.group is None:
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

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give everyone its result or its error."""
        return cast(T, self._broadcast(self.each(lambda: work() if self.rank == 0 else None), 0))

    def gather(self, value: T) -> list[T]:
        """Everyone's value, on rank 0. The others get an empty list."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def total(self, counts: Sequence[int]) -> list[int]:
        summed = torch.tensor(counts, dtype=torch.int64, device="cpu")
        if self.group is not None:
            dist.all_reduce(summed, group=self.group)
        return summed.tolist()

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(f"{message}\n", end="", flush=True)  # one write, so that threads do not split the line

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)

    def _first_failure(self, mine: Exception | None) -> Exception | None:
        lowest = torch.tensor([self.size if mine is None else self.rank], device="cpu")
        dist.all_reduce(lowest, dist.ReduceOp.MIN, group=self.group)
        source = int(lowest)
        if source == self.size:
            return None
        failure = self._broadcast(_portable(mine), source)
        return mine if source == self.rank else failure

    def _broadcast(self, value: T, source: int) -> T:
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, src=source, group=self.group)
        return value if source == self.rank else box[0]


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


def first_cause(error: CheckpointException) -> tuple[int, BaseException]:
    """The lowest rank that failed inside DCP, and its error. `except Exception` misses DCP's wrapper."""
    rank = min(error.failures)
    return rank, error.failures[rank][0]


def _portable(error: Exception | None) -> Exception | None:
    """The error if it survives pickling, and else its text in a RuntimeError."""
    if error is None:
        return None
    try:
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    except Exception as refusal:
        log.debug("Cannot pickle %r for the other ranks: %r", error, refusal)
        return RuntimeError(one_line(error))

"""A training loop's side of the loss guard: it reports each step, and follows a replay or a skip."""

import contextlib
import math
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from campaign.base.errors import BadInput
from campaign.node.trainer.link import report, this_host
from campaign.train import determinism, reporting
from campaign.train.gradients import LocalGradientCheck
from campaign.train.ranks import everywhere


@dataclass(frozen=True)
class Turn:
    """What a rank is to do in one step."""

    share: int  # the part of the batch to train on: the data-parallel rank, except in a replay
    skip: bool  # move past this step's batch, and do not train on it


class Guard:
    """Finds where a NaN began, and lets a campaign tell a bad batch from a bad host.

        guard = Guard(model)
        for step in checkpointer.steps(1000):
            turn = guard.begin(step)
            batch = batch_of(step, turn.share)
            if not turn.skip:
                loss, grad_norm = train(batch)
                guard.report(step, loss, grad_norm)

    Every rank makes the same calls. `ranks_per_share` neighbouring ranks see the same data, as under tensor
    parallelism. With `loss_scaling`, a value that is not finite may be a skipped step, and is only logged.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        deterministic: bool = False,
        loss_scaling: bool = False,
        ranks_per_share: int = 1,
    ) -> None:
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._size = dist.get_world_size() if dist.is_initialized() else 1
        if ranks_per_share < 1 or self._size % ranks_per_share:
            raise BadInput(f"ranks_per_share is {ranks_per_share}, which does not divide {self._size} ranks")
        self._replays, self._skips = reporting.steps_to_replay(), reporting.steps_to_skip()
        self._share = self._rank // ranks_per_share
        # A replay moves each share of the batch one host on, which tells a bad batch from a bad host.
        on_a_host = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        self._rotated = (self._share + math.ceil(on_a_host / ranks_per_share)) % (
            self._size // ranks_per_share
        )
        self._stops = not loss_scaling and not reporting.guard_is_off()
        traced = self._stops and self._size > 1 and reporting.runs_in_a_job()
        self._gradients = LocalGradientCheck(model) if traced and model is not None else None
        self._replay: range | None = None
        self._skip: range | None = None
        self._always, self._mode = contextlib.ExitStack(), contextlib.ExitStack()
        if deterministic or self._replays:
            determinism.prepare()
        if deterministic:
            self._always.enter_context(determinism.deterministic(strict=True))
        if self._rank == 0:
            reporting.announce("steps", "skip", "replay")

    def begin(self, step: int) -> Turn:
        """Call before each step. In a replay, it also switches to deterministic kernels."""
        replay, skip = (
            next((span for span in spans if step in span), None) for spans in (self._replays, self._skips)
        )
        if replay != self._replay:
            self._mode.close()
            if replay:
                self._begin_replay(step, replay[-1])
        if skip and skip != self._skip:
            self._say(f"skipping the batches of steps {step} to {skip[-1]}, on which training fell twice")
        if skip and self._rank == 0:
            report({"kind": "steps", "rows": [(step, None, None)]})
        self._replay, self._skip = replay, skip
        if self._gradients:
            self._gradients.forget()
        return Turn(self._rotated if replay else self._share, skip is not None)

    def report(
        self, step: int, loss: Tensor | float, grad_norm: Tensor | float | None = None, *, log: bool = True
    ) -> float:
        """Take this rank's own loss, before any reduction, and return the mean over the ranks.

        Rank 0 logs the step if `log`. If a value is NaN or infinite on any rank, all raise
        FloatingPointError, and a campaign rolls back.
        """
        own, norm = _number(loss), None if grad_norm is None else _number(grad_norm)
        norm_is_finite = norm is None or math.isfinite(norm)
        is_finite = math.isfinite(own) and (self._gradients.all_finite() if self._gradients else True)
        # Reported before the all-reduce, since the first one to leave ends the attempt.
        if self._stops and not (is_finite and (norm_is_finite or self._size > 1)):
            reporting.report_origin(step, this_host())
        mean, any_not_finite = everywhere(
            [own / self._size, float(not (is_finite and norm_is_finite))], dist.ReduceOp.SUM
        )
        if self._rank == 0:
            report({"kind": "steps", "rows": [(step, mean, norm)]})
        if log or (any_not_finite and self._stops):
            self._say(
                f"step: {step}  loss: {mean:.5g}" + ("" if norm is None else f"  grad_norm: {norm:.5g}")
            )
        if any_not_finite and self._stops:
            where = "" if is_finite or self._size == 1 else f", first on rank {self._rank} ({this_host()})"
            raise FloatingPointError(f"the loss or its gradient is NaN or infinite at step {step}{where}")
        return mean

    def close(self) -> None:
        """Put torch's choice of kernels back as it was."""
        self._mode.close()
        self._always.close()
        self._replay = None

    def _begin_replay(self, first: int, last: int) -> None:
        how = " deterministically" if determinism.for_a_replay(self._mode) else ""
        if self._rotated != self._share:
            how += ", each host on another's share of the batches"
        self._say(f"replaying steps {first} to {last}{how}")

    def _say(self, message: str) -> None:
        if self._rank == 0:
            print(f"{message}\n", end="", flush=True)


def _number(value: Tensor | float) -> float:
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return float(value.detach() if isinstance(value, torch.Tensor) else value)

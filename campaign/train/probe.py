"""Checks a snapshot for NaN, runaway norms and replicas that disagree, before any of it is written."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.node.trainer.link import report, this_host
from campaign.train import reporting
from campaign.train.figures import REPLICA_TOLERANCE, WEIGHTS, RankFigures, ReplicaReading, Summary, measure
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.ranks import Ranks
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import same_randomness

WEIGHT_FACTOR = 10.0  # either way
OPTIMIZER_FACTOR = 1e6  # upwards; a second moment grows with the square of a spike that may well heal
LAST_CHECKED = "last_checked"  # in a save on failure's record: the last one that the user's checks saw
LOSS_RISE = 0.5  # of the loss on the fixed batch, and at least this much


class CheckpointRejected(CampaignError):
    """Why a checkpoint failed its probe."""

    hosts: Sequence[str] = ()  # of the replicas that differ from most others


@dataclass(frozen=True)
class UserChecks:
    """What the user's functions said of the live model, on one rank."""

    passed: bool = True
    loss: float | None = None


@dataclass(frozen=True)
class TakenSnapshot:
    """What the training thread hands to the background, for a save or for the mirror."""

    step: int
    snapshot: StateSnapshot
    checks: UserChecks
    began: float  # on the monotonic clock
    stall: float  # seconds for which training has stood still
    released: threading.Event  # to be set once the snapshot may be overwritten


class CheckpointProbe:
    """Decides whether a snapshot may become a checkpoint. Each rank measures its shards, and rank 0 decides.

    Without `compares`, neither norms nor replicas are compared.
    """

    def __init__(
        self,
        ranks: Ranks,
        compares: bool,
        check: Callable[[], bool] | None,
        fixed_loss: Callable[[], Tensor | float] | None,
    ) -> None:
        self.previous: Record = {}  # the bookkeeping of the last checkpoint that was loaded or committed
        self._ranks, self.compares, self._check, self._fixed_loss = ranks, compares, check, fixed_loss

    def run_user_checks(self, model: nn.Module) -> UserChecks:
        """Call the user's functions, on the training thread.

        Modes and random state are put back, or the timing of saves would change the run's result.
        """
        if not self._check and not self._fixed_loss:
            return UserChecks()
        modes = {module: module.training for module in model.modules()}
        model.eval()
        with torch.no_grad(), same_randomness():
            loss = float(self._fixed_loss()) if self._fixed_loss else None
            passed = self._check() if self._check else True
        for module, training in modes.items():
            module.training = training
            if isinstance(module, FSDPModule):
                module.reshard()
        return UserChecks(passed is None or bool(passed), loss)

    def examine(self, taken: TakenSnapshot, interpreter: InterpreterTime, tells_job: bool = True) -> Record:
        """Figures for the bookkeeping. If it fails, every rank raises, and `tells_job` has it rolled back."""
        ranks, checks = self._ranks, taken.checks
        own = ranks.each(lambda: measure(taken.snapshot, ranks.rank, ranks.size, interpreter))
        summary = ranks.reduce(Summary.of(own, _refusal(checks, ranks.rank), checks.loss), Summary.combine)
        # Each replica's own figures travel only for tensors whose replicas are not all close.
        doubted = ranks.broadcast(summary.doubted() if self.compares and not summary.fault else {})
        readings = ranks.gather(own.readings(doubted, ranks.rank, this_host())) if doubted else []

        return self._decide(taken.step, summary, [each for some in readings for each in some], tells_job)

    def examine_norms(self, step: int, norms: dict[str, float]) -> Record:
        """For a save on failure, on one rank. The user's checks need all, so they wait for the resume."""
        figures: Record = {"norms": norms}
        if reason := rejection_reason({"step": step, **figures}, self.previous):
            raise CheckpointRejected(f"it failed its probe: {reason}")
        checked = {key: self.previous[key] for key in ("step", "fixed_loss") if key in self.previous}
        return figures | {LAST_CHECKED: self.previous.get(LAST_CHECKED, checked)}

    def catch_up(self, step: int, model: nn.Module) -> None:
        """After the first step from a save on failure: run the user's checks, which that has not had."""
        loaded, checks = self.previous, self.run_user_checks(model)
        self.previous = loaded[LAST_CHECKED]
        summary = Summary.of(RankFigures(), _refusal(checks, self._ranks.rank), checks.loss)
        figures = self._decide(step, self._ranks.reduce(summary, Summary.combine), [])
        self.previous = figures | {"step": loaded["step"], "norms": loaded["norms"]}

    def _decide(
        self, step: int, summary: Summary, readings: Sequence[ReplicaReading], tells_job: bool = True
    ) -> Record:
        def decide() -> Record:
            try:
                return self._check_figures(step, summary, readings)
            except CheckpointRejected as error:
                if not tells_job:
                    raise
                for host in error.hosts:
                    reporting.report_origin(step, host)
                reason = f"The checkpoint of step {step} failed its probe: {error}."
                trusted = self.previous.get("step", 0)
                report({"kind": "rejected", "step": step, "trusted": trusted, "reason": reason})
                raise

        return self._ranks.first(decide)

    def _check_figures(self, step: int, summary: Summary, readings: Sequence[ReplicaReading]) -> Record:
        if summary.fault:
            raise CheckpointRejected(summary.fault)
        replicas: dict[str, list[ReplicaReading]] = defaultdict(list)
        for reading in readings:
            replicas[reading.group].append(reading)
        for holders in replicas.values():
            _compare_replicas(holders)
        figures: Record = {"norms": summary.norms()}
        if summary.losses:
            figures["fixed_loss"] = summary.loss_sum / summary.losses
        before = self.previous if self.compares else self.previous | {"norms": {}}
        if reason := rejection_reason({"step": step, **figures}, before):
            raise CheckpointRejected(reason)
        return figures


def _refusal(checks: UserChecks, rank: int) -> str | None:
    return None if checks.passed else f"`check` refused it on rank {rank}"


def rejection_reason(now: Record, before: Record) -> str | None:
    """How one checkpoint's figures differ from those of the one before, if training cannot explain it."""
    loss, old_loss = now.get("fixed_loss"), before.get("fixed_loss")
    if loss is not None and not math.isfinite(loss):
        return "the fixed batch scores NaN or infinity"
    if loss is not None and old_loss is not None and loss > old_loss + LOSS_RISE * max(1, abs(old_loss)):
        return f"the fixed batch scores {loss:.4g}, up from {old_loss:.4g} in the previous checkpoint"
    # Under a linear warm-up, weights move with the square of the step. Late in a run this is 1.
    early_factor = max(1, now["step"] / max(1, before.get("step", 0))) ** 2
    for name, old in before.get("norms", {}).items():
        new = now["norms"].get(name, old)
        # Below 1, ratios mean nothing: moments decay to zero while all of GRPO's groups agree.
        growth = max(1, new) / max(1, old)
        limit = early_factor * (WEIGHT_FACTOR if name == WEIGHTS else OPTIMIZER_FACTOR)
        if growth > limit or (name == WEIGHTS and growth < 1 / limit):
            return f"the norm of the {name} is {new:.4g}, against {old:.4g} in the previous checkpoint"
    return None


def _compare_replicas(holders: Sequence[ReplicaReading]) -> None:
    figures = np.stack([share.figures for share in holders])
    usual = np.median(figures, axis=0)
    differs = np.asarray((np.abs(figures - usual) > REPLICA_TOLERANCE * usual[:, :1]).any(axis=2))
    if not differs.any():
        return
    name = holders[0].keys[int(differs.any(axis=0).argmax())]
    odd = [share for share, row in zip(holders, differs, strict=True) if row.any()]
    if 2 * len(odd) >= len(holders):
        raise CheckpointRejected(f"the {len(holders)} replicas of {name} disagree")
    error = CheckpointRejected(
        f"{name} on rank {odd[0].rank} ({odd[0].host}) differs from its other replicas"
    )
    error.hosts = [share.host for share in odd]
    raise error

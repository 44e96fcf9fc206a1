"""Checks a snapshot for NaN, runaway norms and replicas that disagree, before any of it is written."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.node.trainer.link import report, this_host
from campaign.train import reporting
from campaign.train.ranks import Ranks
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import MODEL, same_randomness

WEIGHTS = "weights"
WEIGHT_FACTOR = 10.0  # either way
OPTIMIZER_FACTOR = 1e6  # upwards; a second moment grows with the square of a spike that may well heal
LOSS_RISE = 0.5  # of the loss on the fixed batch, and at least this much
REPLICA_TOLERANCE = (
    1e-4  # of a tensor's norm; fast kernels let tensor-parallel replicas differ in the last bits
)

_MEASURED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PIECE = 1 << 18  # elements


class CheckpointRejected(CampaignError):
    """Why a checkpoint failed its probe."""


@dataclass(frozen=True)
class UserChecks:
    """What the user's functions said of the live model, on one rank."""

    passed: bool = True
    loss: float | None = None


@dataclass(frozen=True)
class _TensorGroup:
    """Tensors that are sharded over the ranks in the same way."""

    keys: list[str]
    figures: NDArray[np.float64]  # each one's norm and sum


@dataclass(frozen=True)
class _RankFigures:
    """What one rank has measured. `fault` names a tensor that is not finite."""

    rank: int
    host: str
    checks: UserChecks
    fault: str | None = None
    groups: dict[str, _TensorGroup] = field(default_factory=dict)  # ranks that have the same key are replicas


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
        self._ranks, self._compares, self._check, self._fixed_loss = ranks, compares, check, fixed_loss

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

    def examine(self, step: int, snapshot: StateSnapshot, checks: UserChecks) -> Record:
        """Figures for the bookkeeping. If it fails, every rank raises and the loss guard is told."""
        ranks = self._ranks
        shares = ranks.gather(ranks.each(lambda: _measure(snapshot, ranks.rank, checks)))

        def decide() -> Record:
            try:
                return self._check_figures(step, shares)
            except CheckpointRejected as error:
                reason = f"The checkpoint of step {step} failed its probe: {error}."
                trusted = self.previous.get("step", 0)
                report({"kind": "rejected", "step": step, "trusted": trusted, "reason": reason})
                raise

        return ranks.first(decide)

    def _check_figures(self, step: int, shares: Sequence[_RankFigures]) -> Record:
        for share in shares:
            if share.fault:
                raise CheckpointRejected(share.fault)
            if not share.checks.passed:
                raise CheckpointRejected(f"`check` refused it on rank {share.rank}")
        replicas: dict[str, list[_RankFigures]] = defaultdict(list)
        for share in shares:
            for key in share.groups:
                replicas[key].append(share)
        squares: dict[str, float] = defaultdict(float)
        for key, holders in replicas.items():
            if self._compares and len(holders) > 1:
                _compare_replicas(step, key, holders)
            group = holders[0].groups[key]
            for name, norm in zip(group.keys, group.figures[:, 0].tolist(), strict=True):
                squares[_quantity(name)] += norm * norm
        figures: Record = {"norms": {name: math.sqrt(square) for name, square in squares.items()}}
        if losses := [share.checks.loss for share in shares if share.checks.loss is not None]:
            figures["fixed_loss"] = sum(losses) / len(losses)
        before = self.previous if self._compares else self.previous | {"norms": {}}
        if reason := rejection_reason({"step": step, **figures}, before):
            raise CheckpointRejected(reason)
        return figures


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


def _quantity(key: str) -> str:
    return WEIGHTS if key.startswith(MODEL) else f"optimizer's {key.rpartition('.')[2]}"


def _compare_replicas(step: int, key: str, holders: Sequence[_RankFigures]) -> None:
    figures = np.stack([share.groups[key].figures for share in holders])
    usual = np.median(figures, axis=0)
    differs = np.asarray((np.abs(figures - usual) > REPLICA_TOLERANCE * usual[:, :1]).any(axis=2))
    if not differs.any():
        return
    name = holders[0].groups[key].keys[int(differs.any(axis=0).argmax())]
    odd = [share for share, row in zip(holders, differs, strict=True) if row.any()]
    if 2 * len(odd) >= len(holders):
        raise CheckpointRejected(f"the {len(holders)} replicas of {name} disagree")
    for share in odd:
        reporting.report_origin(step, share.host)
    raise CheckpointRejected(f"{name} on rank {odd[0].rank} ({odd[0].host}) differs from its other replicas")


def _measure(snapshot: StateSnapshot, rank: int, checks: UserChecks) -> _RankFigures:
    by_shard: dict[object, dict[str, tuple[float, float]]] = defaultdict(dict)
    scratch = torch.empty(_PIECE, dtype=torch.float64, device="cpu")
    for key, copy in snapshot.copies.items():
        values = torch.view_as_real(copy) if copy.is_complex() else copy
        if key in snapshot.state.learned and values.dtype in _MEASURED:
            figures = _norm_and_sum(values, scratch)
            if not math.isfinite(figures[0]):
                return _RankFigures(rank, this_host(), checks, f"{key} holds NaN or infinity")
            by_shard[_shard_identity(snapshot.state.tensors[key], rank)][key] = figures
    groups = {
        xxhash.xxh3_64_hexdigest(repr((shard, list(found))).encode()): _TensorGroup(
            list(found), np.array([*found.values()])
        )
        for shard, found in by_shard.items()
    }
    return _RankFigures(rank, this_host(), checks, None, groups)


def _shard_identity(tensor: Tensor, rank: int) -> object:
    """Which part of the tensor this rank holds. Of ranks that hold the same, DCP saves only one."""
    if not isinstance(tensor, DTensor):
        return ()
    if any(way.is_partial() for way in tensor.placements):
        return rank
    mesh = tensor.device_mesh
    places = zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
    split = tuple((repr(way), place) for way, place in places if not way.is_replicate())
    return mesh.mesh_dim_names, mesh.shape, split


def _norm_and_sum(values: Tensor, scratch: Tensor) -> tuple[float, float]:
    """In double precision, where squares neither overflow nor fall to slow subnormal numbers."""
    square = total = 0.0
    for piece in torch.split(values.view(-1), len(scratch)):
        wide = scratch[: len(piece)].copy_(piece)
        square, total = square + float(wide.dot(wide)), total + float(wide.sum())
    return math.sqrt(square), total

"""One optimizer update: accumulate, clip, step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train import Guard
from campaign_recipes.catalog import Training
from campaign_recipes.model.policy import Batch, Policy
from campaign_recipes.model.tensor_parallel import Unsplit

_LONGEST_WARMUP = 2000
_WSD_DECAY = 0.2


def schedule(arguments: Training, step: int, steps: int) -> float:
    """The learning rate of `step`, counted from 1, as a fraction of the peak."""
    warmup = arguments.warmup_steps
    warmup = min(steps // 20, _LONGEST_WARMUP) if warmup is None else warmup
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / max(1, steps - warmup - 1)
    left = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "constant": 1.0,
        "wsd": min(1.0, (1 - done) / _WSD_DECAY),
    }[arguments.schedule]
    return arguments.min_lr_ratio + (1 - arguments.min_lr_ratio) * left


class Learner:
    """Owns the optimizer, and makes each update under the loss guard."""

    def __init__(self, policy: Policy, arguments: Training, steps: int, peak_lr: float) -> None:
        self.policy, self.steps, self.peak_lr, self._arguments = policy, steps, peak_lr, arguments
        self._parameters = [each for each in policy.model.parameters() if each.requires_grad]
        matrices = [each for each in self._parameters if each.ndim > 1]
        vectors = [each for each in self._parameters if each.ndim <= 1]
        mesh = policy.layout.tensor_mesh
        # Older torch cannot update parameters that lie on different meshes in one kernel.
        groups = [{"params": matrices}, {"params": vectors}]
        self.optimizer = torch.optim.AdamW(groups, fused=mesh is None, foreach=False)
        self._unsplit = Unsplit(policy.model, mesh) if mesh else None
        self.guard = Guard(
            policy.model, deterministic=arguments.deterministic, ranks_per_share=arguments.tensor_parallel
        )
        self._step = 0

    def begin(self, step: int) -> float:
        """Set this step's hyperparameters from the arguments, which beat a checkpoint's. Returns the rate."""
        self._step, lr = step, self.peak_lr * schedule(self._arguments, step, self.steps)
        for group, decay in zip(
            self.optimizer.param_groups, (self._arguments.weight_decay, 0.0), strict=True
        ):
            group.update(lr=lr, betas=tuple(self._arguments.betas), weight_decay=decay)
        return lr

    def update(self, batches: Sequence[Batch], token_losses: Callable[[Batch], Tensor]) -> dict[str, float]:
        """Descend the mean loss over every rank's scored tokens, however they fall into ranks and passes.

        Besides the metrics, it returns the counts of `targets`, of all `tokens`, and of `pairs` of tokens.
        """
        layout, model = self.policy.layout, self.policy.model
        lengths = [length for batch in batches for length in batch.lengths]
        targets, tokens, pairs = layout.total(
            [sum(len(batch.targets) for batch in batches), sum(lengths), sum(each**2 for each in lengths)]
        )
        loss = torch.zeros((), device=layout.device)
        for batch in batches:
            if layout.replicas > 1:
                model.set_requires_all_reduce(batch is batches[-1])
            share = token_losses(batch).sum() / max(1, targets)
            torch.autograd.backward(share)
            loss += share.detach()
        with torch.no_grad():
            if self._unsplit:
                self._unsplit.reconcile_gradients()
            norm = self._clip()
        mean = self.guard.report(self._step, loss.item() * layout.data_size, norm, log=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": mean, "grad_norm": norm, "targets": targets, "tokens": tokens, "pairs": pairs}

    def _clip(self) -> float:
        """`clip_grad_norm_` cannot mix gradients that lie on different meshes."""
        layout = self.policy.layout
        by_pieces: dict[int, list[Tensor]] = defaultdict(list)
        for gradient in (each.grad for each in self._parameters if each.grad is not None):
            by_pieces[_pieces(gradient)].append(
                gradient.to_local() if isinstance(gradient, DTensor) else gradient
            )
        square = torch.zeros((), device=layout.device)
        for pieces, gradients in by_pieces.items():
            square += torch.nn.utils.get_total_norm(gradients) ** 2 * (pieces / layout.world_size)
        if layout.world_size > 1:
            dist.all_reduce(square)
        norm = math.sqrt(square.item())
        if 0 < self._arguments.max_grad_norm < norm:
            for gradients in by_pieces.values():
                torch._foreach_mul_(gradients, self._arguments.max_grad_norm / norm)
        return norm


def _pieces(tensor: Tensor) -> int:
    """How many different parts of it the ranks hold."""
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(
        tensor.device_mesh.size(axis) for axis, way in enumerate(tensor.placements) if not way.is_replicate()
    )

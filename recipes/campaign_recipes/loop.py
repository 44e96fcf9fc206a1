"""The loop that pretrain, sft and grpo share."""

import functools
import math
import os
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from campaign.node.trainer.link import report
from campaign.train import Checkpointer
from campaign_recipes.catalog import Training
from campaign_recipes.context import Context, output
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.model.export import export
from campaign_recipes.model.policy import Policy
from campaign_recipes.optimizer import Learner

Metrics = dict[str, float]
T = TypeVar("T")

_SMALL_SAVE_EVERY = 50
_SMALL_LOG_EVERY = 10
_LONGEST_SILENCE = 5.0  # seconds, unless the user set `log_every`


def new_learner(context: Context, arguments: Training, *, lr: float, small_lr: float) -> Learner:
    output("hf")  # fail now rather than after training
    resuming = bool(os.environ.get("CAMPAIGN_RESUME") and os.environ.get("CAMPAIGN_CHECKPOINTS"))
    policy = context.policy(resuming=resuming, recompute=arguments.activation_checkpointing)
    return Learner(policy, arguments, arguments.lr or (small_lr if context.small else lr))


def supervised_update(learner: Learner, samples: list[TokenSequence]) -> Metrics:
    """One update towards the samples' scored tokens."""
    policy = learner.policy
    if not policy.model.training:
        policy.model.train()
    return learner.update(policy.batches(samples), lambda batch: -policy.log_probs(batch))


def train(
    context: Context,
    arguments: Training,
    learner: Learner,
    data: Any,
    draw: Callable[[], T],
    learn: Callable[[int, T], Metrics],
    fixed_batch: list[TokenSequence] | None = None,
) -> None:
    """Resume, `draw` a batch and `learn` from it in each remaining step, and export.

    `data` holds the position in the data. Each checkpoint is probed with this rank's `fixed_batch`.
    """
    policy = learner.policy
    context.say(
        f"training {context.source.config.model_type} with {context.parameters:,} parameters "
        f"in {policy.dtype} on {context.layout}: "
        f"{arguments.steps} steps of {arguments.batch_size} rows, peak rate {learner.peak_lr:g}"
    )
    log = _Log(context, arguments)
    with Checkpointer(
        policy.model,
        learner.optimizer,
        {"data": data, "threads": _Threads(context.layout.device)},
        every_steps=arguments.save_every or (_SMALL_SAVE_EVERY if context.small else None),
        files=context.ranks.each(lambda: context.source.files() if context.ranks.rank == 0 else {}),
        fixed_loss=None if fixed_batch is None else functools.partial(_mean_loss, policy, fixed_batch),
    ) as checkpointer:
        for step in checkpointer.steps(arguments.steps):
            turn = learner.guard.begin(step)
            context.layout.data_rank = turn.share
            _seed(arguments.seed, step, turn.share)
            batch = draw()
            if not turn.skip:
                lr = learner.begin(step)
                log.record(step, learn(step, batch) | {"lr": lr})
        learner.guard.close()
        # Still inside, so that a late stop signal does not cut the export short.
        dtype = torch.bfloat16 if arguments.export_precision == "bf16" else torch.float32
        export(policy.model, context.source, output("hf"), dtype, context.ranks)
    context.say(f"exported checkpoint-{arguments.steps}-hf")


def _mean_loss(policy: Policy, samples: list[TokenSequence]) -> float:
    own = -sum(policy.log_probs(batch).sum().item() for batch in policy.batches(samples))
    loss, tokens = policy.layout.total([float(own), float(sum(sample.targets for sample in samples))])
    return loss / max(1, tokens)


def _seed(seed: int, step: int, data_rank: int) -> None:
    """Randomness follows from the step, so tensor-parallel neighbours agree on it even after resharding."""
    mixed = int(np.random.SeedSequence([seed, step, data_rank]).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    torch.manual_seed(mixed)


class _Threads:
    """On a CPU the number of threads sets the order of sums, so a resumed run keeps the first attempt's."""

    def __init__(self, device: torch.device) -> None:
        self._matters = device.type == "cpu"

    def state_dict(self) -> dict[str, int | None]:
        return {"count": torch.get_num_threads() if self._matters else None}

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        if self._matters and state["count"] and state["count"] <= (os.cpu_count() or 1):
            torch.set_num_threads(state["count"])


class _Log:
    """Prints the step lines, and stops a run whose loss is not finite."""

    def __init__(self, context: Context, arguments: Training) -> None:
        self._say, self._arguments, self._is_leader = context.say, arguments, context.ranks.rank == 0
        self._every = arguments.log_every or (_SMALL_LOG_EVERY if context.small else 1)
        self._since: float | None = None
        self._tokens = 0.0

    def record(self, step: int, metrics: Metrics) -> None:
        now = time.monotonic()
        self._tokens += metrics.pop("tokens")
        if self._is_leader:
            report({"kind": "metrics", "step": step, "values": metrics})
        finite = math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])
        overdue = self._since is None or (
            not self._arguments.log_every and now - self._since > _LONGEST_SILENCE
        )
        if overdue or not finite or step % self._every == 0 or step == self._arguments.steps:
            line = f"step: {step}  " + "  ".join(f"{name}: {value:.5g}" for name, value in metrics.items())
            self._say(line + (f"  tokens/s: {self._tokens / (now - self._since):.0f}" if self._since else ""))
            self._since, self._tokens = now, 0.0
        if not finite:  # only with the guard off; there is still nothing to go on with
            raise FloatingPointError(f"the loss or its gradient is NaN or infinite at step {step}")

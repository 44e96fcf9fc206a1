"""The loop that pretrain, sft and grpo share."""

import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from campaign.node.trainer.link import report
from campaign.node.trainer.protocol import TrainerReport
from campaign.train import Checkpointer
from campaign_recipes.catalog import Lora, Training
from campaign_recipes.context import Context, output
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.model.export import export
from campaign_recipes.optimizer import Learner
from campaign_recipes.throughput import Throughput
from campaign_recipes.validation import loss_on

Metrics = dict[str, float]
T = TypeVar("T")

_SMALL_SAVE_EVERY = 50
_SMALL_LOG_EVERY = 10
_LONGEST_SILENCE = 5.0  # seconds, unless the user set `log_every`
_VALIDATIONS = 10  # in a run, unless the user set `validate_every`
_LORA_LR_FACTOR = 10


@dataclass(frozen=True)
class TrainingTask(Generic[T]):
    """What a recipe gives the loop."""

    data: Any  # holds the position in the data
    draw: Callable[[], T]  # this rank's part of the next batch
    learn: Callable[[int, T], Metrics]
    validate: Callable[[], Metrics] | None = None
    fixed_batch: list[TokenSequence] | None = None  # this rank's, with which each checkpoint is probed


def new_learner(
    context: Context, arguments: Training, steps: int, *, lr: float, small_lr: float, lora: Lora | None = None
) -> Learner:
    output("hf")  # fail now rather than after training
    resuming = bool(os.environ.get("CAMPAIGN_RESUME") and os.environ.get("CAMPAIGN_CHECKPOINTS"))
    policy = context.policy(resuming=resuming, recompute=arguments.activation_checkpointing, lora=lora)
    usual = small_lr if context.small else lr * (_LORA_LR_FACTOR if lora else 1)
    return Learner(policy, arguments, steps, arguments.lr or usual)


def supervised_update(learner: Learner, samples: list[TokenSequence]) -> Metrics:
    """One update towards the samples' scored tokens."""
    policy = learner.policy
    if not policy.model.training:
        policy.model.train()
    return learner.update(policy.batches(samples), lambda batch: -policy.log_probs(batch))


def train(context: Context, arguments: Training, learner: Learner, task: TrainingTask[T]) -> None:
    """Resume, draw a batch and learn from it in each remaining step, and export."""
    policy, steps, fixed = learner.policy, learner.steps, task.fixed_batch
    context.say(
        f"training {context.source.config.model_type} with {context.parameters:,} parameters "
        f"in {policy.dtype} on {context.layout}: "
        f"{steps} steps of {arguments.batch_size} rows, peak rate {learner.peak_lr:g}"
    )
    adapter_file = policy.adapters.config_file() if policy.adapters else {}
    if policy.adapters:
        trained = sum(each.numel() for each in policy.model.parameters() if each.requires_grad)
        context.say(f"LoRA: {trained:,} parameters in {len(policy.adapters.names)} layers are trained")
    if getattr(context.source.config.get_text_config(), "router_aux_loss_coef", None):
        context.say("warning: router_aux_loss_coef is not applied, so nothing balances the experts' load")
    log = _Log(context, arguments, learner)
    validate_every = arguments.validate_every or math.ceil(steps / _VALIDATIONS)
    with Checkpointer(
        policy.model,
        learner.optimizer,
        {"data": task.data, "threads": _FirstAttempt(context)},
        every_steps=arguments.save_every or (_SMALL_SAVE_EVERY if context.small else None),
        files=context.ranks.each(
            lambda: context.source.files() | adapter_file if context.ranks.rank == 0 else {}
        ),
        fixed_loss=None if fixed is None else lambda: loss_on(policy, [fixed])["loss"],
    ) as checkpointer:
        for step in checkpointer.steps(steps):
            if context.packing:
                policy.pack(check=step == 1)  # only now are the weights there
            # After that step has ended: a collective inside it would rule out its save on failure.
            if task.validate and step > 1 and (step - 1) % validate_every == 0:
                log.validate(step - 1, task.validate)
            turn = learner.guard.begin(step)
            context.layout.data_rank = turn.share
            _seed(arguments.seed, step, turn.share)
            log.begin()
            batch = task.draw()
            if not turn.skip:
                lr = learner.begin(step)
                log.record(step, task.learn(step, batch) | {"lr": lr})
        learner.guard.close()
        # Still inside, so that a late stop signal does not cut these short.
        if task.validate:
            log.validate(steps, task.validate)
        dtype = torch.bfloat16 if arguments.export_precision == "bf16" else torch.float32
        export(policy, context.source, output("hf"), dtype, context.ranks)
    context.say(
        f"exported the model of {steps} steps" if arguments.epochs else f"exported checkpoint-{steps}-hf"
    )


def _seed(seed: int, step: int, data_rank: int) -> None:
    """Randomness follows from the step, so tensor-parallel neighbours agree on it even after resharding."""
    mixed = int(np.random.SeedSequence([seed, step, data_rank]).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    torch.manual_seed(mixed)


class _FirstAttempt:
    """What a resumed run keeps of the first attempt's surroundings.

    On a CPU the number of threads sets the order of sums, and a chat template may write the date.
    """

    def __init__(self, context: Context) -> None:
        self._on_cpu, self._template = context.layout.device.type == "cpu", context.encoder.template

    def state_dict(self) -> dict[str, Any]:
        threads = torch.get_num_threads() if self._on_cpu else None
        return {"count": threads, "date": self._template.now.isoformat()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "date" in state:  # the first release stored none
            self._template.now = datetime.fromisoformat(state["date"])
        if self._on_cpu and state["count"] and state["count"] <= (os.cpu_count() or 1):
            torch.set_num_threads(state["count"])


class _Log:
    """Reports each step's metrics, prints the step lines, and stops a run whose loss is not finite."""

    def __init__(self, context: Context, arguments: Training, learner: Learner) -> None:
        self._say, self._arguments, self._is_leader = context.say, arguments, context.ranks.rank == 0
        self._learner, self._throughput = learner, Throughput(learner.policy, arguments.peak_tflops)
        self._say(self._throughput.basis)
        self._every = arguments.log_every or (_SMALL_LOG_EVERY if context.small else 1)
        self._passes = getattr(arguments, "updates_per_step", 1)
        self._printed_at: float | None = None
        self._timed_from: float | None = None  # the last step's end, so that saves count as time
        self._unprinted = np.zeros(3)  # tokens, operations and seconds

    def begin(self) -> None:
        self._timed_from = self._timed_from or time.perf_counter()

    def record(self, step: int, metrics: Metrics) -> None:
        now, throughput = time.perf_counter(), self._throughput
        tokens, targets, pairs = (metrics.pop(name) for name in ("tokens", "targets", "pairs"))
        work = (
            tokens,
            self._passes * throughput.operations(tokens, targets, pairs),
            now - (self._timed_from or 0),
        )
        self._timed_from, self._unprinted = now, self._unprinted + work
        self._report({"kind": "metrics", "step": step, "values": metrics | throughput.rates(*work)})
        finite = math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])
        overdue = self._printed_at is None or (
            not self._arguments.log_every and now - self._printed_at > _LONGEST_SILENCE
        )
        if overdue or not finite or step % self._every == 0 or step == self._learner.steps:
            self._say(f"step: {step}  {_listed(metrics | throughput.rates(*self._unprinted))}")
            self._printed_at, self._unprinted = now, np.zeros(3)
        if not finite:  # only with the guard off; there is still nothing to go on with
            raise FloatingPointError(f"the loss or its gradient is NaN or infinite at step {step}")

    def validate(self, step: int, score: Callable[[], Metrics]) -> None:
        self._report({"kind": "phase", "name": "evaluation"})
        with self._learner.policy.scoring():
            metrics = {f"validation_{name}": value for name, value in score().items()}
        self._report({"kind": "metrics", "step": step, "values": metrics})
        self._report({"kind": "phase", "name": None})
        self._say(f"validation after step {step}  {_listed(metrics)}")
        self._timed_from = None

    def _report(self, message: TrainerReport) -> None:
        if self._is_leader:
            report(message)


def _listed(metrics: Metrics) -> str:
    return "  ".join(f"{name}: {value:.5g}" for name, value in metrics.items())

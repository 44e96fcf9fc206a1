"""Group relative policy optimization: sample several answers to a prompt, and favour the better ones."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from campaign_recipes.catalog import Reinforce
from campaign_recipes.context import Context, started
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import Row
from campaign_recipes.data.mixture import RowBatches
from campaign_recipes.data.rows import Rows
from campaign_recipes.loop import Metrics, TrainingTask, new_learner, train
from campaign_recipes.model import lora
from campaign_recipes.model.policy import Batch
from campaign_recipes.model.sampling import complete
from campaign_recipes.rewards import RewardSum
from campaign_recipes.validation import held_out

Prompt = tuple[Example, list[int]]


def run(**given: Any) -> None:
    arguments = Reinforce(**given)
    with started(arguments) as context:
        rounds = _Rounds(context, arguments)
        train(context, arguments, rounds.learner, rounds.task)


def advantages(rewards: Tensor) -> Tensor:
    """Each row of `rewards` is one prompt's group. A group that agrees teaches nothing."""
    rewards = rewards.double()
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).float()


def clipped_loss(log_probs: Tensor, sampled: Tensor, advantage: Tensor, clip_ratio: float) -> Tensor:
    ratio = (log_probs - sampled).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_ratio, 1 + clip_ratio) * advantage)


def divergence(log_probs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of the KL divergence that is never negative."""
    gap = (reference - log_probs).clamp(max=20)  # one very unlikely token must not overflow the gradient
    return gap.exp() - gap - 1


class _Rounds:
    """The model stays in eval mode: with dropout, a sample's probability would change between two looks."""

    def __init__(self, context: Context, arguments: Reinforce) -> None:
        self._context, self._arguments = context, arguments
        self._reward = RewardSum(arguments.reward_weights)
        self._limit = context.answer_length(arguments)
        self._count = arguments.batch_size * arguments.group_size
        self._mixture, steps = context.training_rows("grpo", self._interpret)
        validation = held_out(context, arguments, self._interpret, self._prompt)
        self._reference = context.policy() if arguments.kl and not arguments.lora else None
        self.learner = new_learner(context, arguments, steps, lr=1e-6, small_lr=3e-4, lora=arguments.lora)
        batches = RowBatches(arguments.batch_size, self._share, self._prompts)
        validate = (lambda: self._validate(validation())) if validation else None
        self.task = TrainingTask(batches, batches.draw, self._advance, validate)

    def _share(self) -> range:
        """Of a step's samples. A group may span ranks, so that few prompts can occupy many."""
        return self._context.layout.share(self._count)

    def _interpret(self, row: Row) -> Example:
        encoder = self._context.encoder
        example = encoder.check(examples.example(row), answered=False)
        return self._reward.check(encoder.with_written_calls(example))

    def _prompt(self, rows: Rows[Example], index: int, example: Example) -> Prompt:
        return example, self._context.prompt(rows, index, example, self._limit)

    def _prompts(self, places: range, mine: range) -> list[Prompt]:
        groups = [at // self._arguments.group_size for at in mine]
        chosen = {group: self._mixture[places[group]] for group in groups}
        read = {group: self._prompt(rows, index, rows[index]) for group, (rows, index) in chosen.items()}
        return [read[group] for group in groups]

    def _advance(self, step: int, prompts: list[Prompt]) -> Metrics:
        arguments, layout, count, mine = self._arguments, self._context.layout, self._count, self._share()
        uniform = [
            np.random.default_rng([arguments.seed, step, at]).random(self._limit, np.float32) for at in mine
        ]
        samples, (scores, *parts) = self._answer(prompts, torch.from_numpy(np.array(uniform)))
        own = [0.0] * mine.start + scores + [0.0] * (count - mine.stop) + [float(sum(part)) for part in parts]
        rewards, sums = torch.split(torch.tensor(layout.total(own)), [count, len(parts)])
        advantage = advantages(rewards.view(-1, arguments.group_size)).flatten()[mine.start : mine.stop]
        metrics = self._learn(samples, advantage.to(layout.device))
        metrics.update(
            zip(self._reward.names, [rewards.mean().item(), *(sums / count).tolist()], strict=True)
        )
        return metrics | {"length": metrics["targets"] / count}

    def _validate(self, batches: Iterable[list[Prompt]]) -> Metrics:
        """The mean rewards of the likeliest answers."""
        own = np.zeros(1 + len(self._reward.names))
        for prompts in batches:
            own += [len(prompts), *map(sum, self._answer(prompts, None)[1])]
        count, *sums = self._context.layout.total(own.tolist())
        return {name: total / count for name, total in zip(self._reward.names, sums, strict=True)}

    def _answer(
        self, prompts: list[Prompt], draws: Tensor | None
    ) -> tuple[list[TokenSequence], list[list[float]]]:
        context, asked = self._context, [tokens for _, tokens in prompts]
        stops, temperature = context.source.stop_tokens, self._arguments.temperature
        answers = complete(self.learner.policy, asked, self._limit, stops, draws, temperature)
        scores = self._reward([example for example, _ in prompts], list(map(context.text, answers)))
        return [TokenSequence.of(*pair) for pair in zip(asked, answers, strict=True)], scores

    def _learn(self, samples: list[TokenSequence], advantage: Tensor) -> Metrics:
        arguments, policy = self._arguments, self.learner.policy
        batches = policy.batches(samples)
        sampled: dict[int, Tensor] = {}
        anchors: dict[int, Tensor] = {}
        if arguments.kl:
            reference = self._reference or policy
            with torch.no_grad(), lora.switched_off(reference.model):
                anchors = {
                    batch.rows.start: reference.log_probs(batch, arguments.temperature) for batch in batches
                }
        drift: dict[int, float] = {}

        def token_losses(batch: Batch) -> Tensor:
            key, log_probs = batch.rows.start, policy.log_probs(batch, arguments.temperature)
            before = sampled.setdefault(key, log_probs.detach())  # the first update sees the sampling policy
            losses = clipped_loss(
                log_probs, before, advantage[batch.rows][batch.owners], arguments.clip_ratio
            )
            if not anchors:
                return losses
            penalty = divergence(log_probs, anchors[key])
            drift[key] = penalty.sum().item()
            return losses + arguments.kl * penalty

        for _ in range(arguments.updates_per_step):
            metrics = self.learner.update(batches, token_losses)
        if anchors:
            metrics["kl"] = policy.layout.total([sum(drift.values())])[0] / metrics["targets"]
        return metrics

"""Group relative policy optimization: sample several answers to a prompt, and favour the better ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from campaign_recipes.catalog import Reinforce
from campaign_recipes.context import Context, started
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import TokenSequence
from campaign_recipes.data.rows import Position
from campaign_recipes.loop import Metrics, new_learner, train
from campaign_recipes.model.policy import Batch
from campaign_recipes.model.sampling import complete
from campaign_recipes.rewards import Reward


def run(**given: Any) -> None:
    arguments = Reinforce(**given)
    with started(arguments) as context:
        rounds = _Rounds(context, arguments)
        train(context, arguments, rounds.learner, rounds.position, rounds.draw, rounds.advance)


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
        self._reward = Reward(arguments.reward)
        self._limit = context.answer_length(arguments)
        self._rows = context.rows(
            "grpo",
            lambda row: context.encoder.check(self._reward.check(examples.example(row)), answered=False),
        )
        self._reference = context.policy() if arguments.kl else None
        self.position = Position()
        self.learner = new_learner(context, arguments, lr=1e-6, small_lr=3e-4)

    def draw(self) -> range:
        return self.position.take(self._arguments.batch_size)

    def advance(self, step: int, places: range) -> Metrics:
        arguments, layout = self._arguments, self._context.layout
        count = arguments.batch_size * arguments.group_size
        mine = layout.share(count)  # a group may span ranks, so that few prompts can occupy many
        samples, scores = self._sample(step, places, mine)
        rewards = torch.tensor(layout.total([0.0] * mine.start + scores + [0.0] * (count - mine.stop)))
        advantage = advantages(rewards.view(-1, arguments.group_size)).flatten()[mine.start : mine.stop]
        metrics = self._learn(samples, advantage.to(layout.device))
        return metrics | {"reward": rewards.mean().item(), "length": metrics["tokens"] / count}

    def _sample(self, step: int, places: range, mine: range) -> tuple[list[TokenSequence], list[float]]:
        arguments, context, rows = self._arguments, self._context, self._rows
        indices = [rows.shuffled(places[at // arguments.group_size], arguments.seed) for at in mine]
        asked = {index: rows[index] for index in indices}
        encoded = {
            index: context.prompt(rows, index, example, self._limit) for index, example in asked.items()
        }
        prompts = [encoded[index] for index in indices]
        uniform = [
            np.random.default_rng([arguments.seed, step, at]).random(self._limit, np.float32) for at in mine
        ]
        draws = torch.from_numpy(np.array(uniform))
        stops = context.source.stop_tokens
        answers = complete(self.learner.policy, prompts, self._limit, stops, draws, arguments.temperature)
        scores = self._reward(
            [asked[index] for index in indices], [context.text(answer) for answer in answers]
        )
        return [TokenSequence.of(*pair) for pair in zip(prompts, answers, strict=True)], scores

    def _learn(self, samples: list[TokenSequence], advantage: Tensor) -> Metrics:
        arguments, policy = self._arguments, self.learner.policy
        batches = policy.batches(samples)
        sampled: dict[int, Tensor] = {}
        anchors: dict[int, Tensor] = {}
        if self._reference:
            with torch.no_grad():
                anchors = {
                    batch.rows.start: self._reference.log_probs(batch, arguments.temperature)
                    for batch in batches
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
            metrics["kl"] = policy.layout.total([sum(drift.values())])[0] / metrics["tokens"]
        return metrics

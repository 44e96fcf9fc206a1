"""Scores a model on held-out rows."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from campaign.base.disk import write_text
from campaign_recipes.catalog import Evaluate
from campaign_recipes.context import Context, output, started
from campaign_recipes.data import examples
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import Row
from campaign_recipes.model.sampling import complete
from campaign_recipes.rewards import Reward, exact_match

# Each metric is a sum over a count.
_METRICS = ("accuracy", "reward", "loss")


def run(**given: Any) -> None:
    arguments = Evaluate(**given)
    destination = output("metrics")
    with started(arguments) as context, torch.no_grad():
        judge = _Judge(context, arguments)
        count = min(len(judge.rows), arguments.limit or len(judge.rows))
        totals = torch.zeros(len(_METRICS), 2, dtype=torch.float64)
        for start in range(0, count, arguments.batch_size):
            size = min(arguments.batch_size, count - start)
            sums = judge.score([start + at for at in context.layout.share(size)])
            totals += torch.tensor(context.layout.total(sums)).view(-1, 2)
            context.say(f"scored {start + size} of {count} rows")
        metrics = {name: total / n for name, (total, n) in zip(_METRICS, totals.tolist(), strict=True) if n}
        if not all(map(math.isfinite, metrics.values())):
            raise FloatingPointError("the model's output is NaN or infinite")
        if "loss" in metrics:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
        report = json.dumps(metrics | {"rows": count})
        context.ranks.first(lambda: write_text(destination, report + "\n"))
        context.say(f"metrics {report}")


class _Judge:
    def __init__(self, context: Context, arguments: Evaluate) -> None:
        self._context = context
        self._reward = Reward(arguments.reward)
        self._limit = context.answer_length(arguments)
        self.rows = context.rows("test", self._interpret)
        self._policy = context.policy()

    def score(self, indices: Sequence[int]) -> list[float]:
        """This rank's sum and count for each metric."""
        context, rows = self._context, self.rows
        found = {index: rows[index] for index in indices}
        asked = {index: each for index, each in found.items() if isinstance(each, Example)}
        prompts = [context.prompt(rows, index, example, self._limit) for index, example in asked.items()]
        texts = [
            context.text(answer)
            for answer in complete(self._policy, prompts, self._limit, context.source.stop_tokens)
        ]
        rewards = self._reward(list(asked.values()), texts)
        expected = [example.answer_text for example in asked.values()]
        matches = [
            exact_match(text, answer)
            for text, answer in zip(texts, expected, strict=True)
            if answer is not None
        ]

        samples = [
            context.lesson(rows, index, each) for index, each in asked.items() if each.answer is not None
        ]
        samples += [
            context.encoder.document(each).cut(context.seq_len)
            for each in found.values()
            if isinstance(each, str)
        ]
        loss = -sum(self._policy.log_probs(batch).sum().item() for batch in self._policy.batches(samples))
        tokens = sum(sample.targets for sample in samples)
        return [
            float(value) for value in (sum(matches), len(matches), sum(rewards), len(rewards), loss, tokens)
        ]

    def _interpret(self, row: Row) -> Example | str:
        if isinstance(text := row.get("text"), str) and not row.keys() & {"prompt", "messages"}:
            return text
        example = self._reward.check(examples.example(row))
        return self._context.encoder.check(example, answered=example.answer is not None)

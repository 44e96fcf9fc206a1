"""Scores a model on held-out rows."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from campaign.base.disk import write_text
from campaign.train import Checkpointer
from campaign_recipes.catalog import Evaluate
from campaign_recipes.context import Context, output, started
from campaign_recipes.data import examples
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import Row
from campaign_recipes.model.sampling import complete
from campaign_recipes.rewards import RewardSum, exact_match


def run(**given: Any) -> None:
    arguments = Evaluate(**given)
    destination = output("metrics")
    with started(arguments) as context, torch.no_grad():
        scorer = _Scorer(context, arguments)
        count = min(len(scorer.rows), arguments.limit or len(scorer.rows))
        totals = _score_all(context, scorer, count)
        pairs = zip(scorer.names, totals[::2], totals[1::2], strict=True)
        metrics = {name: total / number for name, total, number in pairs if number}
        if not all(map(math.isfinite, metrics.values())):
            raise FloatingPointError("the model's output is NaN or infinite")
        if "loss" in metrics:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
        report = json.dumps(metrics | {"rows": count})
        context.ranks.first(lambda: write_text(destination, report + "\n"))
        context.say(f"evaluation finished: {report}")  # so worded that no training loss is read from it


def _score_all(context: Context, scorer: "_Scorer", count: int) -> list[float]:
    """The sums so far are checkpointed, so that a long evaluation can span jobs."""
    tally: dict[str, Any] = {"totals": [0.0] * (2 * len(scorer.names))}
    batch_size = context.arguments.batch_size
    with Checkpointer(torch.nn.Module(), state={"tally": tally}) as checkpointer:
        for start in range(checkpointer.load(), count, batch_size):
            end = min(start + batch_size, count)
            sums = context.layout.total(
                scorer.score([start + at for at in context.layout.share(end - start)])
            )
            tally["totals"] = [old + new for old, new in zip(tally["totals"], sums, strict=True)]
            context.say(f"scored {end} of {count} rows")
            if end < count:
                checkpointer.step(end)
    return list(tally["totals"])


class _Scorer:
    """Gives the sum and the count of each metric over some rows."""

    def __init__(self, context: Context, arguments: Evaluate) -> None:
        self._context, self._columns = context, arguments.columns
        self._reward = RewardSum(arguments.reward_weights)
        self.names = ["accuracy", "reward", "loss", *self._reward.names[1:]]
        self._limit = context.answer_length(arguments)
        self.rows = context.rows("data", "test", self._interpret)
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
        rewards, *parts = self._reward(list(asked.values()), texts)
        expected = [example.answer_text for example in asked.values()]
        matches = [
            exact_match(text, answer)
            for text, answer in zip(texts, expected, strict=True)
            if answer is not None
        ]

        samples = [
            context.supervised(rows, index, each) for index, each in asked.items() if each.answer is not None
        ]
        samples += [
            context.encoder.document(each).cut(context.seq_len)
            for each in found.values()
            if isinstance(each, str)
        ]
        loss = -sum(self._policy.log_probs(batch).sum().item() for batch in self._policy.batches(samples))
        tokens = sum(sample.targets for sample in samples)
        pairs = [(sum(scores), len(scores)) for scores in (matches, rewards, *parts)]
        return [float(value) for pair in (*pairs[:2], (loss, tokens), *pairs[2:]) for value in pair]

    def _interpret(self, row: Row) -> Example | str:
        if examples.is_document(row, self._columns):
            return examples.document(row)
        encoder, example = self._context.encoder, examples.example(row)
        encoder.check(example, answered=example.answer is not None)
        return self._reward.check(encoder.with_written_calls(example))

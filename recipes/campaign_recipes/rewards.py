"""Reward functions: the built-in one, and how a user's is found and called."""

import inspect
import math
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from campaign.base.errors import BadInput
from campaign_recipes.data.examples import Example, describe_keys

_PLURALS = {"completions": "completion", "prompts": "prompt"}


def exact_match(completion: str, answer: str) -> float:
    """1 for the row's answer, apart from surrounding white space."""
    return float(completion.strip() == answer.strip())


class RewardSum:
    """Rewards, each with its weight. `names` are the metrics: the sum, and each part if there are several."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._parts, self._weights = [Reward(name) for name in weights], list(weights.values())
        short = [name.partition(":")[2] for name in weights]
        parts = short if len(set(short)) == len(short) else [name.replace(":", ".") for name in weights]
        self.names = ["reward", *(f"reward/{name}" for name in parts if len(parts) > 1)]

    def check(self, example: Example) -> Example:
        for part in self._parts:
            part.check(example)
        return example

    def __call__(self, examples: Sequence[Example], completions: Sequence[str]) -> list[list[float]]:
        """For each of `names`, the score of each completion. A part's is not weighted."""
        parts = [part(examples, completions) for part in self._parts]
        sums = [
            sum(weight * score for weight, score in zip(self._weights, scores, strict=True))
            for scores in zip(*parts, strict=True)
        ]
        return [sums, *parts][: len(self.names)]


class Reward:
    """Calls `module:function` with the arguments that it names.

    They are `completion`, `prompt`, `answer`, `row` and the row's own keys. A function that takes
    `completions`, as TRL's do, is called once with a list for each.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._function = pkgutil.resolve_name(name)
            parameters = inspect.signature(self._function).parameters.values()
        except (ImportError, AttributeError, TypeError) as error:
            raise BadInput(f"reward {name}: {type(error).__name__}: {error}") from None
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._named = {each.name for each in named}
        self._required = {each.name for each in named if each.default is each.empty}
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._batched = "completions" in self._named
        if not self._named & {"completion", "completions"}:
            raise BadInput(f"reward {name} needs a parameter named completion (or completions, for a list)")

    def check(self, example: Example) -> Example:
        """Raises ValueError if the row cannot supply what the function needs."""
        if missing := sorted(self._required - set(self._offer(example, ""))):
            raise ValueError(
                f"reward {self._name} needs `{missing[0]}`, and the row has {describe_keys(example.row)}"
            )
        return example

    def __call__(self, examples: Sequence[Example], completions: Sequence[str]) -> list[float]:
        offers = [self._offer(*pair) for pair in zip(examples, completions, strict=True)]
        if self._batched and offers:
            keys = {key for offer in offers for key in offer}
            given = self._function(**{key: [offer.get(key) for offer in offers] for key in keys})
            if not isinstance(given, Iterable):
                raise BadInput(f"reward {self._name} takes completions, and returned {given!r} and no list")
            scores = [0 if score is None else score for score in given]  # TRL's "does not apply"
        else:
            scores = [self._function(**offer) for offer in offers]
        if len(scores) != len(offers):
            raise BadInput(f"reward {self._name} returned {len(scores)} scores for {len(offers)} completions")
        return [self._number(*pair) for pair in zip(scores, completions, strict=True)]

    def _offer(self, example: Example, completion: str) -> dict[str, Any]:
        offer = example.row | {"row": example.row, "prompt": example.prompt, "completion": completion}
        answer = example.answer_text
        if answer is not None and not isinstance(example.row.get("answer"), list | dict):
            offer["answer"] = answer
        if self._batched:
            if not isinstance(example.prompt, str):
                offer["completion"] = [{"role": "assistant", "content": completion}]
            offer |= {plural: offer.pop(singular) for plural, singular in _PLURALS.items()}
        return offer if self._takes_all else {key: offer[key] for key in self._named & set(offer)}

    def _number(self, score: Any, completion: str) -> float:
        if not hasattr(score, "__float__") or not math.isfinite(score):
            raise BadInput(
                f"reward {self._name} returned {score!r} for {completion[:80]!r}, not a finite number"
            )
        return float(score)

"""Whether a higher or a lower value of a metric is better, as `best` says it or as the name shows."""

import re
from collections.abc import Iterator
from typing import Literal

from campaign.spec.stage import Stage

Goal = Literal["highest", "lowest"]

_GOAL_WORDS: dict[str, Goal] = {"highest": "highest", "max": "highest", "lowest": "lowest", "min": "lowest"}
_WITH_GOAL = re.compile(rf"({'|'.join(_GOAL_WORDS)})(?:\s*\((.+)\)|[\s:]+(.+))", re.IGNORECASE)
_LOWER = re.compile(r"\w*loss(es)?|perplexity|ppl|nll|errors?|err|[wc]er|r?mse|mae|bp[bc]|latency")
_HIGHER = re.compile(r"accuracy|acc|rewards?|f1|bleu|rouge\w*|auc|auroc|recall|precision|match|pass|win")
_NEUTRAL = {
    "rate",
    "mean",
    "avg",
    "score",
    "norm",
    "at",
    "none",
    "epoch",
    "train",
    "val",
    "validation",
    "eval",
    "test",
}
_TURNING = {"neg", "negative", "minus", "inv", "inverse", "no", "non", "free", "reduction", "drop", "gain"}


def split_goal(typed: str) -> tuple[Goal | None, str]:
    """`lowest score.loss` as its goal and the rest."""
    if found := _WITH_GOAL.fullmatch(typed):
        return _GOAL_WORDS[found[1].lower()], (found[2] or found[3]).strip()
    return None, typed


def goal_by_name(metric: str) -> tuple[Goal, bool]:
    """The likely goal, and whether the name shows it. Raises ValueError if it could be read either way.

    Its last word has to show it, since `loss_scale` is no loss and `reward_std` no reward.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()
    words = re.findall(r"[a-z]+\d*", re.sub(r"bits[\W_]per[\W_][a-z]+", "bpb", spaced))
    lower, higher = (any(map(pattern.fullmatch, words)) for pattern in (_LOWER, _HIGHER))
    if (lower and higher) or ((lower or higher) and _TURNING.intersection(words)):
        raise ValueError(f"the name {metric} does not show which way is better")
    last = next((word for word in reversed(words) if word not in _NEUTRAL), "")
    return "lowest" if lower else "highest", bool(_LOWER.fullmatch(last) or _HIGHER.fullmatch(last))


def goal_warnings(stage: Stage) -> Iterator[str]:
    for name, source in stage.inputs.items():
        if source.best and source.best.assumed:
            metric, goal = source.best.reference, source.best.goal.upper()
            yield (
                f"{name} is taken from the variant with the {goal} {metric}, though that name does not show "
                f"which way is better; write `best: highest {metric}` or `best: lowest {metric}`"
            )

"""Which of a trainer's metrics are its reward and its validation loss, by the names in common use."""

import re
from collections.abc import Iterable

CURVE_NAMES = ("loss", "grad_norm")  # the columns of an attempt's curve

_REWARD = re.compile(
    r"(?:(?:train(?:ing)?|rollout|critic|env|objective|charts)[/_. ])?"
    r"(?:(?:mean|avg|average|total|rlhf|episode|episodic|ep)[/_. ]){0,2}"
    r"(?:rewards?|returns?|rew)(?:[/_. ](?:mean|avg|step))?",
    re.IGNORECASE,
)
_VALIDATION_LOSS = re.compile(
    r"(?:e?val|valid|validation|validation_metrics)[/_. ](?:lm[_ ])?loss(?:[/_ ](?:epoch|value))?",
    re.IGNORECASE,
)


def reward_name(names: Iterable[str]) -> str | None:
    """The plainest of the names that stand for the mean reward in training."""
    return min(filter(_REWARD.fullmatch, names), key=len, default=None)


def is_validation_loss(name: str) -> bool:
    return bool(_VALIDATION_LOSS.fullmatch(name))


def is_leading(name: str) -> bool:
    """Such a metric is stored and drawn, however many others there are."""
    return name in CURVE_NAMES or is_validation_loss(name) or bool(_REWARD.fullmatch(name))

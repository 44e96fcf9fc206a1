"""Decides which variant of a sweep is the best, from the values that they have reached."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from campaign.spec.problems import listing, spelled
from campaign.spec.stage import BestCandidate


def read_value(metric: str, found: Mapping[str, Any]) -> tuple[float | None, str]:
    """The metric's value among those that a stage has, or else why it has none."""
    name = spelled(metric, found)
    if name is None:
        numbers = [name for name, value in found.items() if isinstance(value, float)]
        return None, f"it has no number {metric}" + (f", only {listing(numbers)}" if numbers else "")
    if not isinstance(found[name], float):
        return None, f"its {metric} is no number, but {json.dumps(found[name]):.60}"
    if not math.isfinite(found[name]):
        return None, f"its {metric} is {found[name]}"
    return found[name], ""


def best_of(candidates: Sequence[BestCandidate], goal: str) -> BestCandidate | None:
    """Of several with the best value, the first. None if none has a value."""
    sign = 1 if goal == "highest" else -1
    valued = (each for each in candidates if each.value is not None)
    return max(valued, key=lambda each: sign * (each.value or 0), default=None)

"""Picks the numbers out of whatever a trainer logs."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

MOST_NAMES = 1000  # that an attempt keeps
LONGEST_NAME = 200
_DEEPEST = 4


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    """Numbers and tensors of one element, by name. Those of an inner mapping are named `outer/inner`.

    Of too many, those with the shortest names stay, and one more than is kept, so that the job can tell.
    """
    found = dict(_walk(values, "", _DEEPEST))
    if len(found) > MOST_NAMES:
        return {name: found[name] for name in sorted(found, key=len)[: MOST_NAMES + 1]}
    return found


def _walk(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, (float, numbers.Real)) or getattr(value, "shape", None) in ((), (1,)):
            # Such as a complex number, an integer beyond any float, or a tensor without data.
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                yield _shortened(name), float(value.item() if hasattr(value, "item") else value)
        elif depth and isinstance(value, Mapping):
            yield from _walk(value, f"{name}/", depth - 1)


def _shortened(name: str) -> str:
    half = (LONGEST_NAME - 3) // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}...{name[-half:]}"

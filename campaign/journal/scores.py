"""The values in a stage's metrics outputs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from campaign.artifacts.types import Metrics
from campaign.base.storage import retrying
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State

Values = dict[str, Any]  # by the path in the JSON, with dots. Each number is a float


def _values(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A list of one item stands for the item, as Lightning's `trainer.test` returns it."""
    if isinstance(value, list) and len(value) == 1:
        yield from _values(value[0], path)
        return
    if type(value) in (int, str):  # `json.dump(..., default=str)` writes NumPy's numbers as text
        with contextlib.suppress(ValueError, OverflowError):
            value = float(value)
    yield path[1:], value
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _values(inner, f"{path}.{name}")


@retrying
def committed_values(state: State, version: StageVersion) -> dict[str, Values]:
    """By output. Raises OSError or ValueError if one cannot be read."""
    outputs = state.run.committed_outputs(version)
    for key, output in version.stage.outputs.items():
        if output.type == Metrics.type and key not in outputs:
            raise FileNotFoundError(f"its output {key} is gone")
    return {key: dict(_values(each.read(), "")) for key, each in outputs.items() if isinstance(each, Metrics)}


def numbers_of(outputs: dict[str, Values]) -> dict[str, float]:
    """A path that two outputs share has its output's name in front."""
    return {
        full_path(key, path)
        if not path or sum(path in each for each in outputs.values()) > 1
        else path: value
        for key, values in outputs.items()
        for path, value in values.items()
        if isinstance(value, float)
    }


def full_path(output: str, path: str) -> str:
    return f"{output}.{path}" if path else output

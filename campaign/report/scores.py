"""Scores of the stages that evaluate every Nth checkpoint."""

import re
from collections.abc import Iterator
from typing import Any

from campaign.artifacts.types import Metrics
from campaign.journal.state import State
from campaign.spec.goals import goal_by_name

TOLERANCE = 0.02  # of the best score so far

_NOT_A_SCORE = re.compile(
    r"step|epoch|time|second|count|examples|samples|tokens|stderr|format|^n$|^num_", re.IGNORECASE
)


def _numbers(value: Any, key: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if not _NOT_A_SCORE.search(name):
                yield from _numbers(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield key or "score", value


def regressions(state: State) -> list[str]:
    """A warning for each score whose latest value is worse than its best."""
    warnings = []
    for name in (name for name, version in state.plans.stages.items() if version.stage.is_template):
        series: dict[str, list[tuple[float, int]]] = {}
        for run in state.plans.runs_of(name):
            for artifact in state.run.committed_outputs(state.plans.stages[run]).values():
                if not isinstance(artifact, Metrics) or artifact.flaw():
                    continue
                for key, value in _numbers(artifact.read()):
                    series.setdefault(key, []).append((value, int(run.rpartition("@")[2])))
        for key, points in series.items():
            try:
                goal, _ = goal_by_name(key)
            except ValueError:  # the name reads both ways
                continue
            best, best_step = min(points) if goal == "lowest" else max(points)
            last, last_step = points[-1]
            if not abs(last - best) <= TOLERANCE * abs(best):
                warnings.append(
                    f"{name}: {key} has regressed from {best:.4g} at step {best_step} "
                    f"to {last:.4g} at step {last_step}."
                )
    return warnings

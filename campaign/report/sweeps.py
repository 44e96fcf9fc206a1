"""What `status` says of sweeps, of runs per checkpoint, and of the choices that were made."""

import logging
import math
from collections.abc import Iterator

from campaign.base.disk import Record
from campaign.chain.choice import late_variants, passed_over
from campaign.journal.scores import committed_values, numbers_of
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.goals import goal_warnings
from campaign.spec.problems import listing

MOST_SCORES = 50  # of one stage

log = logging.getLogger(__name__)


def add_sweeps(stages: Record, state: State) -> None:
    """Add to each stage that `status.describe` has made the fields that apply to it."""
    plans = state.plans
    for name, version in plans.stages.items():
        stage, shown = version.stage, stages[name]
        if stage.sweep:
            shown["variants"] = list(stage.variants)
            shown["ranked_by"] = list(dict.fromkeys(_ranking_metrics(state, name)))
            states = {stages[each]["state"] for each in plans.members_of(name) if each in stages}
            if shown["state"] == "waiting":
                shown["state"] = next((word for word in ("running", "queued") if word in states), "waiting")
        if stage.is_template:
            shown["runs"] = plans.runs_of(name)
        if stage.variant:
            shown["settings"] = stage.settings
        if "@" in name and shown["state"] == "done":
            shown["scores"] = _scores(state, version)
        if stage.choices:
            shown["choices"] = {key: each.model_dump(mode="json") for key, each in stage.choices.items()}
    for name in passed_over(state):
        stages[name]["passed_over"] = True


def _ranking_metrics(state: State, name: str) -> Iterator[str]:
    for version in state.plans.stages.values():
        for source in version.stage.inputs.values():
            if source.best and source.best.stage == name:
                yield source.best.metric


def _scores(state: State, version: StageVersion) -> dict[str, float | None]:
    try:
        found = list(numbers_of(committed_values(state, version)).items())[:MOST_SCORES]
    except (OSError, ValueError, RecursionError) as error:
        log.debug("Cannot read the scores of %s: %s", version.stage.name, error)
        return {}
    return {key: value if math.isfinite(value) else None for key, value in found}


def choice_warnings(state: State) -> list[str]:
    """Where the winner may not be the best of the whole matrix."""
    found: dict[str, None] = {}  # the variants of one stage share their choice
    for name, version in state.plans.stages.items():
        name = name.partition("@")[0]
        found |= dict.fromkeys(f"{name}: {warning}." for warning in goal_warnings(version.stage))
        for choice in version.stage.choices.values():
            late = late_variants(state, choice)
            left_out = [
                each.reason if each.generation is None else f"{each.stage}, as {each.reason}"
                for each in choice.candidates
                if each.value is None and each.stage not in late
            ]
            if left_out:
                found[f"{name} chose without every variant: {listing(left_out)}."] = None
            if late:
                again = f"`campaign run FILE --rerun {name}` chooses again"
                found[f"{listing(late)} finished after {name} had chosen {choice.winner}; {again}."] = None
    return list(found)

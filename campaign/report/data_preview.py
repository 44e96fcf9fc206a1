"""Has each recipe read the start of its data, so that a mistake does not wait in the queue."""

import contextlib
import os
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.plan.hub_inputs import find_on_disk, small_download
from campaign.spec.layers import same_name
from campaign.spec.problems import advice
from campaign.spec.recipes import find_recipe
from campaign.spec.stage import Input, Plan, Stage


def preview_data(plan: Plan) -> dict[str, list[str]]:
    """By stage, what its recipe says of its data. Nothing is fetched. Raises BadInput with every refusal."""
    notes, refusals = {}, dict[str, list[str]]()
    for name, stage in plan.running.items():
        inputs = {key: _find(source) for key, source in stage.inputs.items()}
        try:
            notes[name] = _ask_recipe(plan, stage, inputs, None)
        except ImportError as error:
            notes[name] = [f"its data was not read, as {error.name} is not installed here"]
        except BadInput as error:
            if all(plan.stages[parent].recipe for parent in stage.after):
                refusals.setdefault(str(error), []).append(name)
            notes[name] = [f"warning: unless an earlier stage rewrites the data: {error}"]
            continue
        unfetched = [key for key, source in stage.inputs.items() if source.kind == "hub" and not inputs[key]]
        if unfetched and stage.recipe and len(inputs) > ("model" in inputs):
            notes[name].append(f"not fetched yet: {', '.join(unfetched)}; `check --row {name}` does that")
    if refusals:
        raise BadInput("\n".join(f"{', '.join(names)}: {why}" for why, names in refusals.items()))
    return notes


def show_row(plan: Plan, wanted: str) -> list[str]:
    """The row `STAGE` or `STAGE:N` as its recipe will see it. Fetches from the hub what that takes."""
    typed, _, number = wanted.rpartition(":")
    if not typed or not number.isdecimal():
        typed, number = wanted, "1"
    if (name := same_name(typed, plan.stages)) is None:
        raise BadInput(f"there is no stage {typed}{advice(typed, plan.stages)}")
    if int(number) < 1:
        raise BadInput("rows are counted from 1")
    stage = plan.stages[(*plan.stages[name].variants, name)[0]]
    inputs = {
        key: small_download(source) if source.kind == "hub" and stage.recipe else _find(source)
        for key, source in stage.inputs.items()
    }
    try:
        lines = _ask_recipe(plan, stage, inputs, int(number))
    except ImportError as error:
        raise BadInput(f"--row needs {error.name}: install the `train` extra") from None
    if not lines:
        raise BadInput(f"{name} has no row to show: that takes a recipe whose data is on this machine")
    return lines


def _ask_recipe(plan: Plan, stage: Stage, inputs: dict[str, Path | None], row: int | None) -> list[str]:
    if stage.recipe is None:
        return []
    recipe = find_recipe(stage.recipe)[1]
    with contextlib.chdir(plan.folder):  # where the paths among its arguments start
        return list(recipe.preview(recipe.arguments.model_validate(stage.arguments), inputs, row))


def _find(source: Input) -> Path | None:
    """None for what a stage has yet to make, or lies on another machine."""
    if source.kind == "hub":
        return find_on_disk(source)
    path = source.location or ""
    return Path(path) if source.kind == "path" and os.access(path, os.R_OK) else None

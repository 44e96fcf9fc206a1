"""A new stage that is like another, but starts from a given artifact."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.chain.control import resume
from campaign.checkpoints.folder_lock import refuse_shared_folder
from campaign.journal.catalog import Ambiguous, entries, find_manifest, resolve
from campaign.journal.state import State
from campaign.plan.hub_inputs import download_inputs
from campaign.plan.inputs import borrow_inputs, require_inputs, secure_inputs
from campaign.spec.changes import describe_changes
from campaign.spec.load import derive_stage
from campaign.spec.stage import Input, Stage

log = logging.getLogger(__name__)


def branch(
    state: State, artifact: str, like: str, name: str, overrides: Sequence[str] = (), slot: str | None = None
) -> bool:
    """Add the stage, in the frozen source of the one it is like. False if it is there already."""
    while True:
        state.refresh()
        revision, model = state.plans.revision, state.stage_named(like)
        source = _as_input(state, artifact, name)
        earlier = state.plans.stages.get(name)
        others = {
            other: old.stage
            for other, old in state.plans.stages.items()
            if other != name or old.origin != "branch"
        }
        inputs = {slot or _slot(model.stage, source): source}
        stage = derive_stage(model.stage, name, overrides, others, Path(model.folder), inputs)
        if earlier:
            if changes := describe_changes(earlier.stage, stage):
                raise BadInput(f"there is a branch {name} already, and it differs: {'; '.join(changes)}")
            return False
        require_inputs(stage, model)
        refuse_shared_folder(state, stage)
        fields = {
            "stage": stage,
            "origin": "branch",
            "generation": state.plans.last_generations.get(name, 0) + 1,
            "downloads": download_inputs(stage, model) | borrow_inputs(state, stage, model),
        }
        if state.write_plan({name: model.model_copy(update=fields)}, expected=revision):
            secure_inputs(state, stage)
            resume(state, [name])
            return True


def _as_input(state: State, reference: str, own_name: str) -> Input:
    if reference.startswith("hf://"):
        return Input(kind="hub", type="hf-checkpoint", location=reference.removeprefix("hf://"))
    if reference.startswith("globus://"):
        return Input(kind="globus", location=reference.removeprefix("globus://"))
    try:
        entry = resolve(state, reference, [entry for entry in entries(state) if entry.stage != own_name])
    except Ambiguous:
        raise
    except BadInput as error:
        log.debug("Taking %s for a later artifact or a path: %s", reference, error)
        if coming := _still_to_come(state, reference):
            return coming
        if not Path(reference).exists():
            raise
        return _path_input(Path(reference).resolve())
    kind = (entry.manifest() or {}).get("type")
    if not entry.current:
        return Input(kind="path", type=kind, location=str(entry.path))
    if entry.output:
        return Input(kind="output", type=kind, stage=entry.stage, output=entry.output)
    return Input(kind="checkpoint", type=kind, stage=entry.stage, step=entry.step)


def _path_input(path: Path) -> Input:
    guess = "hf-checkpoint" if (path / "config.json").exists() and not (path / ".metadata").exists() else None
    return Input(kind="path", type=(find_manifest(path) or {}).get("type", guess), location=str(path))


def _still_to_come(state: State, reference: str) -> Input | None:
    """A checkpoint or an output that an unfinished stage has yet to write."""
    unfinished = {name: old for name, old in state.plans.stages.items() if state.status(name).state != "done"}
    if (at := re.fullmatch(r"(.+)@(\d+)", reference)) and at[1] in unfinished:
        ahead = int(at[2]) > max(state.history.generation(unfinished[at[1]]).checkpoints, default=-1)
        return Input(kind="checkpoint", stage=at[1], step=int(at[2])) if ahead else None
    found = [
        Input(kind="output", type=output.type, stage=name, output=key)
        for name, old in unfinished.items()
        for key, output in old.stage.outputs.items()
        if reference in (f"{name}.{key}", output.name) or (reference, key) == (name, old.stage.main_output)
    ]
    if len(found) > 1:
        raise Ambiguous(
            f"{reference} is ambiguous: name one of {', '.join(f'{i.stage}.{i.output}' for i in found)}"
        )
    return found[0] if found else None


def _slot(like: Stage, source: Input) -> str:
    """The input that the artifact takes the place of."""
    if like.recipe:
        return "data" if source.type == "dataset" else "model"
    models = [name for name, old in like.inputs.items() if (old.type or "").endswith("checkpoint")]
    same_type = [name for name, old in like.inputs.items() if old.type == source.type]
    fitting = same_type or models or list(like.inputs)
    if len(fitting) != 1:
        choices = f"one of {', '.join(fitting)}" if fitting else "a name for its command to read"
        raise BadInput(f"say with --input which input of {like.name} the artifact is: {choices}")
    return fitting[0]

"""A new stage that is like another, but starts from a given artifact."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.files import names_in
from campaign.chain.control import resume
from campaign.chain.environment import shared_workdir
from campaign.checkpoints.folder_lock import refuse_shared_folder
from campaign.journal.catalog import Ambiguous, entries, find_manifest, resolve
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.plan.hub_inputs import download_inputs
from campaign.plan.inputs import borrow_inputs, refuse_committed_lora, require_inputs, secure_inputs
from campaign.plan.later_defaults import as_frozen, branch_predates
from campaign.plan.start_from import check_start_from
from campaign.plan.write import refuse_places_in_run
from campaign.spec.changes import describe_changes, describe_input
from campaign.spec.load import derive_stage
from campaign.spec.stage import START_FROM, Input, Stage

_MODEL_INPUT = re.compile(
    r"model|weights|checkpoint|ckpt|policy|(?<![a-z])(base|init|start|parent|resume|pretrained)(?![a-z])",
    re.IGNORECASE,
)
_MODEL_FILE = re.compile(
    r".*\.(safetensors|ckpt|distcp|pth)|.*(model|ckpt|checkpoint).*\.(pt|bin)|\.metadata|\.complete"
)

log = logging.getLogger(__name__)


def branch(
    state: State,
    artifact: str,
    like: str,
    name: str,
    overrides: Sequence[str] = (),
    input_name: str | None = None,
) -> bool:
    """Add the stage, in the frozen source of the one it is like. False if it is there already."""
    while True:
        state.refresh()
        revision, model = state.plans.revision, state.running_stage(like)
        source = _as_input(state, artifact, name)
        earlier = state.plans.stages.get(name)
        others = {
            other: old.stage
            for other, old in state.plans.stages.items()
            if other != name or old.origin != "branch"
        }
        inputs = _earlier_input(earlier, source, input_name)
        inputs = inputs or {input_name or _replaced_input(model.stage, source): source}
        settings = model.stage
        if "adapter" in model.predates and START_FROM in inputs:  # only an adapter would load it
            settings = settings.model_copy(update={"adapter": "auto"})
        stage = derive_stage(settings, name, overrides, others, Path(model.folder), inputs)
        if earlier:
            if changes := describe_changes(earlier.stage, as_frozen(stage, earlier)):
                raise BadInput(f"there is a branch {name} already, and it differs: {'; '.join(changes)}")
            return False
        require_inputs(stage, model)
        refuse_committed_lora(state, stage)
        refuse_shared_folder(state, stage)
        refuse_places_in_run(state.run, stage, Path(model.folder))
        check_start_from(stage, shared_workdir(state.run, model))
        fields = {
            "stage": stage,
            "origin": "branch",
            "own_folder": model.source is not None,
            "like": (*model.like, model.stage.name),
            "predates": branch_predates(stage, model),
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
    sweep, mark, rest = re.split(r"([.@]|$)", reference, maxsplit=1)
    if sweep in state.plans.stages and (mark != "@" or rest.isdecimal()):
        state.running_stage(sweep)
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


def _replaced_input(like: Stage, source: Input) -> str:
    """The input that the artifact takes the place of. A model that replaces none is one to start from."""
    if like.recipe:
        return "data" if source.type == "dataset" else "model"
    same_type = [name for name, old in like.inputs.items() if source.type and old.type == source.type]
    models = [name for name, old in like.inputs.items() if (old.type or "").endswith("checkpoint")]
    if _is_model(source):
        likely = [name for name, old in like.inputs.items() if _may_be_model(name, old)]
        fitting = same_type or models or likely or [START_FROM]
    else:
        untyped = [name for name, old in like.inputs.items() if old.type is None and source.type is None]
        fitting = same_type or untyped or models or list(like.inputs)
    if len(fitting) != 1:
        choices = f"one of {', '.join(fitting)}" if fitting else "a name for its command to read"
        raise BadInput(f"say with --input which input of {like.name} the artifact is: {choices}")
    return fitting[0]


def _is_model(source: Input) -> bool:
    if source.type or source.kind != "path":
        return source.kind == "checkpoint" or (source.type or "").endswith("checkpoint")
    path = Path(source.location or "")
    try:
        files = [path, *map(Path, names_in(path))]
    except PermissionError as error:
        log.debug("Cannot tell what %s holds: %s", path, error)
        return False
    return any(_MODEL_FILE.fullmatch(file.name) for file in files)


def _may_be_model(name: str, source: Input) -> bool:
    """For an input whose type does not say so."""
    if source.type in ("dataset", "metrics"):
        return False
    return bool(_MODEL_INPUT.search(name)) or _is_model(source.model_copy(update={"type": None}))


def _earlier_input(earlier: StageVersion | None, source: Input, input_name: str | None) -> dict[str, Input]:
    """How a branch of this name took the artifact: perhaps by an older rule, or before its type was known."""
    return {
        name: old
        for name, old in (earlier.stage.inputs.items() if earlier else ())
        if input_name in (None, name) and describe_input(old) == describe_input(source)
    }

"""Checks a new stage's inputs, and keeps the checkpoints among them from being deleted while it waits."""

import logging
from pathlib import Path

from campaign.artifacts.manifest import manifest_path, read_manifest
from campaign.artifacts.types import TYPES
from campaign.base.errors import BadInput
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import CannotHold, hold_checkpoint
from campaign.checkpoints.retention import pin_name
from campaign.journal.catalog import entry_at
from campaign.journal.commands import append_command
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.recipe import lora_refusal
from campaign.spec.requests import missing_paths
from campaign.spec.stage import Stage

log = logging.getLogger(__name__)


def require_inputs(stage: Stage, old: StageVersion | None = None) -> None:
    """Refuse a path that is missing, or is not what the stage says it is, unless `old` keeps a copy."""
    if old:
        kept = {name for name in old.downloads if old.stage.inputs[name] == stage.inputs.get(name)}
        stage = stage.model_copy(update={"inputs": {n: i for n, i in stage.inputs.items() if n not in kept}})
    for name, path in missing_paths(stage).items():
        raise BadInput(f"{stage.name}: the input {name} does not exist: {path}")
    for name, source in stage.inputs.items():
        if source.kind == "path" and source.type:
            place = Path(source.location or "")
            manifest = read_manifest(manifest_path(place))
            flaw = f"is a {manifest['type']}" if manifest and manifest["type"] != source.type else None
            if flaw := flaw or TYPES[source.type](place).flaw():
                raise BadInput(
                    f"{stage.name}: the input {name} has to be a {source.type}, and {place} {flaw}"
                )


def refuse_committed_lora(state: State, stage: Stage) -> None:
    """Refuse an output of a finished stage that is a LoRA export, where the recipe needs a whole model."""
    for name, source in stage.inputs.items():
        parent = state.plans.stages.get(source.stage or "")
        output = state.run.committed_outputs(parent).get(source.output or "") if parent else None
        if output and (refusal := lora_refusal(stage.recipe, name, output.path)):
            raise BadInput(f"{stage.name}: {refusal}")


def secure_inputs(state: State, stage: Stage) -> None:
    """Keep the checkpoints that a new stage reads from being deleted while its job waits."""
    for source in stage.inputs.values():
        if source.kind == "checkpoint":
            try:
                hold_checkpoint(StageRun(state, state.plans.stages[source.stage or ""]), source.step or 0)
            except (CannotHold, PermissionError) as error:  # its job says so, if it still matters then
                log.debug("No copy is kept yet for %s: %s", stage.name, error)


def borrow_inputs(state: State, stage: Stage, old: StageVersion | None) -> dict[str, str]:
    """Pin the checkpoints that a stage names by path, in whichever campaign. Returns the copies to read."""
    copies: dict[str, str] = {}
    for name, source in stage.inputs.items():
        if source.kind != "path":
            continue
        if old and old.stage.inputs.get(name) == source:
            copy = old.downloads.get(name)
        else:
            copy = _borrow(state, Path(source.location or ""))
        if copy:
            copies[name] = copy
    return copies


def _borrow(state: State, place: Path) -> str | None:
    """The copy to read in its place, if the path is a checkpoint that its trainer may delete."""
    try:
        found = entry_at(place)
        if found is None or found[1].output is not None:
            return None
        other, entry = found
        if other.run.path != state.run.path:
            pinned = pin_name(entry.stage, entry.generation, entry.step or 0)
            append_command(other.run.commands, "pin", [pinned], reason=f"{state.run.path} reads it")
        owner = StageRun(other, other.plans.of_generation(entry.stage, entry.generation))
        held = hold_checkpoint(owner, entry.step or 0)
    except (CannotHold, PermissionError) as error:
        log.debug("%s is read where it lies: %s", place, error)
        return None
    return str(held) if held.resolve() != place.resolve() else None

"""Where a stage's inputs lie, keeping them there, and checking that they are what was committed."""

import contextlib
import os
import shutil
from pathlib import Path

from campaign.artifacts.checksums import find_damage
from campaign.artifacts.lineage import descent
from campaign.artifacts.manifest import make_durable, manifest_path
from campaign.artifacts.types import TYPES
from campaign.base.disk import Record, read_record, scratch_name, write_record
from campaign.base.errors import BadInput, CampaignError
from campaign.checkpoints.retention import pin_name
from campaign.journal.catalog import entry_at, find_manifest
from campaign.journal.commands import append_command
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.changes import describe_input
from campaign.spec.requests import missing_paths
from campaign.spec.stage import Stage

LARGEST_READ = 64 << 30  # past this many bytes, only the sizes of an input's files are checked


class InputUnusable(CampaignError):
    pass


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
            manifest = read_record(manifest_path(place))
            flaw = f"is a {manifest['type']}" if manifest and manifest["type"] != source.type else None
            if flaw := flaw or TYPES[source.type](place).flaw():
                raise BadInput(
                    f"{stage.name}: the input {name} has to be a {source.type}, and {place} {flaw}"
                )


def secure_inputs(state: State, stage: Stage) -> None:
    """Keep the checkpoints that a new stage reads from being deleted while its job waits."""
    for source in stage.inputs.values():
        with contextlib.suppress(InputUnusable, PermissionError):  # its job says so, if it still matters then
            if source.kind == "checkpoint":
                hold_checkpoint(state, state.declared[source.stage or ""], source.step or 0)


def borrow_inputs(state: State, stage: Stage, old: StageVersion | None) -> dict[str, str]:
    """Pin the checkpoints that a stage names by path, in whichever campaign. Returns the copies to read."""
    copies: dict[str, str] = {}
    for name, source in stage.inputs.items():
        place = Path(source.location or "")
        if source.kind != "path":
            continue
        if old and old.stage.inputs.get(name) == source:
            copies |= {name: old.downloads[name]} if name in old.downloads else {}
            continue
        with contextlib.suppress(InputUnusable, PermissionError):
            if (found := entry_at(place)) and found[1].output is None:
                other, entry = found
                if other.run.path != state.run.path:
                    pinned = pin_name(entry.stage, entry.generation, entry.step or 0)
                    append_command(other.run.orders, "pin", [pinned], reason=f"{state.run.path} reads it")
                held = hold_checkpoint(
                    other, other.declared_as(entry.stage, entry.generation), entry.step or 0
                )
                copies |= {name: str(held)} if held.resolve() != place.resolve() else {}
    return copies


def input_paths(state: State, declared: StageVersion) -> dict[str, Path]:
    paths = {}
    for name, source in declared.stage.inputs.items():
        if source.kind == "output":
            outputs = state.outputs(source.stage or "")
            if source.output not in outputs:
                raise InputUnusable(f"{source.stage} has committed no output {source.output}.")
            paths[name] = outputs[source.output].path
        elif source.kind == "checkpoint":
            paths[name] = hold_checkpoint(state, state.declared[source.stage or ""], source.step or 0)
        elif source.kind == "globus":
            paths[name] = state.run.arrival(source.location or "")
        else:
            paths[name] = Path(declared.downloads.get(name) or source.location or "")
    return paths


def hold_checkpoint(state: State, owner: StageVersion, step: int) -> Path:
    """A path at which the checkpoint will stay.

    A recipe's checkpoints are deleted only by us. Other trainers delete their own, so those are copied.
    """
    run, which = state.run, (owner.stage.name, owner.generation, step)
    if copy := run.held_copy(*which):
        return copy
    relative = state.generation(owner).checkpoints.get(step)
    if relative is None:
        raise InputUnusable(f"{owner.stage.name} has no checkpoint of step {step} any more.")
    original = state.checkpoint_folder(owner) / relative
    if owner.stage.recipe:
        return original
    held, manifest = (
        run.held_checkpoint(*which),
        read_record(run.checkpoint_manifest(*which)) or {"files": {}},
    )
    scratch = scratch_name(held)
    copy = scratch / original.name
    try:
        scratch.mkdir(parents=True)
        (shutil.copytree if original.is_dir() else shutil.copy2)(original, copy)
        make_durable(copy)
        if damage := find_damage(copy, manifest["files"]):
            raise InputUnusable(f"{original} is damaged: {damage}.")
        write_record(manifest_path(copy), manifest)
        os.rename(scratch, held)
    except OSError as error:
        if not held.exists():
            raise InputUnusable(f"Cannot keep a copy of {original}: {error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return held / original.name


def check_inputs(state: State, stage: Stage, paths: dict[str, Path]) -> Record:
    """Refuse a missing or changed input. Returns what the stage's artifacts record of their descent."""
    checked = []
    for name, path in paths.items():
        if not path.exists():
            raise InputUnusable(f"The input {name} is missing: {path}.")
        if manifest := find_manifest(path, state):
            small = sum(entry["size"] for entry in manifest["files"].values()) <= LARGEST_READ
            if damage := find_damage(path, manifest["files"], read=small):
                raise InputUnusable(
                    f"The input {name} has changed since it was committed: {damage} in {path}."
                )
        source = stage.inputs[name]
        revision = f" ({path.name})" if source.kind == "hub" else ""
        checked.append((name, describe_input(source) + revision, manifest))
    return descent(checked)

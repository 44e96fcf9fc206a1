"""Where a stage's inputs lie, and whether they are still what was committed."""

import os
import shutil
from pathlib import Path

from campaign.artifacts.checksums import find_damage
from campaign.artifacts.manifest import make_durable, manifest_path
from campaign.base.disk import Record, read_record, scratch_name, write_record
from campaign.base.errors import CampaignError
from campaign.journal.catalog import find_manifest
from campaign.journal.declarations import Declaration
from campaign.journal.state import State

LARGEST_READ = 64 << 30  # past this many bytes, only the sizes of an input's files are checked


class InputUnusable(CampaignError):
    pass


def input_paths(state: State, declared: Declaration) -> dict[str, Path]:
    paths = {}
    for name, source in declared.stage.inputs.items():
        if source.kind == "output":
            paths[name] = state.outputs(source.stage or "")[source.output or ""].path
        elif source.kind == "checkpoint":
            paths[name] = hold_checkpoint(state, state.declared[source.stage or ""], source.step or 0)
        else:
            paths[name] = Path(declared.downloads.get(name) or source.location or "")
    return paths


def hold_checkpoint(state: State, owner: Declaration, step: int) -> Path:
    """A path at which the checkpoint will stay.

    A recipe's checkpoints are deleted only by us. Other trainers delete their own, so those are copied.
    """
    held = state.run.held_checkpoint(owner.stage.name, owner.generation, step)
    if held.exists():
        return next(path for path in held.iterdir() if manifest_path(path).exists())
    relative = state.generation(owner).checkpoints.get(step)
    if relative is None:
        raise InputUnusable(f"{owner.stage.name} has no checkpoint of step {step} any more.")
    original = state.checkpoint_folder(owner) / relative
    if owner.stage.recipe:
        return original
    manifest = read_record(state.run.checkpoint_manifest(owner.stage.name, owner.generation, step)) or {}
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


def check_inputs(state: State, paths: dict[str, Path]) -> list[Record]:
    """Refuse a missing or changed input. Returns what provenance records of each."""
    parents = []
    for name, path in paths.items():
        if not path.exists():
            raise InputUnusable(f"The input {name} is missing: {path}.")
        manifest = find_manifest(path)
        if manifest:
            small = sum(entry["size"] for entry in manifest["files"].values()) <= LARGEST_READ
            if damage := find_damage(path, manifest["files"], read=small):
                raise InputUnusable(
                    f"The input {name} has changed since it was committed: {damage} in {path}."
                )
        parents.append({"input": name, "path": state.run.shorten(path), "id": manifest and manifest["id"]})
    return parents

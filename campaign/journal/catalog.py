"""Finding the manifest of an artifact from its path alone, in this campaign or another."""

from pathlib import Path

from campaign.artifacts.manifest import manifest_path
from campaign.base.disk import Record, read_record
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State


def owner_of(path: Path) -> RunDir | None:
    return next((RunDir(folder) for folder in path.resolve().parents if is_run_directory(folder)), None)


def checkpoint_at(path: Path) -> tuple[State, str, int] | None:
    """The campaign, stage and step of the trusted checkpoint at this path."""
    if run := owner_of(path):
        state = State(run)
        for name, declared in state.declared.items():
            for step, relative in state.generation(declared).checkpoints.items():
                if state.checkpoint_folder(declared) / relative == path.resolve():
                    return state, name, step
    return None


def find_manifest(path: Path) -> Record | None:
    if manifest := read_record(manifest_path(path.resolve())):
        return manifest
    if found := checkpoint_at(path):
        state, name, step = found
        return read_record(state.run.checkpoint_manifest(name, state.declared[name].generation, step))
    return None

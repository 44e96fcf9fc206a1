"""What to make of records that a purge has taken: the warnings about them, and the signs that remain."""

from collections.abc import Iterator

from campaign.artifacts.manifest import manifest_path
from campaign.base.files import exists
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State


def may_have_been_pinned(state: State, stage: str, generation: int, step: int, unpinned: int) -> bool:
    """Whether a lost command may have pinned it. `unpinned` is the number of its last `unpin`."""
    lost = state.commands.latest("lost", stage)
    if lost is None or unpinned > lost.number:
        return False
    known = state.history.stage(stage).generations.get(generation)
    return known is None or known.committed_at.get(step, 0) < lost.time


def has_saved_before(state: State, version: StageVersion) -> bool:
    """Whether this generation has left a checkpoint's manifest, which outlasts a lost journal."""
    return bool(state.run.steps_with_manifests(version.stage.name, version.generation))


def loss_warnings(state: State) -> Iterator[str]:
    if state.plans.lost:
        yield str(state.plans.loss())
    if lost := state.commands.latest("lost", ""):
        yield (
            f"The record of order {lost.number} is lost. It may have been a pin, so the checkpoints from "
            "before it are kept until `campaign artifacts unpin` frees them. "
            "If it excluded a host, do that again."
        )
    for name, version in state.plans.stages.items():
        generation = state.history.generation(version)
        outputs = state.run.committed_outputs(version) if generation.done else {}
        for key, output in outputs.items():
            if exists(output.path) and not exists(manifest_path(output.path)):
                yield f"The manifest of {name}.{key} is lost, so its files cannot be checked for damage."
        left = [output for output in outputs.values() if exists(output.path)]
        if generation.done and version.stage.outputs and not left:
            yield f"{name} is done, but its outputs are gone: `campaign run FILE --rerun {name}` makes them."
        newest = max(generation.checkpoints, default=None)
        if newest is not None and not exists(state.run.checkpoint_manifest(name, version.generation, newest)):
            yield f"The manifest of {name}@{newest} is lost, so its files cannot be checked for damage."

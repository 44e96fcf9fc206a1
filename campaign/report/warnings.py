"""What a user should know of a stage, although it needs no action: the warnings that `status` lists."""

from collections.abc import Iterator

from campaign.journal.losses import loss_warnings
from campaign.journal.snapshot import Snapshot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.start_checks import LASTING_TOPICS
from campaign.spec.earlier_sites import earlier_site_warning


def suspect_stages(snapshot: Snapshot) -> dict[str, str]:
    """Those that descend from a checkpoint that a rollback has set aside, each with that checkpoint."""
    plans, history, suspects = snapshot.plans, snapshot.history, {}
    for name, owner in plans.stages.items():
        for rollback in history.generation(owner).rollbacks:
            for step in rollback.steps:
                for reader in plans.readers_of(name, step):
                    if any(attempt.started <= rollback.event.time for attempt in history.attempts(reader)):
                        suspects[reader.stage.name] = f"{name}@{step}"
    for name, version in plans.stages.items():  # parents come first
        for parent in {source.stage or "" for source in version.stage.inputs.values()} & suspects.keys():
            suspects.setdefault(name, suspects[parent])
    return suspects


def campaign_warnings(state: State) -> Iterator[str]:
    history = state.history
    yield from loss_warnings(state)
    unfinished = (each for each in state.plans.stages.values() if not history.generation(each).done)
    earlier = (earlier_site_warning(each.stage.site, each.predates) for each in unfinished)
    yield from sorted(set(filter(None, earlier)))
    for version in state.plans.stages.values():
        yield from _checkpoint_warnings(state, version)
    for name, checkpoint in suspect_stages(state.snapshot).items():
        yield f"{name} is suspect: it descends from {checkpoint}, which a rollback has set aside."
    for name, version in state.plans.stages.items():
        generation = history.generation(version)
        if generation.warning:
            yield f"{name}, at step {generation.warning.step}: {generation.warning.reason}"
        if generation.done and generation.done.warning:
            yield f"{name} is done, but: {generation.done.warning}"
    if history.unreadable:
        yield f"{history.unreadable} journal events cannot be read, the first as {history.first_unreadable}."


def _checkpoint_warnings(state: State, version: StageVersion) -> Iterator[str]:
    name = version.stage.name
    generation, attempts = state.history.generation(version), state.history.attempts(version)
    if attempts and (first := attempts[0].resumed_from) in generation.adopted:
        start = f"step {first}" if first else "there"  # an overwritten one, of no known step, has 0
        yield (
            f"{name} adopted the checkpoints that lay in {state.run.checkpoint_folder(version)}, and went on "
            f"from {start}. They are never pruned."
        )
    keep = version.stage.checkpoints.keep
    if keep and len(generation.checkpoints.keys() & generation.guessed) > keep:
        yield f"{name} prunes no saves that are known only by their file names: set checkpoints.pattern."
    is_done = state.status(name).state == "done"
    for topic, reason in generation.warnings.items():
        if reason and (topic in LASTING_TOPICS or not is_done):
            yield f"{name}: {reason}"
    if (
        attempts
        and not is_done
        and generation.unrecognised
        and generation.highest is None
        and "saves" not in generation.warnings
    ):
        yield f"{name} has no whole checkpoint: {generation.unrecognised}."

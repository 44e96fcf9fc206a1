"""Prunes a stage's checkpoints. `policy/retention.py` decides what may go."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from campaign.artifacts.checksums import find_damage
from campaign.artifacts.manifest import companions_of, read_manifest
from campaign.base.disk import remove, rename
from campaign.base.files import exists, names_in
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.linked_saves import is_linked_save
from campaign.checkpoints.removal import delete_checkpoint, finish_deletions
from campaign.checkpoints.series import is_ordered, series_of
from campaign.journal.events import CheckpointLost
from campaign.journal.folder_owners import owner_above
from campaign.journal.losses import may_have_been_pinned
from campaign.journal.progress_file import read_progress
from campaign.journal.state import State
from campaign.policy.retention import RetentionFacts, deletable

KEEP_ORDERED = 2  # of the saves that the job has ordered, unless the stage says how many to keep
_UNDECIDED = ".pruning."  # before the name of a checkpoint that is out of sight while it is decided on

log = logging.getLogger(__name__)


def awaited_steps(run: StageRun, steps: Iterable[int]) -> set[int]:
    """Those of the steps whose checkpoint a stage reads or waits for."""
    steps, awaited, stages = set(steps), set(), run.state.plans.stages
    folder, paths = run.checkpoint_folder, run.generation.checkpoints
    for name, reader in stages.items():
        for source in reader.stage.inputs.values():
            if source.kind == "path":
                place = Path(source.location or "")
                committed = steps & paths.keys() if place.is_relative_to(folder) else ()
                awaited |= {step for step in committed if place.is_relative_to(folder / paths[step])}
            elif source.stage != run.name:
                continue
            elif source.kind == "every":
                awaited |= {s for s in steps if s % (source.step or 1) == 0 and f"{name}@{s}" not in stages}
            elif source.kind == "checkpoint" and source.step in steps:
                is_finished_run = reader.origin == "every" and run.state.status(name).state == "done"
                if not is_finished_run:
                    awaited.add(source.step)
    return awaited


def pin_name(stage: str, generation: int, step: int) -> str:
    return f"{stage}/{generation}/{step}"


def is_pinned(state: State, stage: str, generation: int, step: int) -> bool:
    name = pin_name(stage, generation, step)
    pinned, unpinned = state.commands.number("pin", name), state.commands.number("unpin", name)
    return pinned > unpinned or may_have_been_pinned(state, stage, generation, step, unpinned)


def needed_steps(run: StageRun, steps: Iterable[int]) -> set[int]:
    """Those of the steps that are pinned, or that another stage reads."""
    steps = list(steps)
    pinned = {step for step in steps if is_pinned(run.state, run.name, run.version.generation, step)}
    return awaited_steps(run, steps) | pinned


def prunable(run: StageRun, keep: int | None = None, guard_doubts: bool | None = None) -> list[int]:
    """The steps that may go. `keep` takes the place of the stage's own setting."""
    run.state.refresh()
    paths, keep = run.generation.checkpoints, keep or run.stage.checkpoints.keep
    ordered = [step for step, path in paths.items() if is_ordered(path)]
    own = sorted(paths.keys() - set(ordered))
    own = [step for step in own if series_of(paths[step]) == series_of(paths[own[-1]])]
    return sorted(
        _prunable_among(run, own, keep, guard_doubts)
        + _prunable_among(run, ordered, keep or KEEP_ORDERED, guard_doubts)
    )


def _prunable_among(
    run: StageRun, steps: list[int], keep: int | None, guard_doubts: bool | None
) -> list[int]:
    if keep is None or len(steps) <= keep:
        return []
    generation, settings, newest = run.generation, run.stage.checkpoints, max(steps)
    loading = [last for last in run.attempts[-1:] if last.ended is None and not last.progressed]
    facts = RetentionFacts(
        steps=steps,
        keep=keep,
        keep_every=settings.keep_every,
        needed=needed_steps(run, steps).union(attempt.resumed_from or 0 for attempt in loading),
        not_ours=_claimed_by_others(run, steps).union(generation.adopted, generation.guessed),
        in_doubt=is_in_doubt(run, guard_doubts),
    )
    if deletable(facts):  # only then is the newest worth a look
        facts = replace(facts, newest_is_whole=_is_in_place(run, newest))
    paths = {step: run.checkpoint_folder / generation.checkpoints[step] for step in deletable(facts)}
    return [step for step, path in paths.items() if not is_linked_save(run, path)]  # those are the script's


def is_in_doubt(run: StageRun, guard_doubts: bool | None = None) -> bool:
    """Whether a rollback is under way, or may come.

    A job knows whether its guard doubts the latest steps. Others go by what the last attempt reported.
    """
    if run.generation.pending_rollback is not None:
        return True
    if guard_doubts is not None:
        return guard_doubts
    attempts = run.attempts
    if not attempts or attempts[-1].action in ("finish", "rollback"):
        return False
    progress = read_progress(run.dir.progress_file(run.name), attempts[-1].number)
    return progress is not None and progress.trusted_until is not None


def _claimed_by_others(run: StageRun, steps: list[int]) -> set[int]:
    folders = {step: (run.checkpoint_folder / run.generation.checkpoints[step]).parent for step in steps}
    foreign = {folder for folder in set(folders.values()) if _is_claimed_by_another(run, folder)}
    return {step for step, folder in folders.items() if folder in foreign}


def _is_claimed_by_another(run: StageRun, folder: Path) -> bool:
    """Whether another stage, of any campaign, was the last to take this folder for its checkpoints."""
    owner = owner_above(folder / "checkpoint") if run.stage.checkpoints.path else None
    return owner is not None and (owner.run.path, owner.stage) != (run.dir.path, run.name)


def _is_in_place(run: StageRun, step: int) -> bool:
    """Whether every file of a committed checkpoint is there, at its size."""
    manifest = read_manifest(run.manifest_file(step))
    path = run.checkpoint_folder / run.generation.checkpoints[step]
    return manifest is not None and exists(path) and not find_damage(path, manifest["files"], read=False)


def prune(run: StageRun, keep: int | None = None, guard_doubts: bool | None = None) -> list[int]:
    """Delete the checkpoints that may go, and return their steps.

    A pin or a branch can come at any moment, so the decision is made again once they are out of sight.
    """
    folder, hidden = run.checkpoint_folder, {}
    for step in prunable(run, keep, guard_doubts):
        path = folder / run.generation.checkpoints[step]
        try:
            rename(path, _undecided(path))
            hidden[step] = path
        except FileNotFoundError:
            log.debug("%s has gone already.", path)
    if not hidden:
        return []
    still_prunable = set(prunable(run, keep, guard_doubts))
    for step, path in hidden.items():
        try:
            if step in still_prunable:
                run.record(CheckpointLost(step=step, reason="it was pruned", pruned=True))
                for companion in companions_of(path, read_manifest(run.manifest_file(step))):
                    remove(companion)
                remove(run.manifest_file(step))
                delete_checkpoint(_undecided(path))
            else:
                rename(_undecided(path), path)
        except FileNotFoundError:
            log.debug("Another process has dealt with %s.", path)
    return sorted(still_prunable & hidden.keys())


def _undecided(path: Path) -> Path:
    return path.with_name(_UNDECIDED + path.name)


def is_being_pruned(path: Path) -> bool:
    return exists(_undecided(path))


def finish_pruning(run: StageRun) -> None:
    """After a prune that was killed: put back what it had not decided on, and delete the rest."""
    root = run.checkpoint_folder
    committed = {root / name for name in run.generation.checkpoints.values()}
    for folder in {root, *(path.parent for path in committed)}:
        finish_deletions(folder)
        for name in names_in(folder):
            path = folder / name.removeprefix(_UNDECIDED)
            if not name.startswith(_UNDECIDED):
                continue
            if path in committed and not exists(path):
                rename(folder / name, path)
            elif not _is_claimed_by_another(run, folder):
                delete_checkpoint(folder / name)

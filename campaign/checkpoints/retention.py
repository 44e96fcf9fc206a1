"""Deleting old checkpoints, and moving bad ones out of a trainer's sight."""

import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from campaign.base.disk import scratch_name, sync
from campaign.checkpoints.series import series_of
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.retention import expendable

PRUNED = "it was pruned"


def awaited_steps(state: State, owner: StageVersion, steps: Iterable[int]) -> set[int]:
    """Those of the steps whose checkpoint a stage reads or waits for."""
    steps, awaited = set(steps), set()
    folder, paths = state.checkpoint_folder(owner), state.generation(owner).checkpoints
    for name, reader in state.declared.items():
        for source in reader.stage.inputs.values():
            if source.kind == "path":
                place = Path(source.location or "")
                awaited |= {
                    step for step in steps & paths.keys() if place.is_relative_to(folder / paths[step])
                }
            elif source.stage != owner.stage.name:
                continue
            elif source.kind == "every":
                awaited |= {
                    s for s in steps if s % (source.step or 1) == 0 and f"{name}@{s}" not in state.declared
                }
            elif source.kind == "checkpoint" and (
                reader.origin != "every" or state.standing(name).state != "done"
            ):
                awaited |= steps & {source.step}
    return awaited


def pin_name(stage: str, generation: int, step: int) -> str:
    return f"{stage}/{generation}/{step}"


def is_pinned(state: State, stage: str, generation: int, step: int) -> bool:
    name = pin_name(stage, generation, step)
    return state.orders.number("pin", name) > state.orders.number("unpin", name)


def prunable(state: State, declared: StageVersion, keep: int | None = None) -> list[int]:
    """The steps that may go. `keep` takes the place of the stage's own setting."""
    state.refresh()
    paths, settings = state.generation(declared).checkpoints, declared.stage.checkpoints
    newest = series_of(paths[max(paths)]) if paths else None
    steps = [step for step, path in paths.items() if series_of(path) == newest]
    needed = awaited_steps(state, declared, steps) | {
        step for step in steps if is_pinned(state, declared.stage.name, declared.generation, step)
    }
    needed |= {
        attempt.resumed_from or 0
        for attempt in state.attempts(declared)[-1:]
        if attempt.ended is None and not attempt.progressed
    }
    return expendable(steps, keep or settings.keep, settings.keep_every, needed)


def prune(state: State, declared: StageVersion, keep: int | None = None) -> list[int]:
    """Each is first renamed out of sight, so that a kill leaves no half-deleted checkpoint.

    Pins and branches are looked at again after the rename, since either can come at any moment.
    """
    pruned = []
    for step in prunable(state, declared, keep):
        path = state.checkpoint_folder(declared) / state.generation(declared).checkpoints.get(
            step, f"step-{step}"
        )
        doomed = scratch_name(path.with_name("pruned"))
        try:
            os.rename(path, doomed)
        except FileNotFoundError:
            continue
        if step not in prunable(state, declared, keep):
            os.rename(doomed, path)
            continue
        state.record("checkpoint-lost", declared, step=step, reason=PRUNED)
        state.run.checkpoint_manifest(declared.stage.name, declared.generation, step).unlink(missing_ok=True)
        shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()
        pruned.append(step)
    return pruned


def set_aside(state: State, declared: StageVersion, step: int, path: Path, why: str) -> Path:
    """Move a checkpoint where no trainer looks. It is never deleted."""
    folder = state.checkpoint_folder(declared)
    shelf = (
        folder / ".set-aside"
        if declared.stage.checkpoints.path
        else state.run.stage(declared.stage.name) / "set-aside"
    )
    shelf.mkdir(exist_ok=True)
    names = (path.name if turn == 1 else f"{path.name}.{turn}" for turn in itertools.count(1))
    place = next(shelf / name for name in names if not os.path.lexists(shelf / name))
    os.rename(path, place)
    sync(path.parent)
    trusted = state.generation(declared).checkpoints.get(step) == path.relative_to(folder).as_posix()
    kind = "checkpoint-lost" if trusted else "checkpoint-torn"
    state.record(kind, declared, step=step, reason=why, place=state.run.shorten(place))
    return place

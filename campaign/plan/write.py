"""Putting stages on the disk."""

import os
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.checkpoints.folder_lock import refuse_shared_folder
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.plan.diff import NewPlan, PlanDiff, frozen_stage
from campaign.plan.hub_inputs import download_inputs
from campaign.plan.inputs import borrow_inputs, require_inputs, secure_inputs
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.spec.stage import Stage


def apply_plan(state: State, new_plan: NewPlan, diff: PlanDiff) -> bool:
    """Write the proposal as the next plan. False if another was written since the comparison."""
    revision, run = state.plans.revision, state.run
    for stage in new_plan.stages.values():
        if stage.name in diff.rerun or state.status(stage.name).state != "done":
            require_inputs(stage, state.plans.stages.get(stage.name))
            refuse_shared_folder(state, stage)
            if stage.name not in diff.rerun:
                _refuse_to_strand_checkpoints(state, stage)
        if stage.checkpoints.path:  # so that the frozen copy links to it
            Path(stage.checkpoints.path).mkdir(parents=True, exist_ok=True)
    downloads = {
        name: download_inputs(stage, state.plans.stages.get(name))
        | borrow_inputs(state, stage, state.plans.stages.get(name))
        for name, stage in new_plan.stages.items()
    }
    source = _frozen_source(state, new_plan)
    where = {
        "source": source,
        "commit": new_plan.source.commit,
        "folder": str(new_plan.source.folder),
        "workdir": run.shorten(run.sources / source / new_plan.source.place),
        "base_env": carried_variables(),
    }
    stages = {}
    branches = [
        name for name, old in state.plans.stages.items() if old.origin == "branch" and new_plan.complete
    ]
    for name in dict.fromkeys([*new_plan.stages, *diff.rerun, *branches]):
        old = state.plans.last_version(name)
        generation = old.generation + (name in diff.rerun) if old else 1
        since = revision + 1 if diff.source else old.source_revision if old else 0
        place = {**where, "source_revision": since}
        if name in new_plan.stages:
            stage = new_plan.stages[name]
            stages[name] = StageVersion(
                stage=stage, origin=new_plan.origin, generation=generation, downloads=downloads[name], **place
            )
        elif old and old.origin != "every":
            moved = {**place, "stage": frozen_stage(state, old, new_plan)} if name in branches else {}
            stages[name] = old.model_copy(update={"generation": generation, **moved})
    if not state.write_plan(stages, [*diff.removed, *_stale_runs(state, diff)], expected=revision):
        return False
    for name in (*diff.added, *diff.changed):
        secure_inputs(state, new_plan.stages[name])
    return True


def _refuse_to_strand_checkpoints(state: State, stage: Stage) -> None:
    old = state.plans.last_version(stage.name)
    if old is None or not (saved := state.history.generation(old).checkpoints):
        return
    before, after = (
        state.run.checkpoint_folder(old),
        state.run.checkpoint_folder(old.model_copy(update={"stage": stage})),
    )
    if before != after and not (after / saved[max(saved)]).exists():
        raise BadInput(
            f"{stage.name}: its checkpoints are in {before}, and would be looked for in {after}: stop it and "
            f"move them there, or start afresh with --rerun {stage.name}"
        )


def carried_variables() -> dict[str, str]:
    """The search paths that a job gets from whoever declared its stage."""
    paths = {name: os.environ.get(name) for name in ("PATH", "PYTHONPATH")}
    return {
        name: os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        for name, path in paths.items()
        if path
    }


def _stale_runs(state: State, diff: PlanDiff) -> list[str]:
    """Runs per checkpoint are declared anew from their stage."""
    gone = {*diff.removed, *diff.rerun}
    return [
        name
        for name, old in state.plans.stages.items()
        if old.origin == "every"
        and (template := name.partition("@")[0])
        and (
            gone & {name, template}
            or ((template in diff.changed or diff.source) and state.status(name).state != "done")
        )
    ]


def _frozen_source(state: State, new_plan: NewPlan) -> str:
    """The latest copy if it still serves, else a new one."""
    run, latest = state.run, state.plans.latest_source(new_plan.origin)
    text = " ".join(
        stage.model_dump_json(include={"command", "arguments", "env", "probe"})
        for stage in new_plan.stages.values()
    )
    if latest and ".." not in text and SourceSnapshot.frozen(run, latest) == new_plan.source:
        return latest
    earlier = {run.path / old.workdir for old in state.plans.stages.values() if old.source}
    return new_plan.source.freeze(run, text, earlier)

"""Putting stages on the disk."""

import os
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.checkpoints.folder_lock import refuse_shared_folder
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.plan.diff import Difference, NewPlan, earlier_stage, last_declaration
from campaign.plan.hub_inputs import download_inputs
from campaign.plan.inputs import borrow_inputs, require_inputs, secure_inputs
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.spec.stage import Stage


def apply_plan(state: State, proposal: NewPlan, difference: Difference) -> bool:
    """Write the proposal as the next plan. False if another was written since the comparison."""
    revision, run = state.revision, state.run
    for stage in proposal.stages.values():
        if stage.name in difference.afresh or state.standing(stage.name).state != "done":
            require_inputs(stage, state.declared.get(stage.name))
            refuse_shared_folder(state, stage)
            if stage.name not in difference.afresh:
                _refuse_to_strand_checkpoints(state, stage)
        if stage.checkpoints.path:  # so that the frozen copy links to it
            Path(stage.checkpoints.path).mkdir(parents=True, exist_ok=True)
    downloads = {
        name: download_inputs(stage, state.declared.get(name))
        | borrow_inputs(state, stage, state.declared.get(name))
        for name, stage in proposal.stages.items()
    }
    source = _frozen_source(state, proposal)
    where = {
        "source": source,
        "commit": proposal.source.commit,
        "folder": str(proposal.source.folder),
        "workdir": run.shorten(run.sources / source / proposal.source.place),
        "base_env": carried_variables(),
    }
    stages = {}
    branches = [name for name, old in state.declared.items() if old.origin == "branch" and proposal.complete]
    for name in dict.fromkeys([*proposal.stages, *difference.afresh, *branches]):
        old = last_declaration(state, name)
        generation = old.generation + (name in difference.afresh) if old else 1
        since = revision + 1 if difference.source else old.source_revision if old else 0
        place = {**where, "source_revision": since}
        if name in proposal.stages:
            stage = proposal.stages[name]
            stages[name] = StageVersion(
                stage=stage, origin=proposal.origin, generation=generation, downloads=downloads[name], **place
            )
        elif old and old.origin != "every":
            moved = {**place, "stage": earlier_stage(state, old, proposal)} if name in branches else {}
            stages[name] = old.model_copy(update={"generation": generation, **moved})
    if not state.declare(stages, [*difference.removed, *_stale_runs(state, difference)], expected=revision):
        return False
    for name in (*difference.added, *difference.changed):
        secure_inputs(state, proposal.stages[name])
    return True


def _refuse_to_strand_checkpoints(state: State, stage: Stage) -> None:
    old = last_declaration(state, stage.name)
    if old is None or not (saved := state.generation(old).checkpoints):
        return
    before, after = (
        state.checkpoint_folder(old),
        state.checkpoint_folder(old.model_copy(update={"stage": stage})),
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


def _stale_runs(state: State, difference: Difference) -> list[str]:
    """Runs per checkpoint are declared anew from their stage."""
    gone = {*difference.removed, *difference.afresh}
    return [
        name
        for name, old in state.declared.items()
        if old.origin == "every"
        and (template := name.partition("@")[0])
        and (
            gone & {name, template}
            or (
                (template in difference.changed or difference.source) and state.standing(name).state != "done"
            )
        )
    ]


def _frozen_source(state: State, proposal: NewPlan) -> str:
    """The latest copy if it still serves, else a new one."""
    run, latest = state.run, state.latest_source(proposal.origin)
    text = " ".join(
        stage.model_dump_json(include={"command", "arguments", "env", "probe"})
        for stage in proposal.stages.values()
    )
    if latest and ".." not in text and SourceSnapshot.frozen(run, latest) == proposal.source:
        return latest
    earlier = {run.path / old.workdir for old in state.declared.values() if old.source}
    return proposal.source.freeze(run, text, earlier)

"""Writes a new plan: checks its stages, freezes the source, and gives each stage its generation."""

from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.files import names_in
from campaign.checkpoints.folder_lock import refuse_shared_folder
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.plan.diff import NewPlan, PlanDiff, frozen_stage
from campaign.plan.hub_inputs import download_inputs
from campaign.plan.inputs import borrow_inputs, refuse_committed_lora, require_inputs, secure_inputs
from campaign.plan.later_defaults import as_frozen, still_predates
from campaign.plan.lost_plans import generation_reached, surviving_stages
from campaign.plan.own_folders import own_folders
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.plan.start_from import check_start_from
from campaign.plan.submitter import carried_variables, submitter_environment
from campaign.spec.changes import describe_changes
from campaign.spec.places import CHECKPOINTS, overlap, project_places
from campaign.spec.stage import Stage


def apply_plan(state: State, new_plan: NewPlan, diff: PlanDiff) -> bool:
    """Write the next plan. False if another was written since the comparison."""
    revision, run, mends = state.plans.revision, state.run, bool(state.plans.lost)
    apart = own_folders(state, new_plan, diff)
    for stage in new_plan.stages.values():
        refuse_places_in_run(run, stage, new_plan.source.folder)
        if stage.name in diff.added or stage.name in diff.changed:
            check_start_from(stage, new_plan.source.folder)
            if stage.recipe and stage.parents.isdisjoint(diff.rerun):
                refuse_committed_lora(state, stage)
        if stage.name in diff.rerun or not _is_done(state, stage):
            require_inputs(stage, state.plans.stages.get(stage.name))
            refuse_shared_folder(state, stage)
            if stage.name not in diff.rerun:
                _refuse_to_strand_checkpoints(state, stage)
        if stage.checkpoints.path:  # so that the frozen copy links to it
            Path(stage.checkpoints.path).mkdir(parents=True, exist_ok=True)
    downloads = {name: _downloads(state, stage) for name, stage in new_plan.stages.items()}
    source = _frozen_source(state, new_plan)
    where = {
        "source": source,
        "commit": new_plan.source.commit,
        "folder": str(new_plan.source.folder),
        "workdir": run.shorten(run.sources / source / new_plan.source.place),
        "base_env": carried_variables(),
    }
    stages: dict[str, StageVersion] = {}
    branches = [
        name for name, old in state.plans.stages.items() if old.origin == "branch" and new_plan.complete
    ]
    for name in dict.fromkeys([*new_plan.stages, *diff.rerun, *branches]):
        old = state.plans.last_version(name)
        generation = old.generation if old else 1
        if state.plans.has_gaps and not old:
            generation = generation_reached(state, new_plan.stages[name], stages)
        elif old and name in diff.rerun:
            generation += 1
        since = old.source_revision if old else 0
        submitter = submitter_environment(old.submitter if old and name not in diff.rerun else None)
        place = {**where, "source_revision": revision + 1 if diff.source else since, "submitter": submitter}
        if name in new_plan.stages:
            stage = new_plan.stages[name]
            stages[name] = StageVersion(
                stage=stage,
                origin=new_plan.origin,
                generation=generation,
                downloads=downloads[name],
                own_folder=name in apart,
                like=(name.partition("@")[0],) if stage.variant else (),
                predates=still_predates(stage, old),
                **place,
            )
        elif old and old.origin != "every":
            moved = {**place, "stage": frozen_stage(state, old, new_plan)} if name in branches else {}
            stages[name] = old.model_copy(update={"generation": generation, **moved})
    if mends:
        stages |= surviving_stages(state, new_plan.origin, stages)
    removed = [*diff.removed, *_stale_runs(state, new_plan, diff)]
    if not state.write_plan(stages, removed, revision, mends, new_plan.budget):
        return False
    for name in (*diff.added, *diff.changed):
        secure_inputs(state, new_plan.stages[name])
    return True


def _downloads(state: State, stage: Stage) -> dict[str, str]:
    """A variant that is added later gets its siblings' revision from the hub, so that they compare."""
    stages = state.plans.stages
    old, sweep = stages.get(stage.name), stages.get(stage.name.partition("@")[0])
    siblings = map(stages.get, sweep.stage.variants if sweep else ())
    return download_inputs(stage, old, *siblings) | borrow_inputs(state, stage, old)


def refuse_places_in_run(run: RunDir, stage: Stage, folder: Path) -> None:
    """The run directory holds our own records, and every stage's files."""
    saves = Path(stage.checkpoints.path).resolve() if stage.checkpoints.path else None
    for name, path, _ in project_places(stage, folder):
        in_own_folder = saves and saves.is_relative_to(run.path) and path.is_relative_to(saves)
        if overlap(path, run.path) and not in_own_folder:
            raise BadInput(
                f"{stage.name}: the output {name} is taken from {path}, which overlaps the run directory "
                f"{run.path}: have the script write elsewhere or under {CHECKPOINTS}, or choose another --dir"
            )


def _is_done(state: State, stage: Stage) -> bool:
    if state.plans.lost:
        return state.run.has_outputs(stage.name, generation_reached(state, stage, {}))
    return state.status(stage.name).state == "done"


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
            f"move them there, or start from step 0 with --rerun {stage.name}"
        )


def _stale_runs(state: State, new_plan: NewPlan, diff: PlanDiff) -> list[str]:
    """Runs per checkpoint that are out of date, and will be made again from their stage."""
    gone, known = {*diff.removed, *diff.rerun}, state.plans.stages
    changed = {
        name
        for name in diff.changed
        if describe_changes(
            known[name].stage.model_copy(update={"budget": new_plan.stages[name].budget}),
            as_frozen(new_plan.stages[name], known[name]),
        )
    }
    return [
        name
        for name, old in state.plans.stages.items()
        if old.origin == "every"
        and (template := name.rpartition("@")[0])
        and (
            gone & {name, template}
            or ((template in changed or diff.source) and state.status(name).state != "done")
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
    if state.plans.lost:  # which of the copies were in use is lost with it
        names = (name for name in names_in(run.sources) if not name.startswith("."))
        earlier = {run.sources / name / new_plan.source.place for name in names}
    return new_plan.source.freeze(run, text, earlier)

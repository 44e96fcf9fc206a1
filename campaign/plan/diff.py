"""How a new plan differs from the one on disk, and what that means for each stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from campaign.base.files import exists
from campaign.journal.stage_version import Origin, StageVersion
from campaign.journal.state import State
from campaign.plan.source_snapshot import CONTENTS, SourceSnapshot
from campaign.spec.changes import alters_result, describe_changes, relocated
from campaign.spec.places import project_places
from campaign.spec.stage import START_FROM, Stage


@dataclass(frozen=True)
class NewPlan:
    """The stages and the source that a campaign file or a script asks for now."""

    stages: Mapping[str, Stage]  # parents first
    origin: Origin
    source: SourceSnapshot
    complete: bool = False  # stages of this origin that it leaves out are removed
    rerun: Collection[str] = ()
    own_file: str | None = None  # in the source; changes to it show as changes to the stages


@dataclass
class PlanDiff:
    """What a new plan changes. False if it changes nothing."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: dict[str, list[str]] = field(default_factory=dict)
    source: list[str] = field(default_factory=list)
    rerun: dict[str, str] = field(default_factory=dict)  # stages that start again from step 0, and why
    altered: list[str] = field(default_factory=list)  # unfinished stages that will give another result
    moved: bool = False  # the project has moved, so its frozen copy links to the wrong place

    def __bool__(self) -> bool:
        return self.moved or bool(self.added or self.removed or self.changed or self.source or self.rerun)

    def lines(self) -> list[str]:
        return [
            *(f"{name}: new stage" for name in self.added),
            *(f"{name}: removed" for name in self.removed),
            *(f"{name}: {line}" for name, lines in self.changed.items() for line in lines),
            *(f"source: {line}" for line in self.source),
        ]


def read_source(
    state_dir: Path, folder: Path, listed: Collection[str] | None, stages: Collection[Stage]
) -> SourceSnapshot:
    """Inputs, checkpoint folders and what is written there or by absolute path are data, however small."""
    places = [
        source.location for stage in stages for source in stage.inputs.values() if source.kind == "path"
    ]
    places += [stage.checkpoints.path for stage in stages]
    places += [str(path) for stage in stages for _, path, fixed in project_places(stage, folder) if fixed]
    return SourceSnapshot.read(folder, listed, {state_dir, *(Path(place) for place in places if place)})


def _has_moved(state: State, old: StageVersion, new_plan: NewPlan) -> bool:
    """The project was moved, or copied with its run directory, and is not just another checkout."""
    before, now, run = Path(old.folder), new_plan.source.folder, state.run.path
    return before != now and (
        not before.exists() or (run.is_relative_to(now) and not run.is_relative_to(before))
    )


def frozen_stage(state: State, old: StageVersion, new_plan: NewPlan) -> Stage:
    moved = _has_moved(state, old, new_plan)
    return relocated(old.stage, Path(old.folder), new_plan.source.folder) if moved else old.stage


def _is_done(state: State, old: StageVersion) -> bool:
    name = old.stage.name
    return state.status(name).state == "done" or state.run.outputs(name, old.generation).exists()


def compare(state: State, new_plan: NewPlan) -> PlanDiff:
    stages, diff = state.plans.stages, PlanDiff()
    for name, stage in new_plan.stages.items():
        if name not in stages:
            diff.added.append(name)
        elif lines := describe_changes(frozen_stage(state, stages[name], new_plan), stage):
            diff.changed[name] = lines
    if new_plan.complete:
        left_out = [name for name in stages if name not in new_plan.stages]
        diff.removed = [name for name in left_out if stages[name].origin == new_plan.origin]
    known = [stages[name] for name in new_plan.stages if name in stages]
    if newest := max(known, key=lambda old: old.revision, default=None):
        frozen = SourceSnapshot.frozen(state.run, newest.source or "")
        diff.source = new_plan.source.changes_since(frozen, ignore=[new_plan.own_file or ""])
        if newest.source and not exists(state.run.sources / newest.source / CONTENTS):
            diff.source = ["the list of the frozen files is lost, and the source has changed since"]
    diff.moved = any(_has_moved(state, old, new_plan) for old in known)
    _find_reruns(state, new_plan, diff)
    return diff


def _find_reruns(state: State, new_plan: NewPlan, diff: PlanDiff) -> None:
    """Decide which stages start again from step 0. Their descendants do so too."""
    rerun = diff.rerun
    stages = {name: old.stage for name, old in state.plans.stages.items()} | dict(new_plan.stages)
    for name in new_plan.rerun:
        rerun[state.stage_named(name).stage.name] = "that was asked for"
    known = {name: last for name in stages if (last := state.plans.last_version(name))}
    for name in known.keys() & {*diff.changed, *diff.added}:
        old, new = frozen_stage(state, known[name], new_plan), stages[name]
        if (old.is_template or _is_done(state, known[name])) and alters_result(old, new):
            rerun.setdefault(name, "it had finished, and its definition has changed")
        elif _origins(old) != _origins(new) and state.history.attempts(known[name]):
            rerun.setdefault(name, "its checkpoints came from other inputs")
        elif name in diff.added and any(
            state.plans.first_revision(known[parent]) > known[name].revision
            for parent in new.parents & known.keys()
        ):
            rerun.setdefault(name, "what it depends on has run again since it was removed")
        elif alters_result(old, new):
            diff.altered.append(name)
    while True:
        diff.altered = [name for name in diff.altered if name not in rerun]
        following = {
            name: f"it depends on {parent}, which starts again"
            for name in known.keys() - rerun.keys()
            for parent in sorted(stages[name].parents & rerun.keys())
        }
        if not following:
            return
        rerun |= following


def _origins(stage: Stage) -> set[tuple[object, ...]]:
    """The models and checkpoints that a stage starts from. Other data may change under a run that goes on."""
    return {
        (source.stage, source.output, source.step, source.location)
        for name, source in stage.inputs.items()
        if name == START_FROM
        or source.kind in ("hub", "checkpoint")
        or (source.type or "").endswith("checkpoint")
    }


def describe_effects(state: State, diff: PlanDiff) -> list[str]:
    """What applying the difference does to each stage that is there."""
    lines = []
    returning = {name: old for name in diff.added if (old := state.plans.last_version(name))}
    for name, old in {**state.plans.stages, **returning}.items():
        generation = state.history.generation(old)
        if old.origin == "every":
            continue
        if name in diff.removed:
            lines.append(f"{name} is dropped; what it committed stays.")
        elif name in diff.rerun and (state.history.attempts(old) or _is_done(state, old)):
            lines.append(
                f"{name} reruns from the start, because {diff.rerun[name]}; what it committed stays."
            )
        elif _is_done(state, old):
            doubt = f"; if the new source matters to it, pass --rerun {name}" if diff.source else ""
            lines.append(
                f"{name} is done and is skipped, because its definition gives the same result{doubt}."
            )
        elif name in diff.changed or name in returning or diff.source:
            step = max(generation.checkpoints, default=None)
            running = any(attempt.ended is None for attempt in state.history.attempts(old)[-1:])
            if step is not None:
                lines.append(f"{name} goes on from step {step} with the new version.")
            elif running and name not in diff.altered:
                lines.append(
                    f"{name} is running, and gets the new version once it has saved or is relaunched."
                )
            else:
                lines.append(f"{name} runs with the new version.")
    return lines

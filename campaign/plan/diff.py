"""How a new plan differs from the one on disk, and what that means for each stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from campaign.base.files import exists
from campaign.journal.stage_version import Origin, StageVersion
from campaign.journal.state import State
from campaign.plan.source_snapshot import CONTENTS, SourceSnapshot
from campaign.spec.changes import alters_result, describe_budget_change, describe_changes, relocated
from campaign.spec.places import project_places
from campaign.spec.stage import START_FROM, Budget, Stage


@dataclass(frozen=True)
class NewPlan:
    """The stages and the source that a campaign file or a script asks for now."""

    stages: Mapping[str, Stage]  # parents first
    origin: Origin
    source: SourceSnapshot
    complete: bool = False  # stages of this origin that it leaves out are removed
    rerun: Collection[str] = ()
    own_file: str | None = None  # in the source; changes to it show as changes to the stages
    budget: Budget | None = None  # None leaves the campaign's as it is


@dataclass
class PlanDiff:
    """What a new plan changes. False if it changes nothing."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: dict[str, list[str]] = field(default_factory=dict)
    source: list[str] = field(default_factory=list)
    budget: list[str] = field(default_factory=list)
    rerun: dict[str, str] = field(default_factory=dict)  # stages that start again from step 0, and why
    altered: list[str] = field(default_factory=list)  # unfinished stages that will give another result
    moved: bool = False  # the project has moved, so its frozen copy links to the wrong place

    def __bool__(self) -> bool:
        return self.moved or bool(self.lines() or self.rerun)

    def lines(self) -> list[str]:
        return [
            *self.budget,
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
    stage = old.stage.undecided()
    return relocated(stage, Path(old.folder), new_plan.source.folder) if moved else stage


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
    else:  # a stage is declared with all its variants
        variants = (
            each for name in new_plan.stages if name in stages for each in stages[name].stage.variants
        )
        diff.removed = [name for name in variants if name not in new_plan.stages]
    known = [stages[name] for name in new_plan.stages if name in stages]
    if newest := max(known, key=lambda old: old.revision, default=None):
        frozen = SourceSnapshot.frozen(state.run, newest.source or "")
        diff.source = new_plan.source.changes_since(frozen, ignore=[new_plan.own_file or ""])
        if newest.source and not exists(state.run.sources / newest.source / CONTENTS):
            diff.source = ["the list of the frozen files is lost, and the source has changed since"]
    if new_plan.budget:
        diff.budget = describe_budget_change(state.plans.budget, new_plan.budget)
    diff.moved = any(_has_moved(state, old, new_plan) for old in known)
    _find_reruns(state, new_plan, diff)
    return diff


def _find_reruns(state: State, new_plan: NewPlan, diff: PlanDiff) -> None:
    """Decide which stages start again from step 0. Their descendants do so too."""
    rerun = diff.rerun
    stages = {name: old.stage for name, old in state.plans.stages.items() if name not in diff.removed}
    stages |= new_plan.stages
    known = {name: last for name in stages if (last := state.plans.last_version(name))}
    for name in new_plan.rerun:
        state.stage_named(name)
        asked = (name, *stages[name].variants) if name in stages else ()
        rerun |= {each: "that was asked for" for each in asked if each in known}
    for name in known.keys() & {*diff.changed, *diff.added}:
        old, new = frozen_stage(state, known[name], new_plan), stages[name]
        if old.sweep != new.sweep:
            rerun.setdefault(name, f"it {'now has variants' if new.sweep else 'has no variants any more'}")
        elif new.sweep:
            continue  # its variants say what has changed
        elif any(_rule(old, key) != _rule(new, key) for key in known[name].stage.choices):
            rerun.setdefault(name, "it chooses its input in another way")
        elif (old.is_template or _is_done(state, known[name])) and alters_result(old, new):
            rerun.setdefault(name, "it had finished, and its definition has changed")
        elif _origins(old) != _origins(new) and state.history.attempts(known[name]):
            rerun.setdefault(name, "its checkpoints came from other inputs")
        elif name in diff.added and any(
            state.plans.first_revision(known[parent]) > known[name].revision
            for parent in _parents(new, known[name]) & known.keys()
        ):
            rerun.setdefault(name, "what it depends on has run again since it was removed")
        elif alters_result(old, new):
            diff.altered.append(name)
    for name in known:
        chosen = {
            each for choice in known[name].stage.choices.values() for each in (choice.winner, choice.scorer)
        }
        if gone := sorted(chosen - stages.keys()):
            rerun.setdefault(name, f"it had chosen {gone[0]}, which is dropped")
    while True:
        diff.altered = [name for name in diff.altered if name not in rerun]
        following = {
            name: f"it depends on {parent}, which starts again"
            for name in known.keys() - rerun.keys()
            for parent in sorted(_parents(stages[name], known[name]) & rerun.keys())
        }
        if not following:
            return
        rerun |= following


def _rule(stage: Stage, key: str) -> tuple[object, ...] | None:
    """How the stage chooses this input, if it does."""
    source = stage.inputs.get(key)
    return (source.stage, source.best.reference, source.best.goal) if source and source.best else None


def _parents(stage: Stage, old: StageVersion) -> frozenset[str]:
    """Once it has chosen, a stage depends on the winner and on no other variant."""
    chosen = {key: old.stage.inputs[key] for key in old.stage.choices.keys() & stage.inputs.keys()}
    return stage.model_copy(update={"inputs": stage.inputs | chosen}).parents


def _origins(stage: Stage) -> set[tuple[object, ...]]:
    """The models and checkpoints that a stage starts from. Other data may change under a run that goes on."""
    return {
        (source.stage, source.output, source.step, source.location, _rule(stage, name))
        for name, source in stage.inputs.items()
        if name == START_FROM
        or source.best
        or source.kind in ("hub", "checkpoint")
        or (source.type or "").endswith("checkpoint")
    }


def _has_new_budget(state: State, name: str, diff: PlanDiff) -> bool:
    return bool(diff.budget and state.snapshot.budget_stop(name))


def describe_effects(state: State, diff: PlanDiff) -> list[str]:
    """What applying the difference does to each stage that is there."""
    lines = []
    returning = {name: old for name in diff.added if (old := state.plans.last_version(name))}
    for name, old in {**state.plans.stages, **returning}.items():
        generation = state.history.generation(old)
        if old.origin == "every" or old.stage.sweep:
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
        elif name in diff.changed or name in returning or diff.source or _has_new_budget(state, name, diff):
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
        if name not in diff.rerun and name not in diff.removed:
            for key, choice in old.stage.choices.items():
                sweep = choice.winner.partition("@")[0]
                if any(each.startswith(f"{sweep}@") for each in (*diff.added, *diff.rerun)):
                    whole = name.partition("@")[0]  # a variant alone would take its siblings' choice again
                    lines.append(
                        f"{name} keeps its {key} from {choice.winner}; --rerun {whole} chooses again."
                    )
    return lines

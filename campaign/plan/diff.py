"""How a new declaration differs from the one on disk, and what that means for each stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from campaign.journal.stage_version import Origin, StageVersion
from campaign.journal.state import State
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.spec.changes import alters_result, describe_changes, relocated
from campaign.spec.stage import Stage


@dataclass(frozen=True)
class NewPlan:
    stages: Mapping[str, Stage]  # parents first
    origin: Origin
    source: SourceSnapshot
    complete: bool = False  # stages of this origin that it leaves out are removed
    rerun: Collection[str] = ()
    own_file: str | None = None  # in the source; changes to it show as changes to the stages


@dataclass
class Difference:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: dict[str, list[str]] = field(default_factory=dict)
    source: list[str] = field(default_factory=list)
    afresh: dict[str, str] = field(default_factory=dict)  # stages that start again from step 0, and why
    altered: list[str] = field(default_factory=list)  # unfinished stages that will give another result
    moved: bool = False  # the project has, and so its frozen copy links to the wrong place

    def __bool__(self) -> bool:
        return self.moved or bool(self.added or self.removed or self.changed or self.source or self.afresh)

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
    """Inputs and checkpoint folders are data, however small."""
    places = [
        source.location for stage in stages for source in stage.inputs.values() if source.kind == "path"
    ]
    places += [stage.checkpoints.path for stage in stages]
    return SourceSnapshot.read(folder, listed, {state_dir, *(Path(place) for place in places if place)})


def last_declaration(state: State, name: str) -> StageVersion | None:
    """Also of a stage that was removed, which goes on where it was if it comes back."""
    return state.declared_as(name, state.last_generations[name]) if name in state.last_generations else None


def _has_moved(state: State, old: StageVersion, proposal: NewPlan) -> bool:
    """The project was moved, or copied with its run directory, and is not just another checkout."""
    before, now, run = Path(old.folder), proposal.source.folder, state.run.path
    return before != now and (
        not before.exists() or (run.is_relative_to(now) and not run.is_relative_to(before))
    )


def earlier_stage(state: State, old: StageVersion, proposal: NewPlan) -> Stage:
    moved = _has_moved(state, old, proposal)
    return relocated(old.stage, Path(old.folder), proposal.source.folder) if moved else old.stage


def _is_done(state: State, old: StageVersion) -> bool:
    name = old.stage.name
    return state.standing(name).state == "done" or state.run.outputs(name, old.generation).exists()


def compare(state: State, proposal: NewPlan) -> Difference:
    declared, difference = state.declared, Difference()
    for name, stage in proposal.stages.items():
        if name not in declared:
            difference.added.append(name)
        elif lines := describe_changes(earlier_stage(state, declared[name], proposal), stage):
            difference.changed[name] = lines
    if proposal.complete:
        left_out = [name for name in declared if name not in proposal.stages]
        difference.removed = [name for name in left_out if declared[name].origin == proposal.origin]
    known = [declared[name] for name in proposal.stages if name in declared]
    if newest := max(known, key=lambda old: old.revision, default=None):
        frozen = SourceSnapshot.frozen(state.run, newest.source or "")
        difference.source = proposal.source.changes_since(frozen, ignore=[proposal.own_file or ""])
    difference.moved = any(_has_moved(state, old, proposal) for old in known)
    _find_reruns(state, proposal, difference)
    return difference


def _find_reruns(state: State, proposal: NewPlan, difference: Difference) -> None:
    afresh = difference.afresh
    stages = {name: old.stage for name, old in state.declared.items()} | dict(proposal.stages)
    for name in proposal.rerun:
        afresh[state.declaration(name).stage.name] = "that was asked for"
    known = {name: last for name in stages if (last := last_declaration(state, name))}
    for name in known.keys() & {*difference.changed, *difference.added}:
        old, new = earlier_stage(state, known[name], proposal), stages[name]
        if (old.is_template or _is_done(state, known[name])) and alters_result(old, new):
            afresh.setdefault(name, "it had finished, and its definition has changed")
        elif _origins(old) != _origins(new) and state.attempts(known[name]):
            afresh.setdefault(name, "its checkpoints came from other inputs")
        elif name in difference.added and any(
            state.began_in(known[parent]) > known[name].revision for parent in new.parents & known.keys()
        ):
            afresh.setdefault(name, "what it depends on has run again since it was removed")
        elif alters_result(old, new):
            difference.altered.append(name)
    while True:
        difference.altered = [name for name in difference.altered if name not in afresh]
        following = {
            name: f"it depends on {parent}, which starts again"
            for name in known.keys() - afresh.keys()
            for parent in sorted(stages[name].parents & afresh.keys())
        }
        if not following:
            return
        afresh |= following


def _origins(stage: Stage) -> set[tuple[object, ...]]:
    """The models and checkpoints that a stage starts from. Other data may change under a run that goes on."""
    return {
        (source.stage, source.output, source.step, source.location)
        for source in stage.inputs.values()
        if source.kind in ("hub", "checkpoint") or (source.type or "").endswith("checkpoint")
    }


def consequences(state: State, difference: Difference) -> list[str]:
    """What adopting the difference does to each stage that is there."""
    lines = []
    returning = {name: old for name in difference.added if (old := last_declaration(state, name))}
    for name, old in (state.declared | returning).items():
        generation = state.generation(old)
        if old.origin == "every":
            continue
        if name in difference.removed:
            lines.append(f"{name} is dropped; what it committed stays.")
        elif name in difference.afresh and (state.attempts(old) or _is_done(state, old)):
            lines.append(
                f"{name} reruns from the start, because {difference.afresh[name]}; what it committed stays."
            )
        elif _is_done(state, old):
            doubt = f"; if the new source matters to it, pass --rerun {name}" if difference.source else ""
            lines.append(
                f"{name} is done and is skipped, because its definition gives the same result{doubt}."
            )
        elif name in difference.changed or name in returning or difference.source:
            step = max(generation.checkpoints, default=None)
            running = any(attempt.ended is None for attempt in state.attempts(old)[-1:])
            if step is not None:
                lines.append(f"{name} goes on from step {step} with the new version.")
            elif running and name not in difference.altered:
                lines.append(
                    f"{name} is running, and gets the new version once it has saved or is relaunched."
                )
            else:
                lines.append(f"{name} runs with the new version.")
    return lines

"""Putting stages on the disk, and working out what a changed declaration means for those that are there."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from campaign.chain.downloads import download_inputs
from campaign.chain.inputs import require_inputs, secure_inputs
from campaign.chain.source import Source
from campaign.journal.declarations import Declaration, Origin
from campaign.journal.state import State
from campaign.spec.changes import alters_result, describe_changes
from campaign.spec.stage import Stage


@dataclass(frozen=True)
class Proposal:
    stages: Mapping[str, Stage]  # parents first
    origin: Origin
    source: Source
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

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.source or self.afresh)

    def lines(self) -> list[str]:
        return [
            *(f"{name}: new stage" for name in self.added),
            *(f"{name}: removed" for name in self.removed),
            *(f"{name}: {line}" for name, lines in self.changed.items() for line in lines),
            *(f"source: {line}" for line in self.source),
        ]


def read_source(
    state_dir: Path, folder: Path, listed: Collection[str] | None, stages: Collection[Stage]
) -> Source:
    """Inputs and checkpoint folders are data, however small."""
    places = [
        source.location for stage in stages for source in stage.inputs.values() if source.kind == "path"
    ]
    places += [stage.checkpoints.path for stage in stages]
    return Source.read(folder, listed, {state_dir, *(Path(place) for place in places if place)})


def compare(state: State, proposal: Proposal) -> Difference:
    declared, difference = state.declared, Difference()
    for name, stage in proposal.stages.items():
        if name not in declared:
            difference.added.append(name)
        elif lines := describe_changes(declared[name].stage, stage):
            difference.changed[name] = lines
    if proposal.complete:
        left_out = [name for name in declared if name not in proposal.stages]
        difference.removed = [name for name in left_out if declared[name].origin == proposal.origin]
    known = [declared[name] for name in proposal.stages if name in declared]
    if newest := max(known, key=lambda old: old.revision, default=None):
        frozen = Source.frozen(state.run, newest.source or "")
        difference.source = proposal.source.changes_since(frozen, ignore=[proposal.own_file or ""])
    _find_reruns(state, proposal, difference)
    return difference


def _find_reruns(state: State, proposal: Proposal, difference: Difference) -> None:
    afresh = difference.afresh
    stages = {name: old.stage for name, old in state.declared.items()} | dict(proposal.stages)
    for name in proposal.rerun:
        afresh[state.declaration(name).stage.name] = "that was asked for"
    for name in difference.changed:
        old, new = state.declared[name].stage, stages[name]
        if (old.is_template or state.standing(name).state == "done") and alters_result(old, new):
            afresh.setdefault(name, "it had finished, and its definition has changed")
        elif _origins(old) != _origins(new) and state.attempts(state.declared[name]):
            afresh.setdefault(name, "its checkpoints came from other inputs")
    while True:
        following = {
            name: f"it depends on {parent}, which starts again"
            for name in state.declared.keys() - afresh.keys()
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
    for name, old in state.declared.items():
        generation = state.generation(old)
        if old.origin == "every":
            continue
        if name in difference.removed:
            lines.append(f"{name} is dropped; what it committed stays.")
        elif name in difference.afresh and (state.attempts(old) or state.standing(name).state == "done"):
            lines.append(
                f"{name} reruns from the start, because {difference.afresh[name]}; what it committed stays."
            )
        elif state.standing(name).state == "done":
            doubt = f"; if the new source matters to it, pass --rerun {name}" if difference.source else ""
            lines.append(
                f"{name} is done and is skipped, because its definition gives the same result{doubt}."
            )
        elif name in difference.changed or difference.source:
            step = max(generation.checkpoints, default=None)
            lines.append(
                f"{name} {'runs' if step is None else f'goes on from step {step}'} with the new version."
            )
    return lines


def adopt(state: State, proposal: Proposal, difference: Difference) -> bool:
    """Write the proposal as the next plan. False if another was written since the comparison."""
    revision, run = state.revision, state.run
    for stage in proposal.stages.values():
        if stage.name in difference.afresh or state.standing(stage.name).state != "done":
            require_inputs(stage)
        if stage.checkpoints.path:  # so that the frozen copy links to it
            Path(stage.checkpoints.path).mkdir(parents=True, exist_ok=True)
    downloads = {
        name: download_inputs(stage, state.declared.get(name)) for name, stage in proposal.stages.items()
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
        old = state.declared.get(name)
        generation = state.last_generations.get(name, 0) + (old is None or name in difference.afresh)
        if name in proposal.stages:
            stage = proposal.stages[name]
            stages[name] = Declaration(
                stage=stage, origin=proposal.origin, generation=generation, downloads=downloads[name], **where
            )
        elif old and old.origin != "every":
            stages[name] = old.model_copy(
                update={"generation": generation, **(where if name in branches else {})}
            )
    if not state.declare(stages, [*difference.removed, *_stale_runs(state, difference)], expected=revision):
        return False
    for name in (*difference.added, *difference.changed):
        secure_inputs(state, proposal.stages[name])
    return True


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


def _frozen_source(state: State, proposal: Proposal) -> str:
    """The latest copy if it still serves, else a new one."""
    run, latest = state.run, state.latest_source(proposal.origin)
    text = " ".join(
        stage.model_dump_json(include={"command", "arguments", "env", "probe"})
        for stage in proposal.stages.values()
    )
    if latest and ".." not in text and Source.frozen(run, latest) == proposal.source:
        return latest
    earlier = {run.path / old.workdir for old in state.declared.values() if old.source}
    return proposal.source.freeze(run, text, earlier)

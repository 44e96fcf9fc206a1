"""Decides which stages get a working folder of their own. All others share the frozen copy.

A stage gets one if it runs a copy of another's command, as a branch or a variant does, or if in the shared
folder its outputs could not be told from another's. `folder_mirror.py` makes the folder.
"""

from collections.abc import Mapping
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.files import exists
from campaign.journal.state import State
from campaign.plan.diff import NewPlan, PlanDiff
from campaign.spec.places import overlap, project_places
from campaign.spec.stage import Stage


def keep_apart(stages: Mapping[str, Stage], folder: Path, settled: Mapping[str, bool]) -> dict[str, str]:
    """The stages that need a folder of their own, each with the reason.

    `settled` says for those that cannot change their folder any more whether they have one. Of two that
    clash, the first stays in the shared folder.
    """
    reasons: dict[str, str] = {}
    sharing = {name for name, has_own in settled.items() if not has_own}
    for name, stage in stages.items():
        if not settled.get(name) and (reason := _clash(stage, stages, sharing, folder)):
            reasons[name] = reason
        elif name not in settled:
            sharing.add(name)
    return reasons


def _clash(stage: Stage, stages: Mapping[str, Stage], sharing: set[str], folder: Path) -> str | None:
    if stage.variant:
        return "it is a variant"
    mine = [path for _, path, fixed in project_places(stage, folder) if not fixed]
    if mine and stage.is_template:
        return "all its runs write their outputs to one place"
    for other in stages.values() if mine else ():
        if other.name == stage.name:
            continue
        saves = other.checkpoints.path
        if saves and any(overlap(path, Path(saves).resolve()) for path in mine):
            return f"{other.name} saves checkpoints where it writes an output"
        theirs = [path for _, path, fixed in project_places(other, folder) if fixed or other.name in sharing]
        # One that starts after the other is done may read its files, and can tell them from its own.
        if {*mine} & {*theirs} or (
            any(overlap(path, each) for path in mine for each in theirs)
            and not _waits_for(stage, other.name, stages)
            and not _waits_for(other, stage.name, stages)
        ):
            return f"{other.name} writes an output to the same place"
    return None


def _waits_for(stage: Stage, other: str, stages: Mapping[str, Stage]) -> bool:
    """Whether it starts only once the other is done. A checkpoint can be read before that."""
    done_first: set[str] = set()
    waiting = [stage]
    while waiting:
        parents = waiting.pop().prerequisites
        waiting += [stages[name] for name in parents - done_first if name in stages]
        done_first |= parents
    return other in done_first


def own_folders(state: State, new_plan: NewPlan, diff: PlanDiff) -> set[str]:
    """Those of a new plan. A stage that has started keeps its folder, since its files are there."""
    known = {name: old for name, old in state.plans.stages.items() if name not in diff.removed}
    stages = {name: old.stage for name, old in known.items() if old.origin != "every"} | dict(new_plan.stages)
    settled = {name: old.own_folder for name, old in known.items() if name not in new_plan.stages}
    for name in new_plan.stages.keys() - diff.rerun.keys():
        old = state.plans.last_version(name)
        if old and state.history.attempts(old):
            settled[name] = old.own_folder
        elif not old and (generation := max(state.run.generations_with_folders(name), default=0)):
            settled[name] = exists(state.run.own_folder(name, generation))  # its plans are lost
    reasons = keep_apart(stages, new_plan.source.folder, settled)
    for name in (name for name in reasons if name in settled and name in known):
        is_affected = bool(diff.added or diff.changed) and state.status(name).state != "done"
        if is_affected:
            raise BadInput(
                f"{name} has started in the working folder that stages share, and now {reasons[name]}: "
                f"give each its own place, or start from step 0 in a new folder with --rerun {name}"
            )
    return {name for name in new_plan.stages if settled.get(name, name in reasons)}

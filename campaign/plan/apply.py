"""Starting a campaign or joining one that runs: the one path that files and Python scripts share."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.chain.control import resume
from campaign.journal.state import State
from campaign.plan.diff import NewPlan, PlanDiff, compare, describe_effects, read_source
from campaign.plan.inputs import require_inputs
from campaign.plan.later_defaults import as_frozen
from campaign.plan.lost_plans import keep_inputs_of_lost_stages
from campaign.plan.privacy import restrict_run_directory
from campaign.plan.source_repair import SourceRepair, repair_sources
from campaign.plan.write import apply_plan
from campaign.spec.stage import Plan, Stage


class PlanChanged(BadInput):
    """The file or script differs from what the campaign runs, and no update was asked for."""

    def __init__(self, name: str, changes: list[str], effects: list[str], remedy: str) -> None:
        lines = [f"{name} differs from what was frozen:", *(f"  {line}" for line in changes)]
        lines += [
            f"{remedy} applies this" + (", and then:" if effects else "."),
            *(f"  {line}" for line in effects),
        ]
        super().__init__("\n".join(lines))


@dataclass
class ApplyResult:
    """What `declare` has done. The lists are lines for the user, but `continued` names stages."""

    froze: bool = False
    changes: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    continued: list[str] = field(default_factory=list)


def propose_plan(plan: Plan, file: Path, run_dir: Path, rerun: Collection[str] = ()) -> NewPlan:
    source = read_source(run_dir.resolve(), plan.folder, plan.source, plan.stages.values())
    return NewPlan(
        plan.stages, "file", source, complete=True, rerun=rerun, own_file=file.name, budget=plan.budget
    )


def require_startable(stages: Collection[Stage]) -> None:
    """What would make the first job fail at once is refused before anything is written."""
    for command in {stage.site.scheduler_plugin.submit_command for stage in stages}:
        if command and shutil.which(command) is None:
            raise BadInput(
                f"{command} is not on the PATH: run this on the site's login node, "
                "or see the job scripts with `campaign check`"
            )
    for stage in stages:
        require_inputs(stage)


def declare(
    state: State, new_plan: NewPlan, update: bool, remedy: str = "--update", last_command: int | None = None
) -> ApplyResult:
    """Bring the disk in line with the new plan, and lift stops and failures. Submits nothing."""
    last_command = state.commands.last if last_command is None else last_command
    state.refresh()
    notes = restrict_run_directory(state.run, new_plan)
    mended = bool(state.plans.lost)
    if mended:
        notes += _mend_plans(state, new_plan, update)
    if not update:
        stages = {
            name: as_frozen(new, state.plans.last_version(name)) for name, new in new_plan.stages.items()
        }
        new_plan = replace(new_plan, stages=stages)
    repairs = repair_sources(state, new_plan.source)
    while True:
        state.refresh()
        diff = compare(state, new_plan)
        first = not any(old.origin == new_plan.origin for old in state.plans.stages.values())
        replaced = diff.budget if state.plans.budget.node_hours else []  # whoever has set that budget
        start = ApplyResult(
            changes=replaced if first else diff.lines(), effects=describe_effects(state, diff)
        )
        if not update and (replaced or (not first and _needs_consent(new_plan, diff))):
            gone = sorted({name for repair in repairs for name in repair.beyond_repair})
            losses = [f"source: the frozen copy of {name} is gone or damaged too" for name in gone]
            raise PlanChanged(state.run.name, [*start.changes, *losses], start.effects, remedy)
        if not (diff if update or new_plan.complete else diff.added or diff.moved or diff.budget):
            break
        if apply_plan(state, new_plan, diff):
            start.froze = True
            _rerun_if_finished_meanwhile(state, new_plan, diff)
            break
    for repair in repairs:
        notes += SourceRepair(restored=repair.restored).lines() if start.froze else repair.lines()
    start.effects[:0] = notes
    start.froze |= mended
    names = list(state.plans.stages) if new_plan.complete else list(new_plan.stages)
    renewed = [name for name in names if name in diff.changed or (diff.source and start.froze)]
    start.continued = resume(state, names, renewed, last_command)
    return start


def _mend_plans(state: State, new_plan: NewPlan, update: bool) -> list[str]:
    """Write a plan that makes up for the lost ones. It needs consent, since nothing can be compared."""
    if not update:
        raise state.plans.loss()
    restated = replace(new_plan, rerun=())
    while state.plans.lost:
        apply_plan(state, restated, PlanDiff())
    return [
        "A plan was lost, so the stages are taken as they are defined now. Those that had finished are kept, "
        "and the others go on from their checkpoints.",
        *(keep_inputs_of_lost_stages(state) if new_plan.complete else ()),
    ]


def _rerun_if_finished_meanwhile(state: State, new_plan: NewPlan, diff: PlanDiff) -> None:
    """Stages that finished in their old version between the comparison and the new plan."""
    late = [name for name in diff.altered if state.status(name).state == "done"]
    while late and not apply_plan(state, again := replace(new_plan, rerun=late), compare(state, again)):
        state.refresh()


def _needs_consent(new_plan: NewPlan, diff: PlanDiff) -> bool:
    """A script adds its stages one by one, and may write beside itself, so only a changed stage stops it.

    A stage has changed too if its variants are others.
    """
    has_grown = 0 < len(diff.added) < len(new_plan.stages)
    return bool(diff.lines() if new_plan.complete else diff.changed or diff.removed or has_grown)

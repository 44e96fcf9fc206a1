"""Starting a campaign or joining one that runs: the one path that files and Python scripts share."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.chain.control import resume
from campaign.journal.state import State
from campaign.plan.diff import Difference, NewPlan, compare, consequences, read_source
from campaign.plan.inputs import require_inputs
from campaign.plan.write import apply_plan
from campaign.spec.stage import Plan, Stage

_CLIENTS = {"slurm": "sbatch", "pbs": "qsub"}


class Changed(BadInput):
    """The declaration differs from what the campaign runs, and no update was asked for."""

    def __init__(self, name: str, changes: list[str], effects: list[str], remedy: str) -> None:
        lines = [f"{name} differs from what was frozen:", *(f"  {line}" for line in changes)]
        lines += [
            f"{remedy} adopts this" + (", and then:" if effects else "."),
            *(f"  {line}" for line in effects),
        ]
        super().__init__("\n".join(lines))


@dataclass
class Start:
    froze: bool = False
    changes: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    continued: list[str] = field(default_factory=list)


def propose_plan(plan: Plan, file: Path, run_dir: Path, rerun: Collection[str] = ()) -> NewPlan:
    source = read_source(run_dir.resolve(), plan.folder, plan.source, plan.stages.values())
    return NewPlan(plan.stages, "file", source, complete=True, rerun=rerun, own_file=file.name)


def require_startable(stages: Collection[Stage]) -> None:
    """What would make the first job fail at once is refused before anything is written."""
    for scheduler in {stage.site.scheduler for stage in stages} & _CLIENTS.keys():
        if shutil.which(_CLIENTS[scheduler]) is None:
            raise BadInput(
                f"{_CLIENTS[scheduler]} is not on the PATH: run this on the site's login node, "
                "or see the job scripts with `campaign check`"
            )
    for stage in stages:
        require_inputs(stage)


def declare(
    state: State, proposal: NewPlan, update: bool, remedy: str = "--update", last_order: int | None = None
) -> Start:
    """Bring the disk in line with the proposal, and lift stops and failures. Submits nothing."""
    last_order = state.orders.last if last_order is None else last_order
    while True:
        state.refresh()
        difference = compare(state, proposal)
        first = not any(old.origin == proposal.origin for old in state.declared.values())
        start = Start(changes=[] if first else difference.lines(), effects=consequences(state, difference))
        if not update and not first and _needs_consent(proposal, difference):
            raise Changed(state.run.name, start.changes, start.effects, remedy)
        if not (difference if update or proposal.complete else difference.added or difference.moved):
            break
        if apply_plan(state, proposal, difference):
            start.froze = True
            _rerun_latecomers(state, proposal, difference)
            break
    names = list(state.declared) if proposal.complete else list(proposal.stages)
    renewed = [name for name in names if name in difference.changed or (difference.source and start.froze)]
    start.continued = resume(state, names, renewed, last_order)
    return start


def _rerun_latecomers(state: State, proposal: NewPlan, difference: Difference) -> None:
    """Stages that finished in their old version between the comparison and the new plan."""
    late = [name for name in difference.altered if state.standing(name).state == "done"]
    while late and not apply_plan(state, again := replace(proposal, rerun=late), compare(state, again)):
        state.refresh()


def _needs_consent(proposal: NewPlan, difference: Difference) -> bool:
    """A script adds its stages one by one, and may write beside itself, so only a changed stage stops it."""
    return bool(difference.lines() if proposal.complete else difference.changed)

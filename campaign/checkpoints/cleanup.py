"""Frees the space that killed attempts, killed prunes and finished readers leave behind."""

from collections.abc import Iterator

from campaign.base.disk import remove
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import clear_unfinished_copies, free_copies
from campaign.checkpoints.retention import finish_pruning
from campaign.journal.lease import Lease
from campaign.journal.state import State


def clear_abandoned_saves(run: StageRun, first_lease: int = 1) -> None:
    """Delete what attempts staged and never committed. The last one's stays until the stage is done."""
    leases = run.dir.leases(run.name)
    newest = leases.last()
    is_done = run.dir.has_outputs(run.name, run.version.generation)
    for number in range(max(1, first_lease), newest if is_done else newest - 1):
        for folder in Lease(leases, number).abandoned():
            remove(folder)


def clear_leftovers(run: StageRun) -> None:
    """All that this stage has left behind and nothing will read."""
    finish_pruning(run)
    clear_abandoned_saves(run)
    clear_unfinished_copies(run.state)


def all_generations(state: State, name: str) -> Iterator[StageRun]:
    for generation in range(1, state.plans.last_generations[name] + 1):
        yield StageRun(state, state.plans.of_generation(name, generation))


def free_copies_read_by(reader: StageRun) -> None:
    """Once a stage is done, the copies that were made for it may go."""
    stages = reader.state.plans.stages
    for source in reader.stage.inputs.values():
        if source.kind == "checkpoint" and source.stage and source.stage in stages:
            free_copies(StageRun(reader.state, stages[source.stage]))

"""Works out from the rest of the run directory what a lost plan had said, so that `--update` can go on.

The stages come from the campaign file again. What the file cannot tell is each stage's generation, which
decides where its checkpoints and outputs are looked for.
"""

from collections.abc import Mapping

from campaign.checkpoints.retention import pin_name
from campaign.journal.commands import append_command
from campaign.journal.stage_version import Origin, StageVersion
from campaign.journal.state import State
from campaign.spec.stage import Stage


def generation_reached(state: State, stage: Stage, decided: Mapping[str, StageVersion]) -> int:
    """The highest of which there is a sign. `decided` holds the stage's parents."""
    run, name = state.run, stage.name
    generation = max(
        1,
        state.plans.highest_generation(name),
        *run.generations_with_folders(name),
        *state.history.stage(name).generations,
        *(slot.intent["generation"] for slot in state.slots(name)),
    )
    parent_runs_again = any(
        parent.generation > 1 and not run.has_outputs(parent.stage.name, parent.generation)
        for parent in (decided[each] for each in stage.prerequisites if each in decided)
        if not (parent.stage.is_template or parent.stage.sweep)
    )
    if parent_runs_again and run.has_outputs(name, generation):  # they are from the parent's earlier run
        return generation + 1
    return generation


def surviving_stages(
    state: State, origin: Origin, restated: Mapping[str, StageVersion]
) -> dict[str, StageVersion]:
    """The stages of the remaining plans that the new plan does not speak for, such as branches."""
    stages = dict(restated)
    for name, old in state.plans.readable.items():
        if name not in stages and old.origin not in (origin, "every"):
            stages[name] = old.model_copy(update={"generation": generation_reached(state, old.stage, stages)})
    return {name: version for name, version in stages.items() if name not in restated}


def keep_inputs_of_lost_stages(state: State) -> list[str]:
    """Pin the present checkpoints if a stage is known only by its folder, since it may read any of them.

    Returns what to tell the user.
    """
    unknown = [name for name in state.run.stage_names() if name not in state.plans.stages and "@" not in name]
    if not unknown:
        return []
    pins = [
        pin_name(name, version.generation, step)
        for name, version in state.plans.stages.items()
        for step in {
            *state.history.generation(version).checkpoints,
            *state.run.held_steps(name, version.generation),
        }
    ]
    if pins:
        append_command(state.run.commands, "pin", pins, reason="a stage of a lost plan may read it")
    return [
        f"No plan is left for {', '.join(unknown)}. A branch goes on from its checkpoints if you repeat its "
        "`campaign branch`. The other stages' present checkpoints are pinned, in case it reads one."
    ]

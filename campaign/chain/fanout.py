"""A stage with the input `STAGE@every:N` stands for one run per such checkpoint, named `NAME@STEP`."""

from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State


def declare_runs_per_checkpoint(state: State) -> None:
    while runs := _missing_runs(state):
        state.write_plan(runs)


def _missing_runs(state: State) -> dict[str, StageVersion]:
    runs = {}
    for name, template in state.plans.stages.items():
        for step in state.snapshot.steps_without_a_run(template):
            inputs = {
                key: source.model_copy(update={"kind": "checkpoint", "step": step})
                if source.kind == "every"
                else source
                for key, source in template.stage.inputs.items()
            }
            run = f"{name}@{step}"
            checkpoints = template.stage.checkpoints.model_copy(update={"path": None})
            stage = template.stage.model_copy(
                update={"name": run, "inputs": inputs, "checkpoints": checkpoints}
            )
            generation = state.plans.last_generations.get(run, 0) + 1
            runs[run] = template.model_copy(
                update={"stage": stage, "origin": "every", "generation": generation}
            )
    return runs

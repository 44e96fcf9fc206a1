"""What casts doubt on a stage: the guard's warnings, a start from step 0, a parent that was rolled back."""

from campaign.journal.state import State


def suspect_stages(state: State) -> dict[str, str]:
    """Each with the checkpoint that it descends from."""
    suspects = {}
    for name, owner in state.declared.items():
        for rollback in state.generation(owner).rollbacks:
            for step in rollback["steps"]:
                for reader in state.readers_of(name, step):
                    if any(attempt.started <= rollback["time"] for attempt in state.attempts(reader)):
                        suspects[reader.stage.name] = f"{name}@{step}"
    for name, declared in state.declared.items():  # parents come first
        for parent in {source.stage or "" for source in declared.stage.inputs.values()} & suspects.keys():
            suspects.setdefault(name, suspects[parent])
    return suspects


def restart_warnings(state: State) -> list[str]:
    warnings = []
    for name, declared in state.declared.items():
        generation, attempts = state.generation(declared), state.attempts(declared)
        if not attempts or state.standing(name).state == "done":
            continue
        reached = max((attempt.step or 0 for attempt in attempts[:-1]), default=0)
        if reached and attempts[-1].resumed_from is None:
            warnings.append(
                f"{name} started again from step 0 in attempt {attempts[-1].number}, after it had reached "
                f"step {reached}: it had no checkpoint to resume from."
            )
        if generation.unrecognised and generation.highest is None:
            warnings.append(f"{name} has no whole checkpoint: {generation.unrecognised}.")
    return warnings


def rollback_warnings(state: State) -> list[str]:
    warnings = [
        f"{name} is suspect: it descends from {checkpoint}, which a rollback has set aside."
        for name, checkpoint in suspect_stages(state).items()
    ]
    for name, declared in state.declared.items():
        if warning := state.generation(declared).warning:
            warnings.append(f"{name}, at step {warning['step']}: {warning['reason']}")
    return warnings

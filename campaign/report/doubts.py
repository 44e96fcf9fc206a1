"""What the guard has warned of, and the stages that started from a checkpoint that was later rolled back."""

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


def rollback_warnings(state: State) -> list[str]:
    warnings = [
        f"{name} is suspect: it descends from {checkpoint}, which a rollback has set aside."
        for name, checkpoint in suspect_stages(state).items()
    ]
    for name, declared in state.declared.items():
        if warning := state.generation(declared).warning:
            warnings.append(f"{name}, at step {warning['step']}: {warning['reason']}")
    return warnings

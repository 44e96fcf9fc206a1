"""Hugging Face's Trainer, and what is built on it, such as TRL."""

import fnmatch
import json
from pathlib import Path

from campaign.base.files import names_in, read_if_there
from campaign.frameworks.protocol import CheckpointLayout, Completeness, Framework

_TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_TRAINING_STATE = ("optimizer*", "scheduler.pt", "rng_state*.pth")


class TrainerLayout(CheckpointLayout):
    """`checkpoint-N/` is whole when its state names step N, and it holds what the one before held."""

    name_pattern = r"checkpoint-(\d+)"
    artifact_type = "hf-checkpoint"

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        return Completeness(path / _TRAINER_STATE, _flaw(path, step, previous))


def _flaw(path: Path, step: int, previous: Path | None) -> str | None:
    try:
        if json.loads(read_if_there(path / _TRAINER_STATE) or "")["global_step"] != step:
            return f"its {_TRAINER_STATE} names another step"
    except (ValueError, KeyError, TypeError):
        return f"its {_TRAINER_STATE} is missing or cut short"
    names = names_in(path)
    if not any(fnmatch.filter(names, pattern) for pattern in _WEIGHTS):
        return "it has no weights"
    # Trainer resumes without these and says nothing. `save_only_model` always leaves them out.
    earlier = names_in(previous) if previous else frozenset()
    expected = [pattern for pattern in _TRAINING_STATE if fnmatch.filter(earlier, pattern)]
    if "scheduler.pt" in names and not fnmatch.filter(names, "global_step*"):
        expected.append("optimizer*")
    missing = next((pattern for pattern in expected if not fnmatch.filter(names, pattern)), None)
    return f"it has no {missing}" if missing else None


# Trainer's last line gives the mean loss of the whole run, beside `train_runtime`.
FRAMEWORK = Framework(TrainerLayout(), summary_hints=("train_runtime",))

"""Hugging Face's Trainer, and what is built on it, such as TRL."""

import fnmatch
import json
import re
from pathlib import Path

from campaign.base.files import exists, names_in, read_if_there
from campaign.frameworks.common import has_successor
from campaign.frameworks.protocol import Adapter, CheckpointLayout, Completeness, Framework

_TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_TRAINING_STATE = ("optimizer*", "scheduler.pt", "rng_state*.pth")
_ARGUMENTS = "training_args.bin"
_UNFINISHED = "checkpoint-is-incomplete.txt"  # lies in it during a save on SIGTERM
_RANKS_RNG = re.compile(r"rng_state_(\d+)\.pth")


class TrainerLayout(CheckpointLayout):
    """`checkpoint-N/` is whole when its state names step N, and it holds what the one before held."""

    name_pattern = r"checkpoint-(\d+)"
    artifact_type = "hf-checkpoint"

    def recognises(self, names: frozenset[str]) -> bool:
        return not names.isdisjoint((_TRAINER_STATE, _ARGUMENTS, _UNFINISHED))

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        return Completeness(path / _TRAINER_STATE, _flaw(path, step, previous))


def _flaw(path: Path, step: int, previous: Path | None) -> str | None:
    try:
        if json.loads(read_if_there(path / _TRAINER_STATE) or "")["global_step"] != step:
            return f"its {_TRAINER_STATE} names another step"
    except (ValueError, KeyError, TypeError):
        return f"its {_TRAINER_STATE} is missing or cut short"
    names = names_in(path)
    if _UNFINISHED in names:
        return f"it holds {_UNFINISHED}"
    if not any(fnmatch.filter(names, pattern) for pattern in _WEIGHTS):
        return "it has no weights"
    # Trainer resumes without these and says nothing. `save_only_model` always leaves them out.
    earlier = names_in(previous) if previous else frozenset()
    expected = [pattern for pattern in _TRAINING_STATE if fnmatch.filter(earlier, pattern)]
    if "scheduler.pt" in names and not fnmatch.filter(names, "global_step*"):
        expected.append("optimizer*")
    missing = next((pattern for pattern in expected if not fnmatch.filter(names, pattern)), None)
    if missing:
        return f"it has no {missing}"
    # Each rank writes its own, and rank 0 does not wait for the others.
    ranks = _ranks(names)
    count = max(max(ranks) + 1, 2) if ranks else 0  # a single process writes rng_state.pth
    if previous and len(_ranks(earlier)) > count > 0 and _has_as_many_ranks(path, step, previous):
        count = len(_ranks(earlier))
    return next((f"it has no rng_state_{rank}.pth" for rank in range(count) if rank not in ranks), None)


def _ranks(names: frozenset[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := _RANKS_RNG.fullmatch(name))}


def _has_as_many_ranks(path: Path, step: int, previous: Path) -> bool:
    """A run may go on with fewer ranks. Its stored arguments then differ, as they hold the world size."""
    files = (path / _ARGUMENTS, previous / _ARGUMENTS)
    now, before = (file.read_bytes() if exists(file) else None for file in files)
    return now == before and not has_successor(path, step)


_PRELOAD = (
    *("transformers.trainer", "datasets.arrow_dataset", "peft"),
    *(f"trl.trainer.{method}_trainer" for method in ("sft", "dpo", "grpo", "kto", "reward", "rloo")),
)
_ADAPTER = Adapter(
    Path(__file__).with_name("adapter"),
    modules=("transformers.trainer",),
    preload=_PRELOAD,
    saves_for=r"\btrl\b|TrainingArguments\b|\btransformers\b.*Trainer\b",
    saves_on_failure=True,
)
# Trainer's last line gives the mean loss of the whole run, beside `train_runtime`.
FRAMEWORK = Framework(TrainerLayout(), summary_hints=("train_runtime",), adapter=_ADAPTER)

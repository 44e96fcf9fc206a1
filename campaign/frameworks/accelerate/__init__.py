"""Hugging Face's Accelerate, in a script with a loop of its own."""

import re
from pathlib import Path

from campaign.base.files import names_in, read_if_there
from campaign.frameworks.accelerate.adapter.step_file import STEP_FILE, parse_step, step_in_name
from campaign.frameworks.protocol import Adapter, CheckpointLayout, Completeness, Framework

_RANDOM_STATES = re.compile(r"random_states_(\d+)\.pkl")
_FIRST_RANKS_STATES = "random_states_0.pkl"
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")


class AccelerateLayout(CheckpointLayout):
    """What `save_state` writes, under any name. Only registered objects come after the random states."""

    name_pattern = r"step[-_]?(\d+)"
    free_names = True

    def recognises(self, names: frozenset[str]) -> bool:
        return STEP_FILE in names or any(_RANDOM_STATES.fullmatch(name) for name in names)

    def step_of(self, path: Path, number: int) -> int:
        """The adapter notes the step of `checkpoint_3` or `epoch_3`. Else the number gives the order."""
        if step_in_name(path) is not None:
            return number
        series = {_number_like(name, path.name): name for name in names_in(path.parent)}
        for earlier in sorted((each for each in series if each is not None and each <= number), reverse=True):
            step, _ = parse_step(read_if_there(path.with_name(series[earlier]) / STEP_FILE))
            if step is not None:
                return step + number - earlier  # one without a note still comes after those with one
        return number

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        names = names_in(path)
        earlier = names_in(previous) if previous else frozenset()
        objects = sorted(name for name in names | earlier if name.startswith("custom_checkpoint_"))
        # How many ranks there were is not known: a script may save on the first alone, and a job may shrink.
        ranks = [int(match[1]) for name in names if (match := _RANDOM_STATES.fullmatch(name))]
        expected = [*(f"random_states_{rank}.pkl" for rank in range(max(ranks, default=0) + 1)), *objects]
        missing = next((name for name in expected if name not in names), None)
        seal = path / (objects[-1] if objects else _FIRST_RANKS_STATES)
        return Completeness(seal, f"it has no {missing}" if missing else None)


def _number_like(name: str, other: str) -> int | None:
    """The last number in `name`, if that is all that it differs in from `other`."""
    ours, theirs = _NUMBERED.fullmatch(name), _NUMBERED.fullmatch(other)
    return int(ours[2]) if ours and theirs and ours.group(1, 3) == theirs.group(1, 3) else None


FRAMEWORK = Framework(
    AccelerateLayout(),
    adapter=Adapter(
        Path(__file__).with_name("adapter"), ("accelerate.accelerator",), preload=("accelerate",)
    ),
)

"""DeepSpeed."""

import re
from pathlib import Path

from campaign.base.disk import remove, write_text
from campaign.base.files import read_if_there
from campaign.frameworks.common import ITERATION_POINTER, PointerLayout
from campaign.frameworks.protocol import Adapter, Framework

_OPTIMIZER_SHARD = re.compile(r"zero_pp_rank_(\d+)_.*optim")


class DeepSpeedLayout(PointerLayout):
    """`global_stepN/`, or any other tag, is whole once `latest` has reached it with every rank's file."""

    name_pattern = r"global_step(\d+)"
    free_names = True
    pointer_name = "latest"

    def recognises(self, names: frozenset[str]) -> bool:
        return any(name.endswith("_model_states.pt") for name in names)

    def missing(self, path: Path, files: list[Path]) -> str | None:
        if not any(file.name.endswith("model_states.pt") for file in files):
            return "it has no model states"
        ranks = {int(match[1]) for file in files if (match := _OPTIMIZER_SHARD.search(file.name))}
        if len(ranks) != max(ranks, default=-1) + 1:
            return "a rank's optimizer states are missing"
        return None

    def point_at(self, path: Path, step: int) -> None:
        """Megatron-DeepSpeed keeps Megatron's pointer too, and finds its optimizer's state by that."""
        super().point_at(path, step)
        second = path.with_name(ITERATION_POINTER)
        if (text := read_if_there(second)) is not None and text.strip() != str(step):
            write_text(second, str(step))

    def point_at_nothing(self, path: Path) -> None:
        super().point_at_nothing(path)
        remove(path.with_name(ITERATION_POINTER))


FRAMEWORK = Framework(
    DeepSpeedLayout(),
    adapter=Adapter(
        Path(__file__).with_name("adapter.py"),
        ("deepspeed.runtime.engine", "deepspeed.ops.op_builder.builder"),
    ),
)

"""verl."""

from pathlib import Path

from campaign.frameworks.common import ITERATION_POINTER, PointerLayout
from campaign.frameworks.protocol import Framework

_OWN_NAMES = ("actor", "data.pt", "data_0.pt", "model_world_size_", "dist_ckpt")


class VerlLayout(PointerLayout):
    """`global_step_N/` is whole once the pointer has reached it."""

    name_pattern = r"global_step_(\d+)"
    shared_name = True
    pointer_name = ITERATION_POINTER

    def recognises(self, names: frozenset[str]) -> bool:
        return any(name.startswith(_OWN_NAMES) for name in names)

    def missing(self, path: Path, files: list[Path]) -> str | None:
        # `max_actor_ckpt_to_keep` deletes an old one's models, and leaves its position in the data.
        return "it has no model" if all(file.match("data*.pt") for file in files) else None

    def pointer_text(self, path: Path, step: int) -> str:
        return str(step)


FRAMEWORK = Framework(VerlLayout())

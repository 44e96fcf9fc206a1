"""Megatron-LM, its forks, and Megatron-Bridge."""

from pathlib import Path

from campaign.base.disk import copy, remove, rename, scratch_name, sync
from campaign.base.files import exists
from campaign.base.storage import retrying
from campaign.frameworks.common import ITERATION_POINTER, PointerLayout
from campaign.frameworks.protocol import Framework

_TRAIN_STATE = "train_state.pt"
_BRIDGE_POINTER = "latest_train_state.pt"  # a copy of the newest one's, read before the text pointer


class MegatronLayout(PointerLayout):
    """`iter_N/` is whole once the pointer has reached it.

    The format `torch_dist` ends with `metadata.json`. `torch_dcp` and `fsdp_dtensor` have only `.metadata`.
    """

    name_pattern = r"iter_(\d+)"
    pointer_name = ITERATION_POINTER

    def missing(self, path: Path, files: list[Path]) -> str | None:
        if self.ends_with_own_file(path, files) or not any(file.suffix == ".distcp" for file in files):
            return None
        if path / "common.pt" in files:  # only `torch_dist` writes it
            return "it has no metadata.json"
        return None if path / ".metadata" in files else "it has no .metadata"

    def ends_with_own_file(self, path: Path, files: list[Path]) -> bool:
        return path / "metadata.json" in files

    def pointer_text(self, path: Path, step: int) -> str:
        return str(step)

    @retrying
    def point_at(self, path: Path, step: int) -> None:
        super().point_at(path, step)
        pointer, state = path.with_name(_BRIDGE_POINTER), path / _TRAIN_STATE
        if not exists(pointer):
            return
        if not exists(state):
            remove(pointer)
        elif pointer.read_bytes() != state.read_bytes():
            scratch = scratch_name(pointer)
            copy(state, scratch)
            sync(scratch)
            rename(scratch, pointer)

    def point_at_nothing(self, path: Path) -> None:
        super().point_at_nothing(path)
        remove(path.with_name(_BRIDGE_POINTER))


FRAMEWORK = Framework(MegatronLayout())

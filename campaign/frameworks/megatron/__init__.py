"""Megatron-LM and its forks."""

from pathlib import Path

from campaign.frameworks.common import PointerLayout
from campaign.frameworks.protocol import Framework


class MegatronLayout(PointerLayout):
    """`iter_N/` is whole once the pointer has reached it. A distributed one ends with `metadata.json`."""

    name_pattern = r"iter_(\d+)"
    pointer_name = "latest_checkpointed_iteration.txt"

    def missing(self, path: Path, files: list[Path]) -> str | None:
        if _is_distributed(files) and path / "metadata.json" not in files:
            return "it has no metadata.json"
        return None

    def may_be_short(self, files: list[Path], previous: Path) -> bool:
        return not _is_distributed(files) and super().may_be_short(files, previous)

    def pointer_text(self, path: Path, step: int) -> str:
        return str(step)


def _is_distributed(files: list[Path]) -> bool:
    return any(file.suffix == ".distcp" for file in files)


FRAMEWORK = Framework(MegatronLayout())

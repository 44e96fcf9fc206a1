"""NeMo 2."""

from pathlib import Path

from campaign.base.disk import remove, rename, scratch_name
from campaign.base.files import entries_in, exists, is_folder_entry
from campaign.base.storage import retrying
from campaign.frameworks.protocol import CheckpointLayout, Completeness, Framework

_LAST = "-last"
_UNFINISHED = "-unfinished"


def unfinished(path: Path) -> str | None:
    """The flaw of a checkpoint that NeMo is writing or deleting, which it marks with a file beside it."""
    marker = path.name.removesuffix(".ckpt").removesuffix("-EMA") + _UNFINISHED
    return f"{marker} lies beside it" if exists(path.with_name(marker)) else None


class NemoLayout(CheckpointLayout):
    """`...step=N.../` is whole once its weights have `metadata.json` and it is not marked as unfinished."""

    name_pattern = r"(?!.*\.ckpt$)(?:.*[-_])?step=(\d+).*"
    shared_name = True

    def recognises(self, names: frozenset[str]) -> bool:
        return not names.isdisjoint(("weights", "context", "common.pt"))

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        weights = path / "weights" if exists(path / "weights") else path  # early releases had no such folder
        seal = weights / "metadata.json"
        return Completeness(seal, unfinished(path) or (None if exists(seal) else "it has no metadata.json"))

    @retrying
    def point_at(self, path: Path, step: int) -> None:
        """NeMo resumes only from a folder named `...-last`, and starts afresh if there is none."""
        others = (each for each in entries_in(path.parent) if each.name.endswith(_LAST))
        if not any(map(is_folder_entry, others)):
            link = path.with_name(path.name + _LAST)
            remove(link.with_name(link.name + _UNFINISHED))  # of a torn save that has been set aside
            scratch = scratch_name(link)
            scratch.symlink_to(path.name)
            rename(scratch, link)


FRAMEWORK = Framework(NemoLayout())

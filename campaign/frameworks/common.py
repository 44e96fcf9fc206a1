"""Ways of telling a whole checkpoint that several frameworks share."""

import os
import re
import stat
from abc import abstractmethod
from pathlib import Path

from campaign.base.files import exists, files_under, names_in, read_if_there
from campaign.frameworks.protocol import CheckpointLayout, Completeness

ITERATION_POINTER = "latest_checkpointed_iteration.txt"  # Megatron's, which other trainers have taken over

_LAST_NUMBER = re.compile(r"(\d+)\D*$")


def last_number(text: str) -> int | None:
    match = _LAST_NUMBER.search(text)
    return int(match[1]) if match else None


def has_successor(path: Path, step: int) -> bool:
    """Whether a later save of the same name lies beside it, so that the trainer has got past this one."""
    stem = _LAST_NUMBER.sub("", path.name)
    alike = (name for name in names_in(path.parent) if _LAST_NUMBER.sub("", name) == stem)
    return any((last_number(name) or 0) > step for name in alike)


class LastFileLayout(CheckpointLayout):
    """A folder is whole once the files that the trainer writes last are there. A single file is whole."""

    last_files: tuple[str, ...]

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        if stat.S_ISREG(os.stat(path).st_mode):
            return Completeness(path)
        missing = next((name for name in self.last_files if not exists(path / name)), None)
        return Completeness(path / self.last_files[-1], f"it has no {missing}" if missing else None)


class PointerLayout(CheckpointLayout):
    """A folder is whole once the trainer's pointer file has reached it, and none of its files is missing."""

    pointer_name: str

    @abstractmethod
    def missing(self, path: Path, files: list[Path]) -> str | None:
        """The flaw that the checkpoint's own list of files shows, if any."""

    def ends_with_own_file(self, path: Path, files: list[Path]) -> bool:
        """Whether a file in it is written after all the others, so that it needs no pointer to be whole."""
        return False

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        pointer = read_if_there(path.with_name(self.pointer_name))
        named, not_named = last_number(pointer or ""), f"{self.pointer_name} does not name it yet"
        if named is not None and named < step:
            return Completeness(path, not_named)
        files = files_under(path)
        flaw = self.missing(path, files) if files else "it is empty"
        if flaw or named is not None or self.ends_with_own_file(path, files):
            return Completeness(path, flaw)
        # The pointer is rewritten in place, after a save. An empty one says no more than that.
        if previous and len(files) < len(files_under(previous)):
            flaw = f"it has fewer files than {previous.name}"
        elif not previous and pointer != "" and not has_successor(path, step):
            flaw = not_named
        return Completeness(path, flaw)

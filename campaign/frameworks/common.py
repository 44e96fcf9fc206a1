"""Ways of telling a whole checkpoint that several frameworks share."""

import os
import re
import stat
from abc import abstractmethod
from pathlib import Path

from campaign.base.files import exists, files_under, read_if_there
from campaign.frameworks.protocol import CheckpointLayout, Completeness

_LAST_NUMBER = re.compile(r"(\d+)\D*$")


def last_number(text: str) -> int | None:
    match = _LAST_NUMBER.search(text)
    return int(match[1]) if match else None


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

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        named = last_number(read_if_there(path.with_name(self.pointer_name)) or "")
        if named is not None and named < step:
            return Completeness(path, f"{self.pointer_name} does not name it yet")
        files = files_under(path)
        flaw = self.missing(path, files) if files else "it is empty"
        # The pointer is rewritten in place, so an empty one says nothing, and the files have to tell.
        if not flaw and named is None and previous and self.may_be_short(files, previous):
            flaw = f"it has fewer files than {previous.name}"
        return Completeness(path, flaw)

    def may_be_short(self, files: list[Path], previous: Path) -> bool:
        return len(files) < len(files_under(previous))

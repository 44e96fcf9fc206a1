"""A call's `stdout=` and `stderr=`. The ranks' shims write the files, so they need no driver."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import parsl
from parsl.data_provider.files import File as ParslFile

from campaign.base.errors import BadInput
from campaign.journal.layout import RunDir
from campaign.workflow.files import local_path

_MODE = re.compile(r"[awx](\+?[bt]?|[bt]\+)")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamFile:
    """Every rank and attempt appends. The mode says what happens to a file that is there before the first."""

    stream: str
    path: Path
    mode: str  # a, w or x
    is_automatic: bool = False

    def require_writable(self, stage: str, is_new: bool) -> None:
        if self.is_automatic:
            return
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        exists = nearest == self.path
        if exists and is_new and self.mode == "x":
            flaw = "it exists, and the mode is x"
        elif nearest.is_dir() == exists:
            flaw = "it is a folder" if exists else f"{nearest} is not a folder"
        elif not os.access(nearest, os.W_OK):
            flaw = f"you may not write to {nearest}"
        else:
            return
        raise BadInput(f"{stage}: {self.stream} cannot go to {self.path}: {flaw}")

    def create(self) -> None:
        """So that it is there even if the command prints nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("w" if self.mode == "w" else "a").close()

    def link_from(self, chosen: Any, stage: str) -> None:
        """Make the name that Parsl has chosen for `AUTO_LOGNAME` in this run lead here."""
        link, _ = _path_and_mode(self.stream, chosen, stage)
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.is_symlink():
                link.unlink()
            link.symlink_to(self.path)
        except OSError as error:
            logger.warning("%s: %s is in %s, and not at %s: %s", stage, self.stream, self.path, link, error)


def is_automatic(given: Any) -> bool:
    return isinstance(given, int) and given == parsl.AUTO_LOGNAME


def names_a_file(given: Any) -> bool:
    return is_automatic(given) or (isinstance(given, str | os.PathLike | tuple) and given != "")


def read_stream(stream: str, given: Any, stage: str, run: RunDir) -> StreamFile:
    """Parsl's automatic name differs in each run of a script, so the stage itself gets a lasting one."""
    if is_automatic(given):
        return StreamFile(stream, run.log(stage, 0).with_name(f"{stream}.txt"), "a", is_automatic=True)
    return StreamFile(stream, *_path_and_mode(stream, given, stage))


def _path_and_mode(stream: str, given: Any, stage: str) -> tuple[Path, str]:
    match given:
        case ParslFile():
            return Path(local_path(given, stage)), "w"
        case str() | os.PathLike() if given:
            return Path(os.path.abspath(os.fsdecode(given))), "a"
        case (str() | os.PathLike() as path, str(mode)) if _MODE.fullmatch(mode):
            return _path_and_mode(stream, path, stage)[0], mode[0]
    raise BadInput(
        f"{stage}: {stream} has to be a path, a File, parsl.AUTO_LOGNAME or (PATH, MODE) with the mode "
        f"a, w or x, and not {given!r}"
    )

"""Parsl's `File`s in a call: the paths that a stage's function sees, and the outputs that they become."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from parsl.data_provider.files import File as ParslFile

from campaign.artifacts.types import Artifact, Dataset
from campaign.base.disk import copy, discard, make_folder, rename, scratch_name
from campaign.base.errors import BadInput
from campaign.base.files import is_folder, status_of

_OUTPUT_PREFIX = "parsl_output_"

T = TypeVar("T")


def output_name(number: int) -> str:
    """Of the stage's output for the `File` at this place in `outputs=`."""
    return f"{_OUTPUT_PREFIX}{number}"


def without_files(outputs: Mapping[str, T]) -> dict[str, T]:
    """Those that the stage's keys declare. As in Parsl, the `File`s are no part of an app's result."""
    return {name: output for name, output in outputs.items() if not name.startswith(_OUTPUT_PREFIX)}


def local_path(file: ParslFile, stage: str) -> str:
    """Absolute, since a relative one means the driver's folder and the command runs in a frozen copy."""
    if file.scheme != "file" and file.local_path is None:
        raise BadInput(
            f"{stage}: a stage cannot transfer {file.url}; do that in an ordinary app, "
            "or use a campaign's hf:// or globus:// input"
        )
    return os.path.abspath(file.filepath)


class LocatedFile(ParslFile):
    """What a stage's function gets for a `File`. `locate` is called only if the function uses the path."""

    def __init__(self, file: ParslFile, locate: Callable[[], str]) -> None:
        super().__init__(file.url)
        self._locate = locate

    @property
    def filepath(self) -> str:
        return self._locate()


@dataclass(frozen=True)
class OutputFile:
    """One `File` of `outputs=`, as an output with a `from`."""

    number: int
    path: str  # where Parsl's apps look for it
    place: str  # where the command writes it: `path`, or a relative path that the command spells out itself

    @property
    def is_written_in_place(self) -> bool:
        return self.place == self.path

    def keys(self) -> dict[str, Any]:
        """A dataset is the type that may be a file or a folder. The stored name keeps the suffix."""
        name = re.sub(r"[^\w.-]", "_", os.path.basename(self.path), flags=re.ASCII)[-100:]
        return {"type": Dataset, "from": self.place, "name": f"{self.number}-{name}"}

    def deliver(self, committed: Artifact) -> None:
        """Copy it to its path, unless that holds what the command wrote or something newer."""
        target = Path(os.path.realpath(self.path))
        there = status_of(target)
        if there and (self.is_written_in_place or there.st_mtime_ns >= committed.path.stat().st_mtime_ns):
            return
        make_folder(target.parent)
        if is_folder(target):
            copy(committed.path, target)
            os.utime(target)
            return
        scratch = scratch_name(target)
        try:
            copy(committed.path, scratch)
            rename(scratch, target)
        finally:
            discard(scratch)

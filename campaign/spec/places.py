"""An output's place: the path in its `from`, at which the script writes it.

A place is stored in one of three forms: relative to the working folder, absolute, or under
`$CAMPAIGN_CHECKPOINTS`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from campaign.spec.stage import Stage

CHECKPOINTS = "$CAMPAIGN_CHECKPOINTS"
LEVELS_ABOVE = 2  # how far `../` may reach from a working folder

_UNDER_CHECKPOINTS = re.compile(r"\$(?:CAMPAIGN_CHECKPOINTS|\{CAMPAIGN_CHECKPOINTS\})(?:/+(.*))?")


def read_place(typed: str, folder: Path) -> str:
    """The stored form. `folder` is the campaign file's. Raises ValueError with the user's message."""
    under = _UNDER_CHECKPOINTS.fullmatch(typed)
    place = os.path.normpath((under[1] or ".") if under else os.path.expanduser(typed))
    if "://" in typed or re.search(r"[$*?\\]|\{\w+\}", place):
        raise ValueError(
            f"{typed} is not a plain path: write it with `/`, and with no pattern and no variable "
            f"but a leading {CHECKPOINTS}"
        )
    levels = Path(place).parts.count(os.pardir)
    if under and levels:
        raise ValueError(f"{typed} leads out of the checkpoint folder; give the path itself")
    if under:
        return str(Path(CHECKPOINTS, place))
    if levels > LEVELS_ABOVE:
        raise ValueError(f"{typed} goes up more than {LEVELS_ABOVE} levels; give an absolute path")
    if folder.resolve().is_relative_to(os.path.realpath(folder / place)):
        raise ValueError(
            f"{typed} holds the campaign's source, and what other stages write; "
            "name the file or the folder that the script writes, such as out/final"
        )
    return place


def locate_place(place: str, working_folder: Path, checkpoint_folder: Path) -> Path:
    first, *rest = Path(place).parts
    if first == CHECKPOINTS:
        return checkpoint_folder.joinpath(*rest)
    return Path(os.path.normpath(working_folder / place))


def is_relative(place: str) -> bool:
    return not os.path.isabs(place) and Path(place).parts[0] != CHECKPOINTS


def relative_places(stage: Stage) -> list[str]:
    return [out.place for out in stage.outputs.values() if out.place and is_relative(out.place)]


def project_places(stage: Stage, folder: Path) -> Iterator[tuple[str, Path, bool]]:
    """Each output's name, its place as seen from the campaign's folder, and whether that is fixed.

    A fixed place is the same in every working folder. Those in the stage's default checkpoint folder are
    left out, since no other stage writes there.
    """
    saves = _real(stage.checkpoints.path) if stage.checkpoints.path else None
    for name, output in stage.outputs.items():
        if output.place and (saves or Path(output.place).parts[0] != CHECKPOINTS):
            path = _real(locate_place(output.place, folder, saves or folder))
            yield name, path, not is_relative(output.place) or bool(saves and path.is_relative_to(saves))


def overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def fixed_clashes(stage: Stage, others: Iterable[Stage], folder: Path) -> Iterator[tuple[str, str]]:
    """The outputs that no working folder keeps apart from another stage's, each with what to tell."""
    mine = [(name, path) for name, path, fixed in project_places(stage, folder) if fixed]
    for name, path in mine if stage.is_template else ():
        yield name, f"all its runs would write to {path}; give a path relative to the working folder"
    for other in others if mine else ():
        theirs = [path for _, path, fixed in project_places(other, folder) if fixed]
        for name, path in mine:
            if any(overlap(path, each) for each in theirs):
                yield (
                    name,
                    f"{other.name} and {stage.name} would both take outputs from {path}; "
                    "give each its own place, or one relative to the working folder",
                )


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))

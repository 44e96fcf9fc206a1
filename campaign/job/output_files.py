"""Lists the files at an output's place, and chooses those that belong to the output.

A file counts as written if its size or times differ between two listings. No time is compared with a clock,
or with another file's, since hosts and file servers do not agree on the time.
"""

import logging
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from campaign.artifacts.types import Dataset, HFCheckpoint, is_weights
from campaign.base import liveness
from campaign.base.files import entries_in, means_absent, status_of
from campaign.base.storage import retrying
from campaign.checkpoints.removal import COPIES_FOLDER, SET_ASIDE_FOLDER
from campaign.checkpoints.series import TEMPORARY_NAME
from campaign.journal.folder_owners import claims_name
from campaign.journal.layout import IDENTITY, is_run_directory

LONE_FILE = "."  # the name in a listing of a place that is itself a file

# What scripts write once, at their start, to go with the weights.
_COMPANION = re.compile(
    r"token|vocab|merges|spiece|sentencepiece|config|template|processor|args|params|label|readme|licen[cs]e"
    r"|\.py$",
    re.IGNORECASE,
)
_TRAINER_CHECKPOINT = re.compile(r"(tmp-|_)?checkpoint-\d+")
_BESIDE_A_MODEL = re.compile(
    r"\..*|runs|logs?|wandb|tensorboard|tb|mlruns|lightning_logs|completions|checkpoints?|last|latest"
    r"|(.*[-_])?(checkpoint|ckpt|step|iter|epoch)[-_=]?\d+.*"
)

log = logging.getLogger(__name__)


class Stamp(NamedTuple):
    """What changes when a file is written. Times are in nanoseconds."""

    size: int
    modified: int
    changed: int  # which moves even when a copy keeps the original's time
    linked: int  # when the last link on the way to it was made; 0 without one

    def same_file(self, other: "Stamp | None") -> bool:
        """Whether it is unchanged, though it may be reached by another link."""
        return other is not None and self[:3] == other[:3]


Listing = dict[str, Stamp]  # by path in the place


class Selection(NamedTuple):
    taken: list[str]  # none if the attempt has not written the output
    left_out: list[str]


@retrying
def list_place(place: Path, kind: str, checkpoints: Collection[Path] = ()) -> Listing:
    """The files that may be part of an output of this type. Links are followed.

    `checkpoints` are the stage's own, each both where it lies and where an adapter has linked it.
    """
    return dict(_walk(place, PurePath(), kind, checkpoints, (), 0))


def _walk(
    path: Path, name: PurePath, kind: str, checkpoints: Collection[Path], above: tuple[Path, ...], linked: int
) -> Iterator[tuple[str, Stamp]]:
    """`above` are the folders on the way here, with links resolved."""
    liveness.tick()
    status = status_of(path, follow_symlinks=False)
    is_link = status is not None and stat.S_ISLNK(status.st_mode)
    if status and is_link:
        linked, status = status.st_ctime_ns, status_of(path)
    if status is None:
        return
    if above and above[-1] / path.name in checkpoints:
        return
    real = Path(os.path.realpath(path, strict=True)) if is_link or not above else above[-1] / path.name
    if stat.S_ISREG(status.st_mode):
        status = _fresh_status(path, status)
        yield name.as_posix(), Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, linked)
    elif stat.S_ISDIR(status.st_mode) and not any(folder.is_relative_to(real) for folder in above):
        if above and _is_no_part(path.name, kind):
            return
        names = {entry.name for entry in entries_in(path)}
        if IDENTITY in names and is_run_directory(path):
            return
        # A folder with a claim beside it is some stage's checkpoint folder.
        claimed = {each for each in names if claims_name(each) in names}
        for each in sorted(names - claimed - set(map(claims_name, claimed))):
            yield from _walk(path / each, name / each, kind, checkpoints, (*above, real), linked)


def _is_no_part(folder_name: str, kind: str) -> bool:
    """Trainers export into the folder that also holds their checkpoints and logs."""
    if folder_name in (SET_ASIDE_FOLDER, COPIES_FOLDER) or _TRAINER_CHECKPOINT.fullmatch(folder_name):
        return True
    return kind == HFCheckpoint.type and bool(_BESIDE_A_MODEL.fullmatch(folder_name))


def _fresh_status(file: Path, cached: os.stat_result) -> os.stat_result:
    """An NFS client may answer from its cache for a minute, but asks the server when a file is opened."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        if not isinstance(error, PermissionError) and not means_absent(error):
            raise
        log.debug("Cannot open %s: %s", file, error)
        return cached
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def written_so_far(now: Listing, before: Listing, earlier: Listing) -> Listing:
    """The files that the attempt which found `before` has written, and what is left of the `earlier` ones."""
    return {
        name: stamp
        for name, stamp in now.items()
        if not stamp.same_file(before.get(name)) or stamp.same_file(earlier.get(name))
    }


def select_files(
    kind: str, now: Mapping[str, Stamp], before: Mapping[str, Stamp], earlier: Mapping[str, Stamp]
) -> Selection:
    """`before` is what the attempt found, and `earlier` what the earlier attempts of this run wrote.

    The output is what this attempt wrote. Of the earlier attempts' files, a tokenizer or a config goes with
    it, and so do the parts of a dataset, which a script that resumes does not write twice.
    """
    new = {name for name, stamp in now.items() if stamp != before.get(name)}
    ours = {name for name, stamp in now.items() if stamp.same_file(earlier.get(name))}
    taken = new | {name for name in ours if _is_companion(name) or _is_dataset_part(name, kind)}
    left_out = now.keys() - taken
    only_began = all(map(_is_companion, new)) and not all(map(_is_companion, left_out))
    only_old_weights = _has_weights(left_out) and not _has_weights(taken)
    if not new or only_began or only_old_weights:
        return Selection([], sorted(now.keys() - new))
    return Selection(sorted(taken), sorted(left_out))


def _has_weights(names: Collection[str]) -> bool:
    return any(is_weights(PurePath(name)) for name in names)


def _is_companion(name: str) -> bool:
    file = PurePath(name)
    return bool(_COMPANION.search(file.name)) and not is_weights(file) and not _is_temporary(name)


def _is_dataset_part(name: str, kind: str) -> bool:
    return kind == Dataset.type and not _is_temporary(name)


def _is_temporary(name: str) -> bool:
    return any(TEMPORARY_NAME.search(part) for part in PurePath(name).parts)

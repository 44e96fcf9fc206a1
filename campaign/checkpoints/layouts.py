"""Finds the checkpoints in a folder, and tells whole ones from torn ones.

There are two steps: `_walk` lists candidates by their names, and `judge` looks inside one. `scan` does
both. What a framework's checkpoints look like is in `campaign.frameworks`. An `OSError` other than
"not found" propagates from every function here, since it says nothing about any checkpoint.
"""

import logging
import re
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from campaign.artifacts.checksums import COMPLETE
from campaign.artifacts.types import DCPCheckpoint
from campaign.base.files import entries_in, exists, is_folder_entry, names_in, status_of
from campaign.base.storage import retrying
from campaign.checkpoints.series import TEMPORARY_NAME, main_series, series_of, series_that_count
from campaign.frameworks import registry
from campaign.frameworks.common import last_number
from campaign.journal.folder_owners import claims_name
from campaign.journal.layout import IDENTITY, is_run_directory

log = logging.getLogger(__name__)

AUTO = "auto"
MARKER = "marker"
# These two stand in for a layout's name where no framework has one (see `plain_saves.py`).
GUESSED = "(guessed)"
DECLARED = "(declared)"
_DEPTH = 4  # Lightning's default is lightning_logs/version_0/checkpoints/


@dataclass(frozen=True, order=True)
class CheckpointCandidate:
    """Something that is named like a checkpoint, and has not been judged."""

    step: int
    path: Path
    layouts: tuple[str, ...]  # those that it may have


@dataclass(frozen=True)
class FoundCheckpoint:
    """A candidate that has been judged."""

    step: int
    path: Path
    layout: str
    seal: Path  # what the trainer writes last; it changes when the checkpoint is written again
    flaw: str | None  # why it is not whole
    original: Path | None = None  # where a link leads, if the trainer's pointer file lies there
    companions: tuple[Path, ...] = ()  # what lies beside it and belongs to it, such as each rank's file
    copy_of: Path | None = None  # if it is our copy of one that the trainer overwrites: where that lies
    model_only: bool = False  # whole, but not to be resumed from

    @property
    def is_plain(self) -> bool:
        """Whether it is in no framework's layout."""
        return self.layout in (GUESSED, DECLARED)

    @property
    def type(self) -> str:
        return DCPCheckpoint.type if self.is_plain else registry.find_layout(self.layout).artifact_type


class FolderScan(NamedTuple):
    """The main series of checkpoints in a folder, oldest first."""

    committed: list[CheckpointCandidate]  # not looked into
    others: list[FoundCheckpoint]
    unlisted: set[str]  # the committed paths that were not seen


@retrying
def scan(
    folder: Path,
    layout: str,
    committed: Mapping[int, str],
    own_series: Collection[str] = (),
    is_foreign: Callable[[Path], bool] = lambda claimed: True,
) -> FolderScan:
    """Reads names and small text files only. The `committed` paths are taken for whole, and not looked at.

    `own_series` count even beside a shallower one. `is_foreign` is asked about each folder that has a claim.
    """
    search = _Search({f"{folder}/{name}": step for step, name in committed.items()}, is_foreign)
    candidates = {
        str(each.path)[len(str(folder)) + 1 :]: each for each in sorted(_walk(folder, _DEPTH, search))
    }
    whole = {name: True for name, each in candidates.items() if str(each.path) in search.known}
    series = {name: series_of(name) for name in candidates}
    # Exports and copies of the best checkpoint are never committed, so they would be judged again and again.
    counting = series_that_count({*series.values()}, {series[name] for name in whole}, own_series)
    new = {name for name in candidates.keys() - whole.keys() if series[name] in counting}
    newest = {series[name]: name for name in whole} if new else {}
    marked = {series[name] for name in (*newest.values(), *new) if exists(folder / name / COMPLETE)}
    judged: dict[str, FoundCheckpoint] = {}
    last_whole: dict[str, Path] = {}
    for name, candidate in candidates.items() if new else ():
        previous, has_markers = last_whole.get(series[name]), series[name] in marked
        if name in new and (found := judge(candidate, layout, previous, has_markers)):
            judged[name], whole[name] = found, not found.flaw
        if whole.get(name):
            last_whole[series[name]] = candidate.path
    chosen = sorted(main_series(list(whole.items()), own_series), key=lambda name: candidates[name].step)
    return FolderScan(
        committed=[candidates[name] for name in chosen if name not in judged],
        others=[judged[name] for name in chosen if name in judged],
        unlisted=set(committed.values()) - candidates.keys(),
    )


class _Search(NamedTuple):
    known: Mapping[str, int]  # the step of each path that needs no look
    is_foreign: Callable[[Path], bool]


def judge_committed(path: Path, step: int, layout: str = AUTO) -> FoundCheckpoint | None:
    """Look into a checkpoint that `scan` passed over. None if it has gone.

    It was whole once, so it stands for its own predecessor.
    """
    candidate = _by_name(path) or next(_look_inside(path, 1, _Search({}, bool)), None)
    if not exists(path):
        return None
    return judge(CheckpointCandidate(step, path, candidate.layouts if candidate else (MARKER,)), layout, path)


def _walk(folder: Path, depth: int, search: _Search) -> Iterator[CheckpointCandidate]:
    """All that is named like a checkpoint, of any series. It stays out of other stages' folders."""
    entries = entries_in(folder)
    hidden = {entry.name for entry in entries if entry.name.startswith(".")}
    for entry in entries:
        path = folder / entry.name
        if entry.path in search.known:
            yield CheckpointCandidate(search.known[entry.path], path, ())
        elif entry.name in hidden or (claims_name(entry.name) in hidden and search.is_foreign(path)):
            continue
        elif candidate := _by_name(path):
            fitting = tuple(name for name in candidate.layouts if registry.layouts()[name].single_file)
            if is_folder_entry(entry):
                yield candidate
            elif fitting:
                yield CheckpointCandidate(candidate.step, path, fitting)
        elif entry.is_dir(follow_symlinks=False) and not _is_save_in_progress(path):
            yield from _look_inside(path, depth, search)


def _by_name(path: Path, names: frozenset[str] | None = None) -> CheckpointCandidate | None:
    """A layout whose name other folders have too fits only once the folder's `names` are given."""
    steps = {
        name: int(match[1])
        for name, layout in registry.layouts().items()
        if (match := re.fullmatch(layout.name_pattern, path.name)) and (match[1] or "").isdecimal()
        if not layout.shared_name or (names is not None and layout.recognises(names))
    }
    return CheckpointCandidate(next(iter(steps.values())), path, tuple(steps)) if steps else None


def _is_save_in_progress(path: Path) -> bool:
    """Whether it has a checkpoint's name with a temporary part added, such as `tmp-checkpoint-500`."""
    pieces = (piece.strip("-_.") for piece in TEMPORARY_NAME.split(path.name))
    return any(_by_name(Path(piece)) for piece in pieces)


def _look_inside(folder: Path, depth: int, search: _Search) -> Iterator[CheckpointCandidate]:
    """A folder of any other name is a checkpoint with a name of the user's choice, or may hold some."""
    try:
        names = names_in(folder)
    except PermissionError as error:  # such as lost+found
        log.debug(f"Not looking for checkpoints in {folder}: {error}")
        return
    free = (name for name, layout in registry.layouts().items() if layout.free_names)
    if fitting := tuple(name for name in free if registry.layouts()[name].recognises(names)):
        step = last_number(folder.name)
        if step is not None and not folder.name.startswith("_") and not TEMPORARY_NAME.search(folder.name):
            for name in fitting:
                step = registry.layouts()[name].step_of(folder, step)
            yield CheckpointCandidate(step, folder, fitting)
    elif not TEMPORARY_NAME.search(folder.name) and (candidate := _by_name(folder, names)):
        yield candidate
    elif depth > 1 and not (IDENTITY in names and is_run_directory(folder)):
        yield from _walk(folder, depth - 1, search)


@retrying
def judge(
    candidate: CheckpointCandidate, layout: str, previous: Path | None, series_has_markers: bool = False
) -> FoundCheckpoint | None:
    """Whether one candidate is whole. None if it has gone, as trainers delete their old checkpoints.

    `previous` is the last whole checkpoint of its series.
    """
    step, path = candidate.step, candidate.path
    try:
        name = _guess_layout(candidate, series_has_markers) if layout == AUTO else layout
        chosen = registry.find_layout(name)
        original = _beside_its_pointer(path, chosen.pointer_name)
        number = last_number(original.name) if original else None  # which the pointer is compared with
        completeness = chosen.judge(original or path, step if number is None else number, previous)
    except FileNotFoundError as error:
        log.debug(f"{path} went while it was judged: {error}")
        return None
    if completeness.flaw and not exists(path):
        return None
    seal = path if completeness.seal == original else completeness.seal
    return FoundCheckpoint(
        step, path, name, seal, completeness.flaw, original, model_only=completeness.model_only
    )


def _beside_its_pointer(path: Path, pointer_name: str | None) -> Path | None:
    """An adapter links a save from the script's own folder, which is where the script reads its pointer."""
    status = status_of(path, follow_symlinks=False) if pointer_name else None
    if pointer_name and status and stat.S_ISLNK(status.st_mode) and not exists(path.with_name(pointer_name)):
        return path.parent / path.readlink()
    return None


def _guess_layout(candidate: CheckpointCandidate, series_has_markers: bool) -> str:
    # A trainer that writes markers has not finished a checkpoint without one, whatever else is in it.
    if (series_has_markers and MARKER in candidate.layouts) or exists(candidate.path / COMPLETE):
        return MARKER
    # Where a framework lets its user choose the name, what the folder holds tells more than that.
    names, known = names_in(candidate.path), registry.layouts()
    free = (name for name, layout in known.items() if layout.free_names)
    fitting = (name for name in (*candidate.layouts, *free) if known[name].recognises(names))
    return next(fitting, candidate.layouts[0])


def layout_by_contents(path: Path) -> str | None:
    """The layout that a folder's entries show it to have, if its name allows that."""
    names = names_in(path)
    named = candidate.layouts if (candidate := _by_name(path, names)) else ()
    fitting = (name for name, layout in registry.layouts().items() if layout.free_names or name in named)
    return next((name for name in fitting if registry.layouts()[name].recognises(names)), None)

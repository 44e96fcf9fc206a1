"""Finds the checkpoints in a folder, and tells whole ones from torn ones.

There are two steps: `list_candidates` goes by names, and `judge` looks inside one candidate. `scan` does
both. What a framework's checkpoints look like is in `campaign.frameworks`. An `OSError` other than
"not found" propagates from every function here, since it says nothing about any checkpoint.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE
from campaign.base.disk import write_text
from campaign.checkpoints.series import TEMPORARY_NAME, main_series, series_of
from campaign.frameworks import registry
from campaign.frameworks.common import last_number
from campaign.frameworks.files import entries_in, exists, is_folder, names_in, read_if_there

log = logging.getLogger(__name__)

AUTO = "auto"
MARKER = "marker"
_DEPTH = 4  # Lightning's default is lightning_logs/version_0/checkpoints/
_ALIAS = re.compile(r"(checkpoint[-_])?(last|latest)(-v\d+)?(\.ckpt|\.pth?)?")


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

    @property
    def type(self) -> str:
        return registry.find_layout(self.layout).artifact_type


def scan(folder: Path, layout: str = AUTO, known: Iterable[FoundCheckpoint] = ()) -> list[FoundCheckpoint]:
    """The main series of checkpoints under `folder`, oldest first. Reads names and small text files only.

    Those in `known` that are still there are returned as they are, and cost no call to the file system.
    """
    judged = {checkpoint.path: checkpoint for checkpoint in known}
    candidates = list_candidates(folder, judged.values())
    relative = {each.path: each.path.relative_to(folder).as_posix() for each in candidates}
    marked = {
        series_of(name)
        for path, name in relative.items()
        if (judged[path].layout == MARKER if path in judged else exists(path / COMPLETE))
    }
    found: dict[str, FoundCheckpoint] = {}
    last_whole: dict[str, Path] = {}
    for candidate in candidates:
        series = series_of(relative[candidate.path])
        checkpoint = judged.get(candidate.path) or judge(
            candidate, layout, previous=last_whole.get(series), series_has_markers=series in marked
        )
        if checkpoint:
            found[relative[candidate.path]] = checkpoint
            if not checkpoint.flaw:
                last_whole[series] = checkpoint.path
    chosen = main_series([(name, not checkpoint.flaw) for name, checkpoint in found.items()])
    return sorted((found[name] for name in chosen), key=lambda checkpoint: checkpoint.step)


def list_candidates(folder: Path, known: Iterable[FoundCheckpoint] = ()) -> list[CheckpointCandidate]:
    """All that is named like a checkpoint under `folder`, of any series, oldest first.

    It lists no folder that is in `known`, or whose name says that it is a checkpoint.
    """
    return sorted(_walk(folder, _DEPTH, {checkpoint.path: checkpoint for checkpoint in known}))


def _walk(folder: Path, depth: int, known: Mapping[Path, FoundCheckpoint]) -> Iterator[CheckpointCandidate]:
    for entry in entries_in(folder):
        path = Path(entry.path)
        if path in known:
            yield CheckpointCandidate(known[path].step, path, (known[path].layout,))
        elif entry.name.startswith("."):
            continue
        elif candidate := _by_name(path):
            fitting = tuple(name for name in candidate.layouts if registry.layouts()[name].single_file)
            if is_folder(entry):
                yield candidate
            elif fitting:
                yield CheckpointCandidate(candidate.step, path, fitting)
        elif entry.is_dir(follow_symlinks=False) and not _is_save_in_progress(path):
            yield from _look_inside(path, depth, known)


def _by_name(path: Path) -> CheckpointCandidate | None:
    steps = {
        name: int(match[1])
        for name, layout in registry.layouts().items()
        if (match := re.fullmatch(layout.name_pattern, path.name)) and (match[1] or "").isdecimal()
    }
    return CheckpointCandidate(next(iter(steps.values())), path, tuple(steps)) if steps else None


def _is_save_in_progress(path: Path) -> bool:
    """Whether it has a checkpoint's name with a temporary part added, such as `tmp-checkpoint-500`."""
    pieces = (piece.strip("-_.") for piece in TEMPORARY_NAME.split(path.name))
    return any(_by_name(Path(piece)) for piece in pieces)


def _look_inside(
    folder: Path, depth: int, known: Mapping[Path, FoundCheckpoint]
) -> Iterator[CheckpointCandidate]:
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
            yield CheckpointCandidate(step, folder, fitting)
    elif depth > 1:
        yield from _walk(folder, depth - 1, known)


def judge(
    candidate: CheckpointCandidate,
    layout: str = AUTO,
    previous: Path | None = None,
    series_has_markers: bool = False,
) -> FoundCheckpoint | None:
    """Whether one candidate is whole. None if it has gone, as trainers delete their old checkpoints.

    `previous` is the last whole checkpoint of its series.
    """
    step, path = candidate.step, candidate.path
    try:
        name = _guess_layout(candidate, series_has_markers) if layout == AUTO else layout
        completeness = registry.find_layout(name).judge(path, step, previous)
    except FileNotFoundError as error:
        log.debug(f"{path} went while it was judged: {error}")
        return None
    if completeness.flaw and not exists(path):
        return None
    return FoundCheckpoint(step, path, name, completeness.seal, completeness.flaw)


def _guess_layout(candidate: CheckpointCandidate, series_has_markers: bool) -> str:
    # A trainer that writes markers has not finished a checkpoint without one, whatever else is in it.
    if (series_has_markers and MARKER in candidate.layouts) or exists(candidate.path / COMPLETE):
        return MARKER
    if len(candidate.layouts) > 1:
        names = names_in(candidate.path)
        for name in candidate.layouts:
            if registry.layouts()[name].recognises(names):
                return name
    return candidate.layouts[0]


def point_at(checkpoint: FoundCheckpoint) -> None:
    """Make a trainer that follows its own pointer resume from this checkpoint."""
    layout = registry.find_layout(checkpoint.layout)
    if layout.pointer_name:
        pointer = checkpoint.path.with_name(layout.pointer_name)
        text = layout.pointer_text(checkpoint.path, checkpoint.step)
        if (read_if_there(pointer) or "").strip() != text:
            write_text(pointer, text)


def point_at_nothing(removed: FoundCheckpoint) -> None:
    """Delete the pointer beside a checkpoint that was the last one there."""
    if name := registry.find_layout(removed.layout).pointer_name:
        removed.path.with_name(name).unlink(missing_ok=True)


def aliases(checkpoint: FoundCheckpoint) -> list[Path]:
    """Such as Lightning's `last.ckpt`: what lies beside it under a name that says "the newest"."""
    return sorted(
        Path(entry.path)
        for entry in entries_in(checkpoint.path.parent)
        if _ALIAS.fullmatch(entry.name) and ("." in entry.name or entry.is_symlink() or is_folder(entry))
    )

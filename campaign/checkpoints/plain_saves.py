"""Tells whole saves from torn ones where no framework's layout does. `plain_names.py` finds them.

A marker settles it. Without one, the newest save is whole unless it has less in it than the one before, and
an older one is whole because the trainer has got past it. `truncation.py` then looks into the files.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from campaign.artifacts.checksums import file_names
from campaign.base.files import exists
from campaign.base.storage import retrying
from campaign.checkpoints.layouts import (
    AUTO,
    DECLARED,
    GUESSED,
    CheckpointCandidate,
    FolderScan,
    FoundCheckpoint,
    layout_by_contents,
)
from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.plain_names import PlainSave, markers_of
from campaign.checkpoints.truncation import shows_its_end
from campaign.frameworks import Completeness, registry
from campaign.spec.checkpoint_pattern import CheckpointPattern, has_step
from campaign.spec.stage import Checkpoints

SMALLEST_COMPARED = 1024  # bytes; the size of a smaller save says nothing, as a few digits change it
SHRUNK = 0.99  # of the size before; compressed weights vary by less

_LLMC = re.compile(r"model_\d{8}\.bin|state_\d{8}_\d{5}\.bin")

log = logging.getLogger(__name__)


def is_declared(settings: Checkpoints) -> bool:
    return bool(settings.pattern or settings.marker)


@retrying
def judge_saves(
    folder: Path, saves: Sequence[PlainSave], settings: Checkpoints, committed: Mapping[int, str]
) -> FolderScan:
    """`saves` are oldest first. The `committed` ones are not looked into."""
    known = {folder / name: step for step, name in committed.items()}
    listed, others, previous = set(), [], None
    for save in saves:
        if seen := known.keys() & save.members:
            listed |= seen
            previous = save
        elif found := judge_save(save, settings, previous, is_newest=save.step == saves[-1].step):
            others.append(found)
            previous = previous if found.flaw else save
    listed |= {path for path in known.keys() - listed if exists(path)}  # committed under other settings
    return FolderScan(
        committed=sorted(CheckpointCandidate(known[path], path, ()) for path in listed),
        others=others,
        unlisted={name for name in committed.values() if folder / name not in listed},
    )


@retrying
def judge_save(
    save: PlainSave, settings: Checkpoints, previous: PlainSave | None, is_newest: bool
) -> FoundCheckpoint | None:
    """None if it has gone."""
    layout, marker = settings.layout, settings.marker
    try:
        if not is_declared(settings):
            layout, marker = GUESSED, "DONE_{step}" if _LLMC.fullmatch(save.path.name) else None
        elif layout == AUTO:
            layout = layout_by_contents(save.path) or DECLARED
        if marker:
            verdict = by_marker(save, marker)
        elif layout in (GUESSED, DECLARED):
            less = less_than(save.members, previous.members) if previous and is_newest else None
            verdict = Completeness(save.path, _missing_part(save, settings) or less)
        else:
            verdict = registry.find_layout(layout).judge(
                save.path, save.step, previous.path if previous else None
            )
    except FileNotFoundError as error:
        log.debug("%s or the one before went while it was judged: %s", save.path, error)
        return judge_save(save, settings, None, is_newest) if previous else None
    if not exists(save.path):
        return None
    return FoundCheckpoint(
        save.step, save.path, layout, verdict.seal, verdict.flaw, companions=save.companions
    )


def by_marker(save: PlainSave, marker: str, overwritten: bool = False) -> Completeness:
    """A marker that earlier saves have written too counts only if it is no older than this one's files."""
    markers = markers_of(save, marker)
    if not markers:
        return Completeness(save.path, f"it has no {marker.replace('{step}', str(save.step))}")
    seal = markers[0]
    if overwritten or not (has_step(marker) or seal.is_relative_to(save.path)):
        written = max(file.stat().st_mtime_ns for file in files_of(save.members) or markers)
        if min(each.stat().st_mtime_ns for each in markers) < written:
            return Completeness(save.path, f"its {seal.name} is from an earlier save")
    return Completeness(seal if overwritten or seal.is_relative_to(save.path) else save.path)


def _missing_part(save: PlainSave, settings: Checkpoints) -> str | None:
    """A pattern such as `step_{step}/model.pt` also says what a checkpoint holds."""
    pattern = CheckpointPattern.parse(settings.pattern) if settings.pattern else None
    inside = pattern.parts[(pattern.step_part or 0) + 1 :] if pattern else ()
    if inside and not FolderLister(save.path).glob(inside, save.step):
        return f"it has no {'/'.join(inside)}"
    return None if files_of(save.members) else "it is empty"


def files_of(members: Sequence[Path]) -> list[Path]:
    return [member / name for member in members for name in file_names(member)]


def less_than(members: Sequence[Path], earlier: Sequence[Path]) -> str | None:
    """How a save falls short of an earlier one, if it does."""
    files, before = files_of(members), files_of(earlier)
    if len(files) < len(before):
        return "it has fewer files than the save before"
    size, size_before = (sum(file.stat().st_size for file in each) for each in (files, before))
    has_shrunk = size_before >= SMALLEST_COMPARED and size < SHRUNK * size_before
    return "it is smaller than the save before" if has_shrunk and not all(map(shows_its_end, files)) else None

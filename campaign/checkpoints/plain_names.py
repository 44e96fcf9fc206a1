"""Finds saves that are in no framework's layout: by the user's pattern or marker, or by a guess at names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from campaign.base.files import is_folder, is_folder_entry
from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.series import TEMPORARY_NAME, is_named_like_a_copy, main_series, series_of
from campaign.frameworks.common import last_number
from campaign.spec.checkpoint_pattern import CheckpointPattern, has_step

# A save is named after its file with the earliest of these words.
_MAIN_WORDS = ("ckpt", "checkpoint", "chkpt", "snapshot", "model", "weights", "params", "state")
_COMPANION_WORDS = ("optimizer", "optim", "opt", "scheduler", "meta", "done")
_COUNTED = r"(?<![a-z])(?:{})s?[-_=.]?([0-9]+)(?![0-9a-z]|\.[0-9]|-of-)"  # not `model_124M` or `model_1.5B`
_STEP_IN_NAME = [
    re.compile(_COUNTED.format("|".join(words)), re.IGNORECASE)
    for words in (("step", "iter", "iteration", "update"), ("epoch", "ep"), _MAIN_WORDS + _COMPANION_WORDS)
] + [re.compile(r"^([0-9]+)\.[a-z]")]
_SAVE_SUFFIX = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|pkl|pickle|npz|msgpack|h5|keras|tar)$")
_NO_SAVE = re.compile(r"rng|random|cache|token|data|batch|rollout|activation|embedding|logit|pred|grad", re.I)
_SAVE_FOLDER = re.compile(r"(ckpt|checkpoint|chkpt|snapshot|save|state|step|iter|epoch)s?[-_=.]?[0-9]", re.I)
_OVERWRITTEN = re.compile(r"(ckpt|checkpoint|snapshot|state)\.[a-z.]+")


class PlainSave(NamedTuple):
    """The files or folders of one step that lie side by side."""

    step: int
    path: Path
    companions: tuple[Path, ...] = ()

    @property
    def members(self) -> tuple[Path, ...]:
        return (self.path, *self.companions)


def matching_saves(lister: FolderLister, pattern: CheckpointPattern, marker: str | None) -> list[PlainSave]:
    """What a pattern with `{step}` matches, oldest first."""
    parts = pattern.parts[: (pattern.step_part or 0) + 1]
    matches = [(path, step) for path, step in lister.glob(parts) if step is not None]
    return _with_markers(_grouped(matches), marker)


def marked_saves(lister: FolderLister, marker: str) -> list[PlainSave]:
    """For a marker without a pattern: the main series of numbered folders, or else of files."""
    folders: dict[Path, tuple[int, bool]] = {}
    for entry in lister.walk(enters=lambda folder: folder not in folders):
        path, step = Path(entry.path), last_number(entry.name)
        if step is not None and is_folder_entry(entry) and not TEMPORARY_NAME.search(entry.name):
            is_marked = bool(FolderLister(path).glob(marker.split("/"), step))
            if is_marked or _SAVE_FOLDER.search(entry.name):
                folders[path] = (step, is_marked)
    names = [(str(path.relative_to(lister.root)), whole) for path, (_, whole) in folders.items()]
    paths = [lister.root / name for name in main_series(names)]
    saves = sorted(PlainSave(folders[path][0], path) for path in paths)
    return _with_markers(saves or guessed_saves(lister), marker)


def _with_markers(saves: list[PlainSave], marker: str | None) -> list[PlainSave]:
    """A marker that lies beside a save and has its step in its name goes wherever the save goes."""
    if not marker or not has_step(marker) or "/" in marker:
        return saves
    beside: defaultdict[tuple[Path, int | None], set[Path]] = defaultdict(set)
    for folder in {save.path.parent for save in saves}:
        for path, step in FolderLister(folder).glob([marker]):
            beside[folder, step].add(path)
    joined = []
    for save in saves:
        markers = beside[save.path.parent, save.step]
        first, *rest = (*(path for path in save.members if path not in markers), *sorted(markers))
        joined.append(PlainSave(save.step, first, tuple(rest)))
    return joined


def guessed_saves(lister: FolderLister) -> list[PlainSave]:
    """Files such as `ckpt_100.pt`, of the shallowest series that is named like nothing else, oldest first."""
    files, overwritten = [], defaultdict(set)
    # The numbers inside a folder such as `ckpt_100/` are those of ranks or shards.
    for entry in lister.walk(enters=lambda folder: not _SAVE_FOLDER.search(folder.name)):
        path, step = Path(entry.path), _guess_step(entry.name)
        if _OVERWRITTEN.fullmatch(entry.name) and _SAVE_SUFFIX.search(entry.name):
            overwritten[path.parent].add(entry.name.partition(".")[0])
        if step is not None and not is_folder_entry(entry) and _may_be_a_save(path, lister.root):
            files.append((path, step))
    saves = [save for save in _grouped(files) if _SAVE_SUFFIX.search(save.path.name)]
    by_rank = _numbered_by_rank(saves)
    saves = [
        save
        for save in saves
        if save.step > 0 and series_of(str(save.path)) not in by_rank
        # Beside `ckpt.pt`, `model_100.pt` is an export.
        if all(save.path.name.startswith(stem) for stem in overwritten[save.path.parent])
    ]
    depth = min((len(save.path.parts) for save in saves), default=0)
    return [save for save in saves if len(save.path.parts) == depth]


def _guess_step(name: str) -> int | None:
    return next((int(match[1]) for rule in _STEP_IN_NAME if (match := rule.search(name))), None)


def _may_be_a_save(path: Path, root: Path) -> bool:
    relative = str(path.relative_to(root))
    is_part = _SAVE_SUFFIX.search(path.name) or path.name.lower().startswith(_COMPANION_WORDS)
    is_other = _NO_SAVE.search(path.name) or TEMPORARY_NAME.search(path.name)
    return bool(is_part) and not is_other and not is_named_like_a_copy(relative)


def _numbered_by_rank(saves: list[PlainSave]) -> set[str]:
    """The series, such as `model_0.pt` and `model_1.pt`, whose numbers may be ranks and not steps."""
    counted_in_words = _STEP_IN_NAME[:2]
    unnamed = [save for save in saves if not any(rule.search(save.path.name) for rule in counted_in_words)]
    zero, one = ({series_of(str(save.path)) for save in unnamed if save.step == step} for step in (0, 1))
    return zero & one


def _grouped(paths: Iterable[tuple[Path, int]]) -> list[PlainSave]:
    groups = defaultdict(list)
    for path, step in paths:
        groups[step, path.parent].append(path)
    ordered = ((step, sorted(members, key=_precedence)) for (step, _), members in sorted(groups.items()))
    return [PlainSave(step, first, tuple(rest)) for step, (first, *rest) in ordered]


def _precedence(path: Path) -> tuple[bool, bool, int, str]:
    name = path.name.lower()
    word = next((place for place, word in enumerate(_MAIN_WORDS) if word in name), len(_MAIN_WORDS))
    return is_named_like_a_copy(name), name.startswith(_COMPANION_WORDS), word, name


def markers_of(save: PlainSave, marker: str) -> list[Path]:
    """The files that the marker names: inside a folder, or else beside the save."""
    parts = marker.split("/")
    inside = FolderLister(save.path).glob(parts, save.step) if is_folder(save.path) else []
    return [path for path, _ in inside or FolderLister(save.path.parent).glob(parts, save.step)]

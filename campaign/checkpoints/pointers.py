"""Redirects what a trainer takes for its newest checkpoint: a pointer file, or a name like `last.ckpt`."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from campaign.base.disk import copy, rename, scratch_name
from campaign.base.files import entries_in, is_folder, is_folder_entry, names_in
from campaign.base.storage import retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.set_aside import set_aside
from campaign.frameworks import registry

_ALIAS = re.compile(r"(checkpoint[-_])?(last|latest)(-v\d+)?(\.ckpt|\.pth?)?|on_exception(-v\d+)?\.ckpt")
_REQUEUE_SAVE = re.compile(r"hpc_ckpt_\d+\.ckpt")  # under Slurm, Lightning loads it before any other
_NEWEST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")

log = logging.getLogger(__name__)


def point_at(checkpoint: FoundCheckpoint) -> None:
    """Make a trainer that follows its own pointer resume from this checkpoint."""
    if not checkpoint.is_plain:
        registry.find_layout(checkpoint.layout).point_at(
            checkpoint.original or checkpoint.path, checkpoint.step
        )


def point_at_nothing(removed: FoundCheckpoint) -> None:
    """Delete the pointer beside a checkpoint that was the last one there."""
    if not removed.is_plain:
        registry.find_layout(removed.layout).point_at_nothing(removed.original or removed.path)


def replace_aliases(
    run: StageRun,
    found: list[FoundCheckpoint],
    good: FoundCheckpoint | None,
    why: str,
    say: Callable[[str], None] = log.info,
) -> None:
    """Make names such as `last.ckpt` stand for `good`, since a trainer may resume from them."""
    for neighbour in {checkpoint.path.parent: checkpoint for checkpoint in found}.values():
        for alias in _aliases(neighbour, run.checkpoint_folder):
            replacement = _replacement(alias, good.path) if good else None  # first, since a copy takes long
            place = set_aside(run, max(each.step for each in found), alias, why)
            if replacement:
                rename(replacement, alias)
            say(f"Set {alias.name} aside, in {place}.")


@retrying
def _replacement(alias: Path, good: Path) -> Path | None:
    """A link for a link, and otherwise a copy, since the trainer will overwrite it."""
    scratch = scratch_name(alias)
    if alias.is_symlink():
        scratch.symlink_to(os.path.relpath(good, alias.parent))
    elif is_folder(alias) == is_folder(good):
        copy(good, scratch)
    else:
        return None
    return scratch


@retrying
def _aliases(checkpoint: FoundCheckpoint, root: Path) -> list[Path]:
    """Such as Lightning's `last.ckpt`: what a trainer takes for the newest, by a name that holds no step."""
    if checkpoint.copy_of:
        return []
    found = [
        Path(entry.path)
        for entry in entries_in(checkpoint.path.parent)
        if _is_alias(entry.name, checkpoint)
        and ("." in entry.name or entry.is_symlink() or is_folder_entry(entry))
    ]
    for folder in checkpoint.path.parents if checkpoint.layout == "lightning" else ():
        if folder.is_relative_to(root):
            found += [folder / name for name in names_in(folder) if _REQUEUE_SAVE.fullmatch(name)]
    return sorted(found)


def _is_alias(name: str, checkpoint: FoundCheckpoint) -> bool:
    """Beside `ckpt_100.pt`, `ckpt_last.pt`, `latest_ckpt.pt` and `ckpt.pt` are aliases too."""
    if _ALIAS.fullmatch(name):
        return True
    says_newest = _NEWEST.search(name) or name.startswith(("ckpt.", "checkpoint."))
    same_words = re.findall("[a-z]+", _NEWEST.sub("", name)) == re.findall("[a-z]+", checkpoint.path.name)
    return checkpoint.is_plain and bool(says_newest) and same_words and not re.search(r"\d", name)

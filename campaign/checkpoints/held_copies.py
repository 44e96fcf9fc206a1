"""Our copies of checkpoints that are pinned or read, kept because other trainers delete their own."""

import logging
from pathlib import Path

from campaign.artifacts.checksums import LOCAL_HASHER, Hasher
from campaign.artifacts.manifest import (
    companions_of,
    make_durable,
    manifest_damage,
    manifest_path,
    read_manifest,
    write_manifest,
)
from campaign.base import clock
from campaign.base.disk import copy, discard, make_folder, remove, rename, scratch_name
from campaign.base.errors import CampaignError
from campaign.base.files import exists, files_under, names_in, status_of
from campaign.base.storage import is_full, may_pass, retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.removal import delete_checkpoint, finish_deletions, move_aside
from campaign.checkpoints.retention import is_pinned, needed_steps
from campaign.checkpoints.series import is_ordered
from campaign.journal.state import State

ABANDONED_SECONDS = 3600  # since a half-made copy last grew

_UNDECIDED = ".freeing."  # before the name of a copy that is out of sight while it is decided on

log = logging.getLogger(__name__)


class CannotHold(CampaignError):
    """The checkpoint is gone or damaged, or there is no space for a copy."""


def hold_checkpoint(owner: StageRun, step: int, hasher: Hasher = LOCAL_HASHER) -> Path:
    """A path at which the checkpoint will stay. One that only we delete needs no copy."""
    which = (owner.name, owner.version.generation, step)
    if held := owner.dir.held_copy(*which):
        return held
    relative = owner.generation.checkpoints.get(step)
    if relative is None:
        raise CannotHold(f"{owner.name} has no checkpoint of step {step} any more.")
    original = owner.checkpoint_folder / relative
    if is_ordered(relative) or any("keep" in attempt.can for attempt in owner.attempts[-2:]):
        return original
    folder = owner.dir.held_checkpoint(*which)
    _copy_into(folder, original, owner.manifest_file(step), hasher)
    return folder / original.name


@retrying
def _copy_into(folder: Path, original: Path, manifest_file: Path, hasher: Hasher) -> None:
    """`folder` appears whole, by one rename. Of processes that copy at once, the first to finish wins."""
    manifest, scratch = read_manifest(manifest_file), scratch_name(folder)
    duplicate = scratch / original.name
    try:
        make_folder(scratch)
        for member in (original, *companions_of(original, manifest)):
            copy(member, scratch / member.name)
            make_durable(scratch / member.name)
        if manifest is None:
            log.warning("The manifest of %s is lost, so its copy cannot be checked.", original)
        elif damage := manifest_damage(duplicate, manifest, hasher):
            raise CannotHold(f"{original} is damaged: {damage}.")
        else:
            write_manifest(manifest_path(duplicate), manifest)
        rename(scratch, folder)
    except OSError as error:
        if may_pass(error) and not is_full(error):
            raise
        if not exists(folder):
            raise CannotHold(f"Cannot keep a copy of {original}: {error}.") from None
    finally:
        discard(scratch)


def unneeded_copies(owner: StageRun) -> list[int]:
    """The steps whose copy is not pinned, and that no stage reads or waits for."""
    state = owner.state
    state.refresh()
    steps = owner.dir.held_steps(owner.name, owner.version.generation)
    return [step for step in steps if not _is_needed(owner, step)]


def _is_needed(owner: StageRun, step: int) -> bool:
    folder = owner.dir.held_checkpoint(owner.name, owner.version.generation, step)
    named = (
        place
        for reader in owner.state.plans.stages.values()
        for place in (*reader.downloads.values(), *(each.location for each in reader.stage.inputs.values()))
    )
    if any(place and Path(place).is_relative_to(folder) for place in named):
        return True
    current = owner.state.plans.stages.get(owner.name)
    if current is None or current.generation != owner.version.generation:
        return is_pinned(owner.state, owner.name, owner.version.generation, step)
    return bool(needed_steps(owner, [step]))


def free_copies(owner: StageRun) -> list[int]:
    """Delete the copies that nothing needs, and return their steps.

    A pin or a branch can come at any moment, so each is decided on again once it is out of sight.
    """
    freed = []
    for step in unneeded_copies(owner):
        folder = owner.dir.held_checkpoint(owner.name, owner.version.generation, step)
        hidden = folder.with_name(_UNDECIDED + folder.name)
        try:
            rename(folder, hidden)
            owner.state.refresh()
            if _is_needed(owner, step) and not exists(folder):
                rename(hidden, folder)
            else:
                delete_checkpoint(hidden)
                freed.append(step)
        except FileNotFoundError:
            log.debug("Another process has dealt with %s.", folder)
    return freed


def clear_unfinished_copies(state: State) -> None:
    """After a process that was killed while it made or freed a copy."""
    held = state.run.held
    finish_deletions(held)
    for name in names_in(held):
        visible = held / name.removeprefix(_UNDECIDED)
        if name.startswith(_UNDECIDED) and not exists(visible):
            rename(held / name, visible)
        elif name.startswith(".") and clock.now() - _last_change(held / name) > ABANDONED_SECONDS:
            remove(held / name)


def _last_change(folder: Path) -> float:
    statuses = [status_of(path) for path in (folder, *files_under(folder))]
    return max((status.st_ctime for status in statuses if status), default=clock.now())


def withdraw_copy(owner: StageRun, step: int) -> None:
    """For a rollback: readers that have not started wait for the new checkpoint of that step.

    The copy is set aside and not deleted, since its trainer may have deleted the original.
    """
    folder = owner.dir.held_checkpoint(owner.name, owner.version.generation, step)
    readers = owner.state.plans.readers_of(owner.name, step)
    if exists(folder) and not any(owner.state.history.attempts(reader) for reader in readers):
        move_aside(folder, owner.dir.set_aside(owner.name))

"""The saves of a script with an adapter: they lie in its own folder, and the stage's has a link to each."""

import errno
import os
import stat
from pathlib import Path

from campaign.base.disk import remove, rename
from campaign.base.files import exists, status_of
from campaign.base.storage import retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.removal import SET_ASIDE_FOLDER, move_aside
from campaign.checkpoints.series import is_ordered

_ASIDE_PREFIX = f"{SET_ASIDE_FOLDER}-"  # and the name of the script's folder, beside which it lies


def _link_status(path: Path) -> os.stat_result | None:
    status = status_of(path, follow_symlinks=False)
    return status if status and stat.S_ISLNK(status.st_mode) else None


def is_linked_save(run: StageRun, path: Path) -> bool:
    """Whether an adapter made this link. One that the user made before the stage ran is not followed."""
    if not run.attempts or run.stage.adapter == "off" or not (link := _link_status(path)):
        return False
    saved = status_of(path)
    is_outside = not path.resolve().is_relative_to(run.checkpoint_folder.resolve())
    return bool(saved and is_outside and min(saved.st_mtime, link.st_mtime) >= run.attempts[0].started - 1)


def deleted_by_script(run: StageRun) -> list[int]:
    """The committed steps whose save has gone from the script's folder, while that folder is there."""
    if not any(attempt.trainer for attempt in run.attempts) or any("keep" in old.can for old in run.attempts):
        return []
    paths = {step: run.checkpoint_folder / name for step, name in run.generation.checkpoints.items()}
    gone = (step for step, path in paths.items() if not exists(path) and _link_status(path))
    return [step for step in gone if exists(paths[step].resolve().parent)]


def move_linked_save(link: Path) -> Path:
    """The script would find the save by itself. It goes beside its folder, which may be pushed to a hub."""
    save = link.resolve()
    try:
        place = move_aside(save, save.parent.with_name(_ASIDE_PREFIX + save.parent.name))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EXDEV, errno.EROFS):
            raise
        place = move_aside(save, save.parent / _ASIDE_PREFIX)
    remove(link)
    return place


@retrying
def put_back_linked_save(place: Path, link: Path) -> bool:
    """Undo `move_linked_save`. False if it was not what set this one aside."""
    aside = place.parent.resolve()
    if not aside.name.startswith(_ASIDE_PREFIX):
        return False
    save = aside.parent / aside.name.removeprefix(_ASIDE_PREFIX) / place.name
    if not _link_status(link):
        link.symlink_to(os.path.relpath(save, link.parent.resolve()))
    rename(place, save)
    return True


def script_layout(run: StageRun) -> str | None:
    """The layout of the checkpoints that the script itself makes in the stage's folder, if that is known."""
    settings, generation = run.stage.checkpoints, run.generation
    if settings.pattern or settings.marker:
        return layouts.DECLARED
    if settings.layout != layouts.AUTO or run.stage.adapter == "off" or run.stage.recipe:
        return None if settings.layout == layouts.AUTO else settings.layout
    own = [step for step, name in generation.checkpoints.items() if not is_ordered(name)]
    for step in sorted(set(own) - generation.guessed)[-1:]:
        path = run.checkpoint_folder / generation.checkpoints[step]
        if not _link_status(path) and (found := layouts.judge_committed(path, step)):
            return found.layout
    return None

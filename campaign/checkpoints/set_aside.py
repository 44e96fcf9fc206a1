"""Sets a bad checkpoint aside, where no trainer looks, and puts it back if it was not to blame."""

import logging
from collections.abc import Iterable
from pathlib import Path

from campaign.artifacts.manifest import companions_of, read_manifest
from campaign.base.disk import make_folder, rename
from campaign.base.files import exists, status_of
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.linked_saves import is_linked_save, move_linked_save, put_back_linked_save
from campaign.checkpoints.removal import SET_ASIDE_FOLDER, last_set_aside, move_aside
from campaign.journal.events import CheckpointLost, CheckpointTorn
from campaign.journal.lease import Lease

log = logging.getLogger(__name__)


def set_aside(
    run: StageRun, step: int, path: Path, why: str, proven: bool = True, companions: Iterable[Path] = ()
) -> Path:
    """Move a checkpoint where no trainer looks, and record that. It is never deleted."""
    folder = run.checkpoint_folder
    aside = folder / SET_ASIDE_FOLDER if run.stage.checkpoints.path else run.dir.set_aside(run.name)
    for companion in companions:  # first, so that after a kill the checkpoint is found again
        if status_of(companion, follow_symlinks=False):
            move_aside(companion, aside)
    place = move_linked_save(path) if is_linked_save(run, path) else move_aside(path, aside)
    name, where = path.relative_to(folder).as_posix(), run.dir.shorten(place)
    if run.generation.checkpoints.get(step) == name:
        run.record(CheckpointLost(step=step, reason=why, place=where, unproven=None if proven else name))
    else:
        run.record(CheckpointTorn(step=step, reason=why, place=where))
    return place


def put_aside(run: StageRun, lease: Lease, found: FoundCheckpoint, why: str, proven: bool = True) -> None:
    lease.check()
    place = set_aside(run, found.step, found.path, why, proven, found.companions)
    log.warning("Set %s aside, because %s. It now lies in %s.", found.path.name, why, place)


def put_back(run: StageRun, lease: Lease) -> None:
    """Return what was last set aside only because it would not load, as an older one does not either."""
    for last in run.generation.set_aside[-1:]:
        is_newest = last.step > max(run.generation.checkpoints, default=0)
        if last.unproven and last.place and is_newest and exists(run.dir.path / last.place):
            lease.check()
            place, path = run.dir.path / last.place, run.checkpoint_folder / last.unproven
            make_folder(path.parent)
            for companion in companions_of(path, read_manifest(run.manifest_file(last.step))):
                if moved := last_set_aside(place.parent, companion.name):
                    rename(moved, companion)
            if not put_back_linked_save(place, path):
                rename(place, path)
            log.warning("Put %s back, since an older checkpoint does not load either.", last.unproven)

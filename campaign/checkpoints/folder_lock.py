"""One writer in a checkpoint folder that a user has named, even across stages and campaigns."""

import logging
from collections.abc import Callable
from pathlib import Path

from campaign.base import clock
from campaign.base.errors import BadInput, CampaignError
from campaign.chain.job_status import query_jobs
from campaign.chain.takeover import holder_of
from campaign.journal.folder_owners import Owner, owner, owner_above, owners_of
from campaign.journal.lease import newest_lease
from campaign.journal.state import State
from campaign.spec.stage import Stage

LONGEST_WAIT_SECONDS = 900  # for a stage that was renamed or stopped to save and leave

log = logging.getLogger(__name__)


class FolderInUse(CampaignError):
    """Another stage is writing to the checkpoint folder."""


def refuse_shared_folder(state: State, stage: Stage) -> None:
    """Refuse a folder that a live stage of another campaign saves to, also from a folder around it."""
    if not stage.checkpoints.path:
        return
    folder = Path(stage.checkpoints.path).resolve()
    claims = owners_of(folder)
    other = owner(claims, claims.last()) or _owner_saving_inside(folder)
    if other and other.run.path != state.run.path and State(other.run).status(other.stage).can_go_on:
        raise BadInput(
            f"{stage.name}: {other.stage} of {other.run.path} writes to {stage.checkpoints.path}: "
            "stop it, or choose another checkpoints.path"
        )


def _owner_saving_inside(folder: Path) -> Owner | None:
    other = owner_above(folder)
    if other and (version := (state := State(other.run)).plans.stages.get(other.stage)):
        root = other.run.checkpoint_folder(version).resolve()
        saved = state.history.generation(version).checkpoints.values()
        if any((root / name).is_relative_to(folder) for name in saved):
            return other
    return None


def _is_writing(other: Owner) -> bool:
    lease = newest_lease(other.run.leases(other.stage))
    if lease.released:
        return False
    holder = holder_of(State(other.run), other.stage, lease)
    jobs = query_jobs(other.run, [holder], record_ended=False) if holder else {}
    return any(job.state != "ended" for job in jobs.values())


def claim_folder(state: State, stage: Stage, interrupted: Callable[[], bool]) -> None:
    """Call it while holding the stage's lease, which is what a rival looks at after claiming in its turn."""
    if not stage.checkpoints.path:
        return
    claims, mine = owners_of(Path(stage.checkpoints.path)), (state.run.path, stage.name)
    record = {"run": str(state.run.path), "stage": stage.name}
    give_up = clock.monotonic() + LONGEST_WAIT_SECONDS
    try:
        while True:
            last = claims.last()
            other = owner(claims, last)
            if other and (other.run.path, other.stage) == mine:
                state.keep_claim(claims, last, record)
                return
            _wait_for(other, stage, give_up, interrupted)
            if interrupted():
                return
            if claims.claim(last + 1, record):
                state.keep_claim(claims, last + 1, record)
                _wait_for(other, stage, give_up, interrupted)
                return
    except PermissionError as error:  # the folder's parent is not ours to write in
        log.debug("Cannot claim %s: %s", stage.checkpoints.path, error)


def _wait_for(other: Owner | None, stage: Stage, give_up: float, interrupted: Callable[[], bool]) -> None:
    pause = 0.25
    while other and not interrupted() and _is_writing(other):
        if clock.monotonic() > give_up or State(other.run).status(other.stage).can_go_on:
            raise FolderInUse(f"{other.stage} of {other.run.path} is writing to {stage.checkpoints.path}.")
        clock.sleep(pause := min(2 * pause, 10))

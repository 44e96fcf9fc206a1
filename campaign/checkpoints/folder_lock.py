"""One writer in a checkpoint folder that a user has named, even across stages and campaigns."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from campaign.base.errors import BadInput, CampaignError
from campaign.chain.job_status import query_jobs
from campaign.journal.folder_owners import Owner, owner, owners_of
from campaign.journal.lease import newest_lease
from campaign.journal.state import State
from campaign.spec.stage import Stage

PATIENCE_SECONDS = 900  # for a stage that was renamed or stopped to save and leave


class FolderInUse(CampaignError):
    pass


def refuse_shared_folder(state: State, stage: Stage) -> None:
    if stage.checkpoints.path:
        claims = owners_of(Path(stage.checkpoints.path))
        other = owner(claims, claims.last())
        if other and other.run.path != state.run.path and State(other.run).standing(other.stage).can_go_on:
            raise BadInput(
                f"{stage.name}: {other.stage} of {other.run.path} writes to {stage.checkpoints.path}: "
                "stop it, or choose another checkpoints.path"
            )


def _is_writing(other: Owner) -> bool:
    lease = newest_lease(other.run.leases(other.stage))
    if lease.released:
        return False
    holder = State(other.run).links(other.stage)[lease.holder["link"] - 1 :][:1]
    return any(job.state != "ended" for job in query_jobs(other.run, holder, settle=False).values())


def claim_folder(state: State, stage: Stage, interrupted: Callable[[], bool]) -> None:
    """Call it while holding the stage's lease, which is what a rival looks at after claiming in its turn."""
    if not stage.checkpoints.path:
        return
    claims, mine = owners_of(Path(stage.checkpoints.path)), (state.run.path, stage.name)
    give_up = time.monotonic() + PATIENCE_SECONDS
    with contextlib.suppress(PermissionError):  # the folder's parent is not ours to write in
        while True:
            last = claims.last()
            other = owner(claims, last)
            if other and (other.run.path, other.stage) == mine:
                return
            _wait_for(other, stage, give_up, interrupted)
            if interrupted() or claims.claim(last + 1, {"run": str(state.run.path), "stage": stage.name}):
                _wait_for(other, stage, give_up, interrupted)
                return


def _wait_for(other: Owner | None, stage: Stage, give_up: float, interrupted: Callable[[], bool]) -> None:
    pause = 0.25
    while other and not interrupted() and _is_writing(other):
        if time.monotonic() > give_up or State(other.run).standing(other.stage).can_go_on:
            raise FolderInUse(f"{other.stage} of {other.run.path} is writing to {stage.checkpoints.path}.")
        time.sleep(pause := min(2 * pause, 10))

"""The lease, which lets only one attempt at a time commit to a stage.

Leases are numbered claims in the stage's `leases` folder, and the highest number holds. There are no locks
and no timeouts. A job takes the next number once the last lease is released or the scheduler says that its
job has ended, and again before each relaunch.

An old holder may still be running, on a node that was frozen or cut off. Two things stop it:

1. Every commit is a rename out of the holder's own `staging` folder. Taking a lease moves all older
   staging folders away and leaves a plain file in their place, so an old holder's rename fails even if it
   checked the lease a moment before.
2. Trainers that write straight into the checkpoint folder cannot be fenced in that way. So the supervisor
   and each node's agent watch for a newer lease and kill their ranks, and the new holder waits long enough
   for that before it launches.

A holder that knows that all its ranks are gone marks its lease `released`, which spares the next that wait.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from campaign.base.disk import Numbered, Record, claim, make_folder, rename, sync
from campaign.base.errors import CampaignError
from campaign.base.files import exists, is_file, names_in
from campaign.base.storage import may_pass, retrying

_MOST_FENCE_TRIES = 100

log = logging.getLogger(__name__)


class Superseded(CampaignError):
    """A later job holds the stage, so this one may write no more."""

    def __init__(self) -> None:
        super().__init__("a later job has taken over this stage")


@dataclass(frozen=True)
class Lease:
    leases: Numbered
    number: int  # 0 stands for a stage that has had none

    @property
    def folder(self) -> Path:
        return self.leases.path(self.number)

    @property
    def staging(self) -> Path:
        return self.folder / "staging"

    @property
    def next_path(self) -> Path:
        """Exists once there is a newer lease."""
        return self.leases.path(self.number + 1)

    @property
    def holder(self) -> Record:
        return self.leases.read_if_there(self.number) or {"link": 0, "job": None, "lost": True}

    @property
    def slot(self) -> int | None:
        """Of the job that took it. None if no job did, as for a rollback by hand before the first."""
        return (self.holder["link"] or None) if self.number else None

    @property
    def released(self) -> bool:
        return self.number == 0 or exists(self.folder / "released")

    def staged(self, name: str) -> Path:
        """A path in the staging folder, which is made again if a purge has taken it."""
        self._make_staging()
        return self.staging / name

    def _make_staging(self) -> None:
        try:
            make_folder(self.staging)
        except FileExistsError:  # the file that a newer holder has left
            raise Superseded from None

    def check(self) -> None:
        if exists(self.next_path):
            raise Superseded

    def release(self) -> None:
        """Promise that no process of this lease is left, so that the next holder need not wait."""
        claim(self.folder / "released", {})

    def take_next(self, slot: int | None, job: str | None) -> "Lease":
        """Take the next lease for that job, and make every commit under an older one fail."""
        lease = Lease(self.leases, self.number + 1)
        if not self.leases.claim(lease.number, {"link": slot or 0, "job": job}):
            raise Superseded
        for number in range(self.number, 0, -1):
            older = Lease(self.leases, number)
            if is_file(older.staging):
                break
            older._fence()
        lease._make_staging()
        return lease

    @retrying
    def _fence(self) -> None:
        """Leave a plain file where the staging folder was, so that `mkdir -p` cannot bring it back."""
        make_folder(self.folder)  # a purge may have taken it
        for turn in range(1, _MOST_FENCE_TRIES):
            if is_file(self.staging):
                sync(self.folder)
                return
            try:
                if exists(self.staging):
                    os.rename(self.staging, self.folder / f"abandoned-{turn}")
                self.staging.touch(exist_ok=False)
            except OSError as error:  # an old rank may be making it again
                if may_pass(error):
                    raise
                log.debug("Fencing %s again: %s", self.staging, error)
        raise CampaignError(f"cannot move {self.staging} aside")

    def abandoned(self) -> list[Path]:
        """What its holder had staged and not committed when a newer lease was taken."""
        return [self.folder / name for name in names_in(self.folder) if name.startswith("abandoned-")]

    def commit(self, staged: Path, target: Path) -> None:
        """Rename something in the staging folder into its place."""
        self.check()
        make_folder(target.parent)
        try:
            rename(staged, target)
        except OSError:
            self.check()
            raise
        sync(target.parent)


def newest_lease(leases: Numbered) -> Lease:
    return Lease(leases, leases.last())

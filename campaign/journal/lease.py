"""One writer: a numbered lease, with a staging folder through which every commit passes."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from campaign.base.disk import Numbered, Record, claim, sync
from campaign.base.errors import CampaignError


class Superseded(CampaignError):
    """A later job holds the stage, so this one may write no more."""


@dataclass(frozen=True)
class Lease:
    leases: Numbered
    number: int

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
        return self.leases.read(self.number)

    @property
    def released(self) -> bool:
        return self.number == 0 or (self.folder / "released").exists()

    def check(self) -> None:
        if self.next_path.exists():
            raise Superseded("a later job has taken over this stage")

    def release(self) -> None:
        """Promise that no process of this lease is left, so that the next holder need not wait."""
        claim(self.folder / "released", {})

    def succeed(self, holder: Record) -> "Lease":
        """Take the next lease, and make every commit under an older one fail."""
        lease = Lease(self.leases, self.number + 1)
        if not self.leases.claim(lease.number, holder):
            raise Superseded("a later job has taken over this stage")
        for number in range(self.number, 0, -1):
            older = Lease(self.leases, number)
            if older.staging.is_file():
                break
            older._fence()
        try:
            lease.staging.mkdir()
        except FileExistsError:
            raise Superseded("a later job has taken over this stage") from None
        return lease

    def _fence(self) -> None:
        """Leave a plain file where the staging folder was, so that `mkdir -p` cannot bring it back."""
        turn = 0
        while not self.staging.is_file():
            turn += 1
            with contextlib.suppress(OSError):
                os.rename(self.staging, self.folder / f"abandoned-{turn}")
            with contextlib.suppress(FileExistsError):
                self.staging.touch(exist_ok=False)
            if turn > 100:
                raise CampaignError(f"cannot move {self.staging} aside")
        sync(self.folder)

    def clear_abandoned(self) -> None:
        """Delete what older attempts left uncommitted. The last one's stays, to be looked at."""
        for number in range(max(1, self.number - 4), self.number - 1):
            for folder in self.leases.path(number).glob("abandoned-*"):
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, staged: Path, target: Path) -> None:
        """Rename something in the staging folder into its place."""
        self.check()
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(staged, target)
        except OSError:
            self.check()
            raise
        sync(target.parent)


def newest_lease(leases: Numbered) -> Lease:
    return Lease(leases, leases.last())

"""One try at a transfer, on the disk: the intent, then the task, then the outcome.

Each is a claim, so that any number of processes can tend a trip, and any of them can be killed.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from campaign.base.disk import Numbered, Record, claim, read_claim
from campaign.remote.errors import GlobusRefused, require_extra

if TYPE_CHECKING:
    from campaign.remote.mover import Mover, TransferProgress


def connect(interactive: bool = False) -> "Mover":
    require_extra()
    from campaign.remote.mover import Mover

    return Mover(interactive)


def item(origin: str, target: str, recursive: bool = False) -> Record:
    return {"from": origin, "to": target, "recursive": recursive}


@dataclass(frozen=True)
class Trip:
    number: int
    folder: Path
    intent: Record

    @classmethod
    def numbered(cls, trips: Numbered, number: int) -> "Trip":
        return cls(number, trips.path(number), trips.read(number))

    @classmethod
    def latest(cls, trips: Numbered) -> "Trip | None":
        return cls.numbered(trips, number) if (number := trips.last()) else None

    @classmethod
    def begin(cls, trips: Numbered, number: int, intent: Record, mover: "Mover") -> "Trip":
        """The trip of that number, whether this process or another was the one to claim it."""
        trips.claim(number, {**intent, "submission_id": mover.submission_id()})
        return cls.numbered(trips, number)

    @property
    def task(self) -> str | None:
        return (read_claim(self.folder / "task") or {}).get("id")

    @property
    def outcome(self) -> Record | None:
        """Its `failure` is None if all went well."""
        return read_claim(self.folder / "outcome")

    def end(self, failure: str | None, **details: Any) -> bool:
        return claim(self.folder / "outcome", {"failure": failure, **details})

    def progress(self, mover: "Mover") -> "TransferProgress":
        """Submits the task first, if it is not known to have been."""
        from campaign.remote.mover import TransferProgress

        if self.task is None:
            try:
                claim(self.folder / "task", {"id": mover.submit(self.intent)})
            except GlobusRefused as error:
                if self.task is None:
                    return TransferProgress("failed", str(error))
        return mover.progress(self.task or "")

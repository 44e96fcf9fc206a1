"""One attempt at a transfer, as stored on the disk: the intent, then the Globus task, then the outcome.

Each is written once, by a claim, so that any number of processes can advance it, and any of them can be
killed.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from campaign.base.disk import Numbered, Record, claim, read_claim
from campaign.remote.errors import GlobusRefused, require_extra

if TYPE_CHECKING:
    from campaign.remote.transfer_client import GlobusTransfer

log = logging.getLogger(__name__)


class TransferProgress(NamedTuple):
    """`stuck` is a task that Globus keeps, and goes on with once its problem is fixed."""

    state: Literal["active", "stuck", "succeeded", "failed"]
    problem: str = ""


def connect(interactive: bool = False) -> "GlobusTransfer":
    require_extra()
    from campaign.remote.transfer_client import GlobusTransfer

    return GlobusTransfer(interactive)


def item(origin: str, target: str, recursive: bool = False) -> Record:
    return {"from": origin, "to": target, "recursive": recursive}


@dataclass(frozen=True)
class TransferAttempt:
    """Reads and writes one attempt's records. `intent` says what goes where, under which submission id."""

    number: int
    folder: Path
    intent: Record

    @classmethod
    def numbered(cls, attempts: Numbered, number: int) -> "TransferAttempt":
        return cls(number, attempts.path(number), attempts.read(number))

    @classmethod
    def latest(cls, attempts: Numbered) -> "TransferAttempt | None":
        return cls.numbered(attempts, number) if (number := attempts.last()) else None

    @classmethod
    def begin(
        cls, attempts: Numbered, number: int, intent: Record, globus: "GlobusTransfer"
    ) -> "TransferAttempt":
        """The attempt of that number, whether this process or another was the one to claim it."""
        attempts.claim(number, {**intent, "submission_id": globus.submission_id()})
        return cls.numbered(attempts, number)

    @property
    def task(self) -> str | None:
        return (read_claim(self.folder / "task") or {}).get("id")

    @property
    def outcome(self) -> Record | None:
        """Its `failure` is None if all went well."""
        return read_claim(self.folder / "outcome")

    def end(self, failure: str | None, **details: Any) -> bool:
        return claim(self.folder / "outcome", {"failure": failure, **details})

    def progress(self, globus: "GlobusTransfer") -> TransferProgress:
        """Submits the task first, if it is not known to have been."""
        if self.task is None:
            try:
                claim(self.folder / "task", {"id": globus.submit(self.intent)})
            except GlobusRefused as error:
                if self.task is None:
                    return TransferProgress("failed", str(error))
                log.debug("Another process has submitted the task that was refused: %s", error)
        return globus.progress(self.task or "")

"""Carries out a request once, however often it is delivered, and without locks.

A key is claimed with its request's digest, and marked done at the end. Until then any delivery may do the
work, since starting a campaign is safe to repeat. A command to stop or to continue is not. So the key also
stores where the campaign stood when the request first came, and a command to continue is written only if
nobody has given a later one.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from campaign.base.disk import Numbered, Record, claim, read_claim
from campaign.base.errors import BadInput
from campaign.journal.commands import covering_names
from campaign.journal.state import State
from campaign.remote.config import state_folder
from campaign.remote.protocol import Request


@dataclass(frozen=True)
class CampaignBaseline:
    """Where a campaign stood when a request first came. The default lets it lift no stop and no failure."""

    last_command: int = 0  # the number of the latest operator command
    revision: int | None = None  # of the plan
    failed: list[str] = field(default_factory=list)  # stages

    @classmethod
    def of(cls, state: State | None) -> "CampaignBaseline":
        if state is None:
            return cls(revision=0)
        return cls(
            state.commands.last,
            state.plans.revision,
            [name for name in state.plans.stages if state.snapshot.failure(name)],
        )

    @classmethod
    def from_stored(cls, record: Record) -> "CampaignBaseline":
        return cls(record.get("order", 0), record.get("revision"), record.get("failed", []))

    def stored(self) -> Record:
        return {"order": self.last_command, "revision": self.revision, "failed": self.failed}

    def is_outdated(self, state: State) -> bool:
        """Whether the campaign's file has been frozen since."""
        revisions = (old.revision for old in state.plans.stages.values() if old.origin == "file")
        return self.revision is not None and max(revisions, default=0) > self.revision


class IdempotencyKey:
    """A request's key, as stored on the site. Refuses one that has been used for another request."""

    def __init__(self, request: Request) -> None:
        self.id = hashlib.sha256((request.key or "").encode()).hexdigest()[:32]
        self._request, self._digest = request, request.digest()
        self._folder = state_folder() / "keys" / self.id
        self._record = self._read()

    def _read(self) -> Record | None:
        known = read_claim(self._folder) if self._request.key else None
        if known and known["digest"] != self._digest:
            raise BadInput(
                f"the key {self._request.key!r} was used for a different request ({known['action']}): "
                "give each request a key of its own"
            )
        return known

    def take(self, read_baseline: Callable[[], CampaignBaseline]) -> bool:
        """Claim the key and store the baseline. True for the first delivery."""
        if self._record:
            return False
        about = {"key": self._request.key, "action": self._request.action, "digest": self._digest}
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        is_first = claim(self._folder, {**about, "time": time.time(), "sight": read_baseline().stored()})
        self._record = self._read()
        return is_first

    @property
    def baseline(self) -> CampaignBaseline:
        return CampaignBaseline.from_stored((self._record or {}).get("sight", {}))

    @property
    def result(self) -> Record | None:
        return read_claim(self._folder / "done")

    def finish(self, result: Record) -> None:
        claim(self._folder / "done", result)


class IdempotentCommands(Numbered):
    """A campaign's operator commands, as one request appends them.

    A stop or a continue is compared with the commands since the baseline, and numbered, in a single claim.
    """

    def __init__(self, state: State, key: IdempotencyKey) -> None:
        super().__init__(state.run.commands.folder)
        self.note_used(state.commands.last)
        self._state, self._key_id, self._baseline = state, key.id, key.baseline

    def append(self, record: Record) -> int:
        if record["action"] not in ("stop", "continue"):
            return super().append(record)
        while True:
            last = self.last()
            numbers = range(self._baseline.last_command + 1, last + 1)
            later = list(filter(None, map(self.read_if_there, numbers)))
            names = self._still_due(record, later)
            if names == []:
                return last
            if self.claim(last + 1, {**record, "names": names, "request": self._key_id}):
                return last + 1

    def _still_due(self, command: Record, later: list[Record]) -> list[str] | None:
        """The stages that the command should still name: None for all, and empty to drop it."""
        if any(other.get("request") == self._key_id for other in later):
            return []
        if command["action"] == "stop":
            # One that was never written is written now: a needless stop costs less than a lost one.
            return None if command["names"] is None else list(command["names"])
        later_names = [other["names"] for other in later if other["action"] in ("stop", "continue")]
        return [
            name
            for name in command["names"]
            if not any(names is None or covering_names(name) & {*names} for names in later_names)
            and (name in self._baseline.failed or not self._state.snapshot.failure(name))
        ]

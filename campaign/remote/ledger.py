"""Exactly once, without locks.

A key is claimed with its request's digest, and marked done at the end. Until then any delivery may do the
work, since starting a campaign is safe to repeat. What is not safe to repeat is an order to stop or to go
on, so the key also keeps where the campaign stood when it was first seen, and its orders are given only
if nobody has given a later one.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields

from campaign.base.disk import Numbered, Record, claim, read_claim
from campaign.base.errors import BadInput
from campaign.journal.state import State
from campaign.remote.config import state_folder
from campaign.remote.protocol import Request


@dataclass(frozen=True)
class FirstSight:
    """Of the campaign, by a key. The default is that of a request that may lift nothing."""

    order: int = 0
    revision: int | None = None
    failed: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, state: State | None) -> "FirstSight":
        if state is None:
            return cls(revision=0)
        return cls(
            state.commands.last,
            state.plans.revision,
            [name for name in state.plans.stages if state.snapshot.failure(name)],
        )

    def is_outdated(self, state: State) -> bool:
        """Whether the campaign's file has been frozen since."""
        revisions = (old.revision for old in state.plans.stages.values() if old.origin == "file")
        return self.revision is not None and max(revisions, default=0) > self.revision


class Ticket:
    """A request's key. Refuses one that has been used for something else."""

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

    def take(self, look: Callable[[], FirstSight]) -> bool:
        """True for the first delivery."""
        if self._record:
            return False
        about = {"key": self._request.key, "action": self._request.action, "digest": self._digest}
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        is_first = claim(self._folder, {**about, "time": time.time(), "sight": asdict(look())})
        self._record = self._read()
        return is_first

    @property
    def sight(self) -> FirstSight:
        stored = (self._record or {}).get("sight", {})
        return FirstSight(
            **{each.name: stored[each.name] for each in fields(FirstSight) if each.name in stored}
        )

    @property
    def result(self) -> Record | None:
        return read_claim(self._folder / "done")

    def finish(self, result: Record) -> None:
        claim(self._folder / "done", result)


class GuardedCommands(Numbered):
    """A campaign's orders as one request writes them: checked and numbered in a single claim."""

    def __init__(self, state: State, ticket: Ticket) -> None:
        super().__init__(state.run.commands.folder)
        self._state, self._ticket, self._sight = state, ticket.id, ticket.sight

    def append(self, record: Record) -> int:
        if record["action"] not in ("stop", "continue"):
            return super().append(record)
        while True:
            last = self.last()
            later = [self.read(number) for number in range(self._sight.order + 1, last + 1)]
            names = self._still_due(record, later)
            if names == []:
                return last
            if self.claim(last + 1, {**record, "names": names, "request": self._ticket}):
                return last + 1

    def _still_due(self, order: Record, later: list[Record]) -> list[str] | None:
        if any(other.get("request") == self._ticket for other in later):
            return []
        if order["action"] == "stop":
            # One that was never written is written now: a needless stop costs less than a lost one.
            return None if order["names"] is None else list(order["names"])
        wishes = [other["names"] for other in later if other["action"] in ("stop", "continue")]
        return [
            name
            for name in order["names"]
            if not any(names is None or {name, name.partition("@")[0]} & {*names} for names in wishes)
            and (name in self._sight.failed or not self._state.snapshot.failure(name))
        ]

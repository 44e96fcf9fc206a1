"""What people have asked for, such as a stop or a pin. They are numbered claims, and need no clock."""

import getpass
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from campaign.base import clock
from campaign.base.disk import Numbered, Record, from_stored

# `lost` is never stored. It marks a command whose record is gone (see `lost_commands.py`).
Action = Literal["stop", "continue", "exclude", "clear", "pin", "unpin", "rollback", "lost"]

log = logging.getLogger(__name__)


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError) as error:
        log.debug("This user has no name: %r", error)
        return "an unnamed user"


def covering_names(name: str) -> set[str]:
    """The name, and those that stand for it too: `score@lr-1@100` is a run of `score@lr-1`, in `score`."""
    return {name, name.rpartition("@")[0] or name, name.partition("@")[0]}


def append_command(commands: Numbered, action: Action, names: list[str] | None, **details: Any) -> int:
    """`names` are stages, hosts or checkpoints; None means all of them."""
    return commands.append(
        {"action": action, "names": names, "by": current_user(), "time": clock.now(), **details}
    )


@dataclass(frozen=True)
class OperatorCommand:
    number: int
    by: str = ""
    time: float = 0
    now: bool = False  # a stop that does not wait for a save
    reason: str = ""
    until: float | None = None  # when an exclusion lapses
    sending: bool = False  # a pin that lasts only while the checkpoint is transferred


@dataclass(frozen=True)
class OperatorCommands:
    """The latest command of each action for each name."""

    last: int = 0  # the number of the last one read
    _latest: Mapping[tuple[str, str | None], OperatorCommand] = field(default_factory=dict)

    def followed_by(self, records: Iterable[Record]) -> "OperatorCommands":
        return self.with_numbered(enumerate(records, self.last + 1))

    def with_numbered(self, records: Iterable[tuple[int, Record]]) -> "OperatorCommands":
        number, latest = self.last, dict(self._latest)
        for number, record in records:
            command = from_stored(OperatorCommand, record, number=number)
            for name in [None] if record["names"] is None else record["names"]:
                latest[record["action"], name] = command
        return OperatorCommands(number, MappingProxyType(latest))

    def latest(self, action: Action, name: str) -> OperatorCommand | None:
        """A command for a stage also covers its variants and its runs per checkpoint."""
        found = (self._latest.get((action, key)) for key in (*covering_names(name), None))
        return max(filter(None, found), key=lambda command: command.number, default=None)

    def number(self, action: Action, name: str) -> int:
        """Of the latest such command, or 0."""
        command = self.latest(action, name)
        return command.number if command else 0

    def stop(self, stage: str) -> OperatorCommand | None:
        """The stop that holds for this stage, if one does."""
        stop = self.latest("stop", stage)
        return stop if stop and stop.number > self.number("continue", stage) else None

    def exclusions(self) -> dict[str, OperatorCommand]:
        """The hosts that were excluded by hand and not cleared since."""
        return {
            host: command
            for (action, host), command in self._latest.items()
            if action == "exclude" and host and command.number > self.number("clear", host)
        }

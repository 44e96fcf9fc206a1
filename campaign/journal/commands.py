"""What people have asked for. Orders are numbered by exclusive claim, so they need no clock."""

import getpass
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from campaign.base.disk import Numbered, Record

Action = Literal["stop", "continue", "exclude", "clear", "pin", "unpin", "rollback"]


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "an unnamed user"


def append_command(orders: Numbered, action: Action, names: list[str] | None, **details: Any) -> int:
    """`names` are stages, hosts or checkpoints; None means all of them."""
    return orders.append(
        {"action": action, "names": names, "by": current_user(), "time": time.time(), **details}
    )


@dataclass
class OperatorCommands:
    """The orders so far, folded."""

    last: int = 0
    _latest: dict[tuple[str, str | None], Record] = field(default_factory=dict)

    def apply(self, number: int, order: Record) -> None:
        self.last = number
        for name in [None] if order["names"] is None else order["names"]:
            self._latest[order["action"], name] = {**order, "number": number}

    def latest(self, action: Action, name: str) -> Record | None:
        """An order for a stage also covers its runs per checkpoint, which are named `STAGE@STEP`."""
        found = (self._latest.get((action, key)) for key in (name, name.partition("@")[0], None))
        return max(filter(None, found), key=lambda order: order["number"], default=None)

    def number(self, action: Action, name: str) -> int:
        order = self.latest(action, name)
        return order["number"] if order else 0

    def stop(self, stage: str) -> Record | None:
        """The stop that holds for this stage, if one does."""
        return (
            self.latest("stop", stage)
            if self.number("stop", stage) > self.number("continue", stage)
            else None
        )

    def exclusions(self) -> dict[str, Record]:
        return {
            host: order
            for (action, host), order in self._latest.items()
            if action == "exclude" and host and order["number"] > self.number("clear", host)
        }

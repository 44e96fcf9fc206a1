"""What the guard says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class GuardVerdict:
    """`ride` gives an upset time to heal, `warn` is for a person to see, and `rollback` ends the attempt."""

    step: int
    action: Literal["warn", "ride", "rollback"]
    to_step: int | None  # for a rollback, the last step trusted
    reason: str
    rise: Literal["moderate", "severe"] | None = None  # where the cause of a rollback is a finite rise
    accepted: bool = False  # the warning is of a rise that training goes on with, so the user is notified

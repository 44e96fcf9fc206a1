"""What the guard says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    step: int
    action: Literal["warn", "ride", "rollback"]
    to_step: int | None  # for a rollback, the last step trusted
    reason: str

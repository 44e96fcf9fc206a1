"""The reasons for which a job leaves its allocation."""

from dataclasses import dataclass
from typing import Literal

from campaign.policy.attempt_result import InterruptionKind

# `short` is of nodes. `yielded` found an earlier job still running. `unfinished` is any other handover.
ExitKind = InterruptionKind | Literal["done", "failed", "short", "yielded", "budget", "storage", "unfinished"]

# These say nothing against the stage, so they count against none of its retry limits.
BLAMELESS: tuple[ExitKind, ...] = ("stopped", "updated", "yielded", "budget", "done")

# A job's exit codes for when it could record nothing, so that its successor can still tell why.
OWN_FAILURE_CODE = 70
STORAGE_FAILURE_CODE = 74


@dataclass(frozen=True)
class JobExit:
    kind: ExitKind
    reason: str
    seconds: float | None = None  # that the job had, if the scheduler preempted it or changed its walltime

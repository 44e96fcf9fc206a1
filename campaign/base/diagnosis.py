"""Why an attempt ended."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

Scope = Literal["hardware", "fabric", "storage", "software", "dynamics", "scheduler", "none"]


class Cause(StrEnum):
    """The kinds of ending that recovery tells apart."""

    NONE = "none"  # nothing went wrong
    DIVERGED = "diverged"  # NaN or a runaway loss
    BAD_HOST = "bad-host"  # a host is silent, fails its probe or is named by a hardware or fabric message
    WALLTIME = "walltime"
    PREEMPTED = "preempted"  # or cancelled, or requeued: the scheduler took the job away
    QUOTA = "quota"  # the disk or the quota is full
    STORAGE = "storage"  # any other I/O error
    BAD_CHECKPOINT = "bad-checkpoint"  # the checkpoint to resume from will not load
    SOFTWARE = "software"  # out of memory, an import, arguments, an exception
    LONE_RANK = "lone-rank"  # one rank alone was killed or aborted, or the others wait for it
    UNEXPLAINED = "unexplained"  # a crash, hang, device or fabric error that names nobody


@dataclass(frozen=True)
class Diagnosis:
    scope: Scope
    cause: Cause
    reason: str  # one sentence; quotes the deciding log line when there is one
    blame: tuple[str, ...] = ()  # culprits only, never their victims
    evidence: tuple[str, ...] = ()  # log lines, the deciding one first

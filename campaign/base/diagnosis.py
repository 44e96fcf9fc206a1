"""Why an attempt ended: what log reading and the supervisor conclude, and what recovery acts on."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

NOT_FINISHED = 75  # the exit code of a trainer that has saved and has more to do
IDLE_WATCHDOG = 124  # the exit code given to a run that was ended because it hung

# Which part of the system failed. `dynamics` is the training itself, as when the loss becomes NaN.
Scope = Literal["hardware", "fabric", "storage", "software", "dynamics", "scheduler", "none"]


class Cause(StrEnum):
    """The kinds of failure that recovery tells apart. The values are stored in the journal."""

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
    INTERNAL = "internal"  # our own code failed


@dataclass(frozen=True)
class Diagnosis:
    """The cause of an attempt's end and the hosts at fault. `reason` is for people; no logic reads it."""

    scope: Scope
    cause: Cause
    reason: str  # one sentence; quotes the deciding log line when there is one
    blame: tuple[str, ...] = ()  # culprits only, never their victims
    evidence: tuple[str, ...] = ()  # log lines, the deciding one first
    quote: str = ""  # the message that `reason` quotes, if it quotes one
    proven_damage: bool = False  # with BAD_CHECKPOINT: our checkpointer has shown the damage
    disk_full: bool = False  # with QUOTA: the disk is full, which others may cure, and not the user's quota


def is_most(failed: int, total: int) -> bool:
    """Whether so many hosts fail that their evidence points at none of them."""
    return failed > max(1, total // 2)

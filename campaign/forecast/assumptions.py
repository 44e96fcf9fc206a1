"""Everything that a forecast takes as given. Times are in seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from campaign.base.diagnosis import Cause, Scope
from campaign.base.durations import format_duration
from campaign.policy.interval import ASSUMED_NODE_MTBF, ASSUMED_SAVE_SECONDS
from campaign.spec.site import Site

# How a failure shows: an exit, missing heartbeats, idle ranks, or a rank that burns CPU without progress.
Symptom = Literal["exit", "silence", "stall", "spin"]


@dataclass(frozen=True)
class FailureKind:
    name: str
    scope: Scope
    cause: Cause
    symptom: Symptom


DEAD_NODE = FailureKind("dead nodes", "hardware", Cause.BAD_HOST, "silence")
DEVICE_ERROR = FailureKind("device errors", "hardware", Cause.BAD_HOST, "exit")
RANK_CRASH = FailureKind("crashes of one rank", "hardware", Cause.LONE_RANK, "exit")
RANK_HANG = FailureKind("hangs of one rank", "hardware", Cause.LONE_RANK, "stall")
BUSY_HANG = FailureKind("hangs that look busy", "hardware", Cause.LONE_RANK, "spin")
FABRIC_CRASH = FailureKind("crashes that name nobody", "fabric", Cause.UNEXPLAINED, "exit")
FABRIC_HANG = FailureKind("hangs that name nobody", "fabric", Cause.UNEXPLAINED, "stall")


@dataclass(frozen=True)
class Assumptions:
    """The failure rates and costs of the simulated machine. `describe` puts them into words."""

    node_mtbf: float = ASSUMED_NODE_MTBF
    save: float = ASSUMED_SAVE_SECONDS  # for which training stalls
    restart: float = 120  # from the end of one attempt to the first step of the next
    job_start: float = 60  # more, for a job's first attempt
    step: float = 5
    queue_wait: float = 3600  # the mean
    attention: float = 8 * 3600  # until a person continues a stage that the policy has stopped
    follows_live: bool = True  # False for a trainer that reads the advised interval only as it starts

    mix: tuple[tuple[FailureKind, float], ...] = (
        (DEAD_NODE, 0.2),
        (DEVICE_ERROR, 0.2),
        (RANK_CRASH, 0.2),
        (RANK_HANG, 0.15),
        (BUSY_HANG, 0.05),
        (FABRIC_CRASH, 0.1),
        (FABRIC_HANG, 0.1),
    )
    burst_chance: float = 0.05
    burst_size: int = 3  # failures after the one that sets it off
    burst_gap: float = 600  # the mean
    lemon_share: float = 1 / 2000
    lemon_factor: float = 500  # times a sound node's failure rate
    # After so much running time, the share of the failure rate that is in force: from 0 to 1.
    drift: Callable[[float], float] | None = None

    @classmethod
    def of_site(cls, site: Site) -> "Assumptions":
        node_mtbf = site.node_mtbf or ASSUMED_NODE_MTBF
        if site.is_local:
            return cls(node_mtbf, restart=10, job_start=0, step=1, queue_wait=0)
        return cls(node_mtbf)

    def describe(self) -> list[str]:
        span = format_duration
        return [
            f"A node fails once in {span(self.node_mtbf)} of running, at random.",
            f"Failures are {', '.join(f'{share:.0%} {kind.name}' for kind, share in self.mix)}.",
            f"{self.burst_chance:.0%} of failures set off {self.burst_size} more, about "
            f"{span(self.burst_gap)} apart; the MTBF includes these.",
            f"On top of that, {self.lemon_share:.2%} of nodes are lemons, which fail {self.lemon_factor:g} "
            "times as often and come back in every job until they are excluded.",
            f"A save stalls training for {span(self.save)}, and a step takes {span(self.step)}.",
            f"A restart takes {span(self.restart)}, and a new job {span(self.job_start)} more.",
            f"A job waits {span(self.queue_wait)} in the queue on average, whatever its shape, and gets "
            "no excluded host.",
            f"If the policy stops a stage, a person continues it after {span(self.attention)}.",
            "Diagnoses are right. Bugs, divergence, storage errors, preemption, maintenance and failures "
            "of idle spares are left out.",
        ]

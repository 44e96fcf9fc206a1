"""Everything that a forecast takes as given. Times are in seconds."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from campaign.base.diagnosis import Cause, Scope
from campaign.forecast.abilities import KINDS, Abilities
from campaign.forecast.trace import Trace
from campaign.policy.interval import ASSUMED_NODE_MTBF, ASSUMED_SAVE_SECONDS, COVERED_SHARE
from campaign.spec.site import Site

BARRIER_SECONDS = 0.005  # in each step, with a save on failure: the most that it may take of a 1 s step
OWN_INTERVAL = 3600  # of a trainer that takes no advice, until it is known

# How a failure shows: an exit, missing heartbeats, idle ranks, a rank that burns CPU without progress, or
# one whose stack or I/O moves too, as if it worked.
Symptom = Literal["exit", "silence", "stall", "spin", "loop"]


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
    """The failure rates and costs of the simulated machine."""

    node_mtbf: float = ASSUMED_NODE_MTBF
    save: float = ASSUMED_SAVE_SECONDS  # for which training stalls
    restart: float = 120  # from the end of one attempt to the first step of the next
    job_start: float = 60  # more, for a job's first attempt
    step: float = 5
    queue_wait: float = 3600  # the mean
    attention: float = 8 * 3600  # until a person continues a stage that the policy has stopped

    trainer: Abilities = KINDS["ordered"]
    own_interval: float | None = None  # of a trainer that takes no advice; None if it is not known
    failure_save: float | None = None  # from a failure's detection to the commit; None is as long as `save`
    covered: float = COVERED_SHARE  # of failures, whose work a failure save or a mirror keeps if it can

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
    trace: Trace | None = None  # gives the times and hosts of the failures

    @classmethod
    def of_site(cls, site: Site) -> "Assumptions":
        node_mtbf = site.node_mtbf or ASSUMED_NODE_MTBF
        if site.is_local:
            return cls(node_mtbf, restart=10, job_start=0, step=1, queue_wait=0)
        return cls(node_mtbf)

    def replaying(self, trace: Trace) -> "Assumptions":
        """The trace has its own bursts and lemons."""
        return replace(self, trace=trace, node_mtbf=trace.node_mtbf, burst_chance=0, lemon_share=0)

    def draw_kind(self, chance: random.Random) -> FailureKind:
        return chance.choices([kind for kind, _ in self.mix], [share for _, share in self.mix])[0]

    @property
    def failure_save_seconds(self) -> float:
        return self.save if self.failure_save is None else self.failure_save

"""How long a job may be, so that all jobs together stay within their budgets of node-hours.

A job that has not ended counts with all that it could still be charged. So a budget holds even if every
job hangs until the scheduler kills it. Amounts are node-seconds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from campaign.policy.grace import grace_seconds
from campaign.spec.queues import choose_queue
from campaign.spec.requests import may_chain
from campaign.spec.stage import Stage

SHORTEST_SECONDS = 5  # in which a job can start and leave
STANDBY_SECONDS = 120  # for a job's set-up lines and one submission
MOST_STANDBY_SHARE = 0.2  # of a job's time that is given up for a standby job behind it
MOST_EXTRA_SHARE = 0.25  # of its nodes, that a job may add for excluded hosts; few of those turn up in it
KILL_SECONDS = 1  # kept free, since no scheduler ends a job in an instant
_ROUNDING = 1e-6

# A job is `leaving` once it has recorded why it leaves, and until the scheduler has ended it.
JobPhase = Literal["queued", "running", "leaving", "ended"]


@dataclass(frozen=True)
class Charge:
    """What one job has been charged, and what it still may be."""

    stage: str
    slot: int
    nodes: int
    phase: JobPhase
    seconds: float = 0  # so far
    seconds_left: float = 0  # at most
    behind: int = 0  # how many jobs of its chain have yet to work before it

    @property
    def spent(self) -> float:
        return self.nodes * self.seconds

    @property
    def most(self) -> float:
        return self.nodes * (self.seconds + self.seconds_left)

    @property
    def is_successor(self) -> bool:
        return self.phase == "queued" and self.behind > 0


class Cap(NamedTuple):
    """One budget: a stage's, with its runs per checkpoint, or the campaign's if `stage` is None."""

    stage: str | None
    node_seconds: float

    def covers(self, stage: str) -> bool:
        return self.stage in (None, stage.partition("@")[0])

    def spent(self, charges: Iterable[Charge]) -> float:
        return sum(charge.spent for charge in charges if self.covers(charge.stage))

    def unreserved(self, charges: Iterable[Charge]) -> float:
        """What is left if each job takes all its time. Below zero after a budget was lowered."""
        most = sum(charge.most for charge in charges if self.covers(charge.stage))
        return self.node_seconds - most + _ROUNDING


@dataclass(frozen=True)
class JobSizes:
    """The walltimes, in seconds, that a stage's job may have. Each is a multiple of `step`."""

    stage: str
    nodes: int
    step: int
    full: float
    useful: float  # the shortest that is worth training in
    standby: float | None  # for a job that only continues the chain; None where jobs may not submit


class Grant(NamedTuple):
    """The job that may be queued. A `standby` never trains: it is there in case the last job is killed."""

    nodes: int
    walltime: float
    standby: bool = False


def job_sizes(stage: Stage, caps: Sequence[Cap], excluded_hosts: int = 0) -> JobSizes:
    """A job is useful if it trains for as long as it is given to save. A tiny budget asks for less."""
    plugin, (_, queue) = stage.site.scheduler_plugin, choose_queue(stage)
    nodes = stage.nodes + stage.spares
    if plugin.adds_nodes_for_exclusions:
        nodes += min(excluded_hosts, math.ceil(MOST_EXTRA_SHARE * nodes))

    def accepted(seconds: float) -> float:
        seconds = min(stage.walltime, max(seconds, queue.min_walltime, SHORTEST_SECONDS))
        return math.ceil(seconds / plugin.walltime_step) * plugin.walltime_step

    useful = 2 * grace_seconds(stage)
    if stage.grace is None:
        thirds = (cap.node_seconds / nodes / 3 for cap in caps if cap.covers(stage.name))
        useful = min(useful, stage.walltime / 2, *thirds)
    standby = accepted(min(STANDBY_SECONDS, useful / 3)) if may_chain(stage) else None
    return JobSizes(
        stage.name, nodes, plugin.walltime_step, accepted(stage.walltime), accepted(useful), standby
    )


def exhausted_cap(sizes: JobSizes, caps: Sequence[Cap], charges: Sequence[Charge]) -> Cap | None:
    """The budget that cannot cover a useful job of this stage, however soon the other jobs end."""
    closing = [charge for charge in charges if charge.phase == "leaving"]
    for cap in caps:
        to_come = sum(each.most - each.spent for each in closing if cap.covers(each.stage))
        left = cap.node_seconds - cap.spent(charges) - to_come + _ROUNDING
        if cap.covers(sizes.stage) and left < sizes.nodes * sizes.useful:
            return cap
    return None


def grant(
    sizes: JobSizes, caps: Sequence[Cap], charges: Sequence[Charge], rivals: Mapping[str, float]
) -> Grant | None:
    """The stage's next job, or None while there is no room for one.

    `rivals` are the stages that have no job and may want one while this one runs, each with what its full job
    costs. They keep an equal share. A stage with no job also goes before the other stages' successors, which
    `surplus` then names.
    """
    is_successor = any(each.stage == sizes.stage and each.phase in ("queued", "running") for each in charges)
    counted = [charge for charge in charges if is_successor or not charge.is_successor]
    room = share = math.inf
    for cap in caps:
        if cap.covers(sizes.stage):
            left = cap.unreserved(counted)
            room = min(room, left / sizes.nodes)
            wishes = [cost for name, cost in rivals.items() if cap.covers(name)]
            share = min(share, _equal_share(left, wishes) / sizes.nodes)
    if (share if is_successor else room) >= sizes.useful:
        has_standby = sizes.standby is not None and sizes.standby <= MOST_STANDBY_SHARE * share
        seconds = min(
            sizes.full, share - (KILL_SECONDS + (sizes.standby or 0) if has_standby else KILL_SECONDS)
        )
        return Grant(sizes.nodes, max(sizes.useful, seconds // sizes.step * sizes.step))
    is_first_successor = is_successor and not any(
        each.stage == sizes.stage and each.is_successor for each in charges
    )
    if is_first_successor and sizes.standby is not None and room >= sizes.standby:
        return Grant(sizes.nodes, sizes.standby, standby=sizes.standby < sizes.useful)
    return None


def _equal_share(amount: float, wishes: Sequence[float]) -> float:
    """One more stage's part of the amount. What the others do not want of theirs is shared out again."""
    ordered = sorted(wishes)
    for served, wish in enumerate(ordered):
        share = amount / (len(ordered) - served + 1)
        if wish >= share:
            return share
        amount -= wish
    return amount


def surplus(caps: Sequence[Cap], charges: Sequence[Charge]) -> list[Charge]:
    """The queued jobs to withdraw, so that the rest fit. `charges` are in the order of their submission.

    The last of each chain go first, and then the newest, which have the least of a wait to lose.
    """
    kept, dropped = list(charges), []
    queued = [charge for charge in reversed(charges) if charge.phase == "queued"]
    over = [cap for cap in caps if cap.unreserved(kept) < 0]
    for charge in sorted(queued, key=lambda charge: -charge.behind):
        if any(cap.covers(charge.stage) and cap.unreserved(kept) < 0 for cap in over):
            kept.remove(charge)
            dropped.append(charge)
    return dropped


def seconds_allowed(own: Charge, caps: Sequence[Cap], charges: Sequence[Charge]) -> float:
    """How much longer a running job may run. The other running jobs stop then too, or at their own ends."""
    allowed = math.inf
    for cap in caps:
        if not cap.covers(own.stage):
            continue
        others = [
            charge
            for charge in charges
            if charge.phase in ("running", "leaving") and cap.covers(charge.stage) and charge != own
        ]
        left = cap.node_seconds - cap.spent(charges)
        nodes = own.nodes + sum(charge.nodes for charge in others)
        for charge in sorted(others, key=lambda charge: charge.seconds_left):
            if charge.seconds_left * nodes > left:
                break
            left -= charge.nodes * charge.seconds_left
            nodes -= charge.nodes
        allowed = min(allowed, max(0, left / nodes))
    return allowed


def format_node_hours(node_hours: float) -> str:
    """Such as `250,000`, `12.5` or `0.0042`."""
    return f"{node_hours:,.0f}" if node_hours >= 99.95 else f"{node_hours:.3g}"

"""Whom the other ranks are waiting for.

Each rank counts the collectives that it has enqueued in each of its process groups. One that is ahead of a
peer may be waiting for that peer, whatever its stack shows. Waiting passes from group to group, so the rank
at the root is the one that is behind somewhere and ahead nowhere.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from campaign.base.diagnosis import is_most
from campaign.node.hook.collectives import DeviceState
from campaign.node.hook.stacks import Blocker

STRAGGLER_WINDOW = 20  # seconds
STRAGGLER_LEAD = 0.3  # share of their time that the others wait more


@dataclass(slots=True)
class RankState:
    """One rank, or `size` ranks of a host that are in the same state."""

    host: str
    rank: str
    groups: Mapping[str, int] = field(default_factory=dict)  # collectives enqueued in each
    waiting: bool = False  # in a collective
    stale: bool = False  # stopped, or its interpreter no longer runs threads
    busy: bool = False  # on CPU, device, disk or network
    gone: bool = False
    stack: Sequence[str] = ()  # innermost first
    awaits: float | None = None  # the age of a program that it waits for, or 0 for a socket
    size: int = 1
    # An agent or a hook of an earlier release does not tell the rest.
    still: float | None = None  # seconds for which neither its stack nor a counter has moved
    blocker: Blocker | None = None  # what its stack is blocked on
    device: DeviceState | None = None
    holds_gil: bool | None = None  # stale, but not stopped
    works: bool = False  # it does I/O, or its child processes use the CPU

    @property
    def frozen(self) -> bool:
        """Stale for a reason of its own. One that holds the GIL may just be waiting with it."""
        return self.stale and not (self.busy if self.holds_gil is None else self.holds_gil)

    @property
    def may_wait(self) -> bool:
        """In a collective, or synchronising with a device that may be in one."""
        return self.waiting or (self.blocker == "device" and self.device == "unseen")


class Counters:
    """Compares the ranks' counters. Those of a rank that is stale or gone may have risen since its report."""

    def __init__(self, ranks: Iterable[RankState]) -> None:
        self._highest: dict[str, int] = {}
        self._lowest: dict[str, int] = {}
        for rank in ranks:
            is_current = not rank.stale and not rank.gone
            for group, count in rank.groups.items():
                if count > self._highest.get(group, -1):
                    self._highest[group] = count
                if is_current and count < self._lowest.get(group, count + 1):
                    self._lowest[group] = count

    def is_behind(self, rank: RankState) -> bool:
        return any(count < self._highest[group] for group, count in rank.groups.items())

    def is_ahead(self, rank: RankState) -> bool:
        return any(count > self._lowest.get(group, count) for group, count in rank.groups.items())

    def excuses(self, rank: RankState) -> bool:
        """Whether there is a sign that the rank waits for another."""
        return rank.may_wait or self.is_ahead(rank)


def _hosts(ranks: Iterable[RankState]) -> set[str]:
    return {rank.host for rank in ranks}


def holding_up(ranks: Sequence[RankState]) -> list[RankState]:
    """The ranks behind a hang: those that are frozen, or else those of the one host that stands out."""
    alive = [rank for rank in ranks if not rank.gone]
    culprits = [rank for rank in alive if rank.frozen]
    if not culprits:
        culprits = _suspects(alive, Counters(ranks))
        if len(_hosts(culprits)) > 1:
            return []
    everyone = len(culprits) == len(ranks) and sum(rank.size for rank in ranks) > 1
    if everyone or is_most(len(_hosts(culprits)), len(_hosts(ranks))):
        return []
    return culprits


def _suspects(ranks: Sequence[RankState], counters: Counters) -> list[RankState]:
    """Every rank that may be the cause, by the best evidence that there is."""
    unexcused = [rank for rank in ranks if not counters.excuses(rank)]
    if any(rank.stale for rank in unexcused):
        return _suspects_beside_gil_holders(ranks, unexcused, counters)
    if behind := [rank for rank in unexcused if counters.is_behind(rank)]:
        return behind
    if queued := _kept_by_their_devices(ranks):
        return queued
    if not any(rank.waiting for rank in ranks):
        return []
    # Sends and receives are left. NCCL does not count them, and gloo does, so a stage may be ahead for good.
    free = [rank for rank in ranks if not rank.may_wait]
    return [rank for rank in free if not (rank.blocker and counters.is_ahead(rank))]


def _kept_by_their_devices(ranks: Sequence[RankState]) -> list[RankState]:
    """Those whose device does not get to a collective that other devices have started: a hung kernel."""
    if not any(rank.device in ("running", "untimed") for rank in ranks):
        return []
    return [rank for rank in ranks if rank.device == "queued"]


def _suspects_beside_gil_holders(
    ranks: Sequence[RankState], unexcused: Sequence[RankState], counters: Counters
) -> list[RankState]:
    """A rank that holds the GIL reports no more, so it seems behind both as the cause and as a victim.

    It is taken for the cause only if no other rank can be.
    """
    holders = [rank for rank in unexcused if rank.stale]
    others = [rank for rank in unexcused if not rank.stale]
    blocked = _groups_blocked_by(holders, ranks, counters)
    behind = [rank for rank in others if counters.is_behind(rank) and blocked.keys().isdisjoint(rank.groups)]
    if any(rank.device == "unseen" for rank in behind):  # a host runs only so far ahead of a blocked device
        return holders + behind
    if cause := behind or _kept_by_their_devices(ranks):
        return cause
    # Peers on several hosts that stand level are victims. Those of a single host could as well be the cause.
    rivals = [rank for peers in (others, *blocked.values()) if len(_hosts(peers)) == 1 for rank in peers]
    rivals += [rank for rank in ranks if rank.device == "queued"]
    return holders + rivals if _hosts(rivals) - _hosts(holders) else holders


def _groups_blocked_by(
    holders: Sequence[RankState], ranks: Sequence[RankState], counters: Counters
) -> dict[str, list[RankState]]:
    """The groups whose other members may all be waiting for one of `holders` without showing it."""
    theirs = {group for rank in holders for group in rank.groups}
    members = defaultdict(list)
    for rank in ranks:
        for group in () if rank.stale else theirs.intersection(rank.groups):
            members[group].append(rank)
    return {group: peers for group, peers in members.items() if not any(map(counters.excuses, peers))}


class Stragglers:
    """Finds a host that the others keep waiting for, while training goes on."""

    def __init__(self) -> None:
        self._since = 0.0
        self._looks = 0
        self._waited: dict[str, float] = {}
        self._last_slow: set[str] = set()
        self._named: set[str] = set()

    def observe(self, now: float, waited: Mapping[str, float]) -> dict[str, str]:
        """Take each host's share of time in collectives. Returns newly found hosts, with the reason."""
        self._looks += 1
        for host, share in waited.items():
            self._waited[host] = self._waited.get(host, 0) + share
        if now - self._since < STRAGGLER_WINDOW or self._looks < STRAGGLER_WINDOW / 2:
            return {}
        shares = {host: total / self._looks for host, total in self._waited.items()}
        usual = statistics.median_high(shares.values()) if shares else 0
        slow = {host for host, share in shares.items() if share < min(usual - STRAGGLER_LEAD, usual / 2)}
        found = (slow & self._last_slow) - self._named
        self._since, self._looks, self._waited, self._last_slow = now, 0, {}, slow
        self._named |= found
        return {
            host: f"The other hosts wait {usual:.0%} of the time, and {host} only {shares[host]:.0%}."
            for host in sorted(found)
        }

"""Whom the other ranks are waiting for."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from campaign.base.diagnosis import is_most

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


def holding_up(ranks: Sequence[RankState]) -> list[RankState]:
    """The ranks behind a hang; none if the evidence is not clear.

    Stale ranks come first, then those that are behind in one group and not waiting in another.
    The lowest counter alone could name a victim.
    """
    alive = [rank for rank in ranks if not rank.gone]
    front: dict[str, int] = {}
    for rank in ranks:
        for group, count in rank.groups.items():
            if count > front.get(group, -1):
                front[group] = count
    free = [rank for rank in alive if not rank.waiting]
    behind = [
        rank for rank in free if any(count < front.get(group, 0) for group, count in rank.groups.items())
    ]
    awaited = free if any(rank.waiting for rank in alive) else []
    culprits = [rank for rank in alive if rank.stale] or behind or awaited
    hosts = {rank.host for rank in ranks}
    everyone = len(culprits) == len(ranks) and sum(rank.size for rank in ranks) > 1
    if everyone or is_most(len({rank.host for rank in culprits}), len(hosts)):
        return []
    return culprits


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

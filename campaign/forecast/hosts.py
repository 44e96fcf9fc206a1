"""The hosts that a simulated scheduler hands out, some of which fail more often, and their strikes."""

import itertools
import random
from collections.abc import Collection, Sequence

from campaign.policy.hosts import faded
from campaign.policy.node_pool import NodePool
from campaign.policy.recovery import Decision
from campaign.spec.stage import Stage

FORGOTTEN = 0.01  # suspicion that is no longer worth tracking


def host_name(number: int) -> str:
    """Hosts are numbered in the order in which they are handed out."""
    return f"n{number}"


def host_number(name: str) -> int:
    return int(name[1:])


class SimulatedHosts:
    """Stands in for the scheduler and the journal. The jobs' own `NodePool` picks the hosts that train."""

    def __init__(self, stage: Stage, lemon_share: float, seed: str) -> None:
        self.pool = NodePool(())
        self.suspicion: dict[str, float] = {}
        self.exclusions = 0
        self._stage, self._lemon_share = stage, lemon_share
        self._chance = random.Random(f"{seed} hosts")
        self._numbers = itertools.count()
        self._excluded: set[str] = set()  # in this job
        self._lemons: list[str] = []

    @property
    def active_lemons(self) -> list[str]:
        return [host for host in self._lemons if host not in self.pool.spares]

    def allocate(self) -> None:
        """A new job gets the last one's hosts, and new ones for those that were excluded."""
        hosts = list(itertools.filterfalse(self._excluded.__contains__, self.pool.hosts))
        while len(hosts) < self._stage.nodes + self._stage.spares:
            hosts.append(host_name(next(self._numbers)))
            if self._chance.random() < self._lemon_share:
                self._lemons.append(hosts[-1])
        self.pool, self._excluded = NodePool(hosts), set()
        self.pool.choose(self._stage.nodes, self.suspicion)

    def age_strikes(self, seconds: float, blamed: Collection[str]) -> None:
        """Strikes fade with healthy running."""
        share, not_aged = faded(1, seconds), {*self.pool.spares, *blamed}
        self.suspicion = {
            host: score if host in not_aged else score * share
            for host, score in self.suspicion.items()
            if score > FORGOTTEN
        }

    def strike(self, hosts: Sequence[str], weight: float) -> None:
        for host in hosts:
            self.suspicion[host] = self.suspicion.get(host, 0) + weight

    def apply(self, decision: Decision) -> None:
        self.strike(decision.strike, 1)
        for host in decision.exclude:
            self._excluded.add(host)
            self.suspicion.pop(host, None)
        self._lemons = [host for host in self._lemons if host not in decision.exclude]
        self.exclusions += len(decision.exclude)
        if decision.exclude or decision.bench:
            self.pool.bench(decision.bench)
            self.pool.choose(self._stage.nodes, self.suspicion, self._excluded)

"""Which of an allocation's hosts train, and which are spares. Jobs and the forecast both use it."""

import itertools
from collections.abc import Collection, Mapping, Sequence


class NodePool:
    """Hosts that trained last time stay, unless they are benched. The least suspect spares fill the gaps."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self.hosts = tuple(hosts)
        self.active: tuple[str, ...] = ()  # in the allocation's order
        self.spares: tuple[str, ...] = ()  # most trusted first
        self._places = dict(zip(self.hosts, itertools.count()))
        self._idle: set[str] = set()  # spares, and those that were left out
        self._benched: set[str] = set()

    def bench(self, hosts: Collection[str]) -> None:
        """Make these the last to be chosen next time."""
        self._benched = set(hosts)

    def choose(self, wanted: int, suspicion: Mapping[str, float], left_out: Collection[str] = ()) -> None:
        """Set `active` to up to `wanted` hosts, and `spares` to the other usable ones."""
        out = {host for host in left_out if host in self._places}
        spare_count = max(0, len(self.hosts) - len(out) - wanted)
        # Only these can end up as spares, and thousands of hosts are slow to sort.
        last = self.hosts[len(self.hosts) - spare_count - len(out) :]
        candidates = ({*self._benched, *self._idle, *suspicion, *last} & self._places.keys()) - out

        def unfitness(host: str) -> tuple[bool, bool, float, int]:
            return host in self._benched, host in self._idle, suspicion.get(host, 0), self._places[host]

        spares = sorted(candidates, key=unfitness)[len(candidates) - spare_count :]
        self.spares = tuple(sorted(spares, key=lambda host: suspicion.get(host, 0)))
        idle = out.union(spares)
        if idle != self._idle or not self.active:
            self.active = tuple(itertools.filterfalse(idle.__contains__, self.hosts))
        self._idle, self._benched = idle, set()

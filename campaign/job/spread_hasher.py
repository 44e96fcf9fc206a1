"""Spreads the hashing of large files over a job's nodes, so that the head never reads a large checkpoint."""

import heapq
import logging
from collections.abc import Sequence

from campaign.artifacts.checksums import LOCAL_HASHER, FilePart
from campaign.supervisor.agent_pool import AgentPool

SMALLEST_SPREAD = 128 << 20  # bytes in all; less is read here sooner than a node starts to
SMALLEST_PART = 32 << 20
MOST_NODES = 512
MOST_PARTS_A_REQUEST = 2000
ROUNDS = 2  # of asking other nodes for what one has not hashed
SLOWEST_BYTES_PER_SECOND = 10 << 20

log = logging.getLogger(__name__)


def share_out(parts: Sequence[FilePart], hosts: Sequence[str]) -> dict[str, list[FilePart]]:
    """Give each part, the largest first, to the host that has the least so far."""
    shares: dict[str, list[FilePart]] = {}
    loads = [(0, place, host) for place, host in enumerate(hosts)]
    for part in sorted(parts, key=lambda part: -part.length):
        load, place, host = loads[0]
        heapq.heapreplace(loads, (load + part.length + 1, place, host))
        shares.setdefault(host, []).append(part)
    return shares


class SpreadHasher:
    """A `Hasher` over the agents of `hosts`. What they do not hash, as in a job of one node, is read here."""

    def __init__(self, agents: AgentPool) -> None:
        self.hosts: Sequence[str] = ()
        self._agents = agents
        self._calls = 0

    def _readers(self, total: int) -> list[str]:
        if total < SMALLEST_SPREAD:
            return []
        agents, head = self._agents, self._agents.machine.hosts[0]
        heard = agents.connected().difference(agents.silent(self.hosts, 3 * agents.beat), [head])
        return [host for host in self.hosts if host in heard][: min(MOST_NODES, total // SMALLEST_PART)]

    def part_size(self, total: int) -> int | None:
        """Half of a node's fair share, so that the shares come out nearly even."""
        count = len(self._readers(total))
        return max(SMALLEST_PART, -(-total // (2 * count))) if count > 1 else None

    def hash_parts(self, parts: Sequence[FilePart]) -> list[str]:
        hosts, hashes = self._readers(sum(part.length for part in parts)), dict[FilePart, str]()
        # A second reading of the same files falls to other nodes, so that one bad node condemns nothing.
        self._calls += 1
        turn = self._calls % len(hosts) if hosts else 0
        hosts = hosts[turn:] + hosts[:turn]
        for _ in range(ROUNDS):
            if hosts and (left := [part for part in parts if part not in hashes]):
                hosts = self._ask(share_out(left, hosts), hashes)
        left = [part for part in parts if part not in hashes]
        hashes |= zip(left, LOCAL_HASHER.hash_parts(left), strict=True)
        return [hashes[part] for part in parts]

    def _ask(self, shares: dict[str, list[FilePart]], hashes: dict[FilePart, str]) -> list[str]:
        """Add what the hosts answer to `hashes`. Returns the hosts that hashed all of their share."""
        failed: set[str] = set()
        for first in range(0, max(map(len, shares.values())), MOST_PARTS_A_REQUEST):
            batches = {host: share[first : first + MOST_PARTS_A_REQUEST] for host, share in shares.items()}
            batches = {host: batch for host, batch in batches.items() if batch and host not in failed}
            largest = max((sum(part.length for part in batch) for batch in batches.values()), default=0)
            answers = self._agents.hash_parts(batches, timeout=120 + largest / SLOWEST_BYTES_PER_SECOND)
            for host, batch in batches.items():
                if answer := answers.get(host):
                    hashes.update(zip(batch, answer, strict=True))
                else:
                    log.debug("%s has not hashed its share.", host)
                    failed.add(host)
        return [host for host in shares if host not in failed]

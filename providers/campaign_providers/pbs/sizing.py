"""How many nodes a PBS job asks for.

PBS cannot exclude a host, so a job asks for extra nodes and leaves out the excluded ones that turn up. Extra
nodes are charged for, and a job that is larger than the hosts in service waits until more come back.
"""

import math
from collections.abc import Iterator

from campaign_providers.jobs import JobRequest
from campaign_providers.nodes import short_name
from campaign_providers.pbs.machine import HostCount

SHORTFALL_RISK = 0.01  # that a job finds too few usable nodes, and has waited in the queue for nothing


def best_size(request: JobRequest, hosts: HostCount | None) -> int:
    """With no count of the hosts, every excluded one may turn up."""
    excluded = set(map(short_name, request.exclude))
    if hosts is None:
        size = request.nodes + len(excluded)
    else:
        fewest = request.fewest_nodes or request.nodes
        if hosts.in_service < fewest and hosts.is_in_maintenance:
            hosts = HostCount(hosts.total, hosts.out_of_service & excluded)  # the rest will be back
        excluded -= hosts.out_of_service
        likely = len(excluded.intersection(map(short_name, request.likely_hosts)))
        extra = max(likely, _extra_nodes(request.nodes, fewest, len(excluded), hosts.in_service))
        alive = hosts.in_service - len(excluded.intersection(map(short_name, request.lost_hosts)))
        size = max(fewest, min(request.nodes + extra, alive))
    return min(size, max(request.nodes, request.max_nodes or size))


def sizes_to_try(request: JobRequest, hosts: HostCount | None) -> Iterator[int]:
    """The best size, and then ever closer to the request's own, in case the queue does not take it."""
    difference = best_size(request, hosts) - request.nodes
    while difference:
        yield request.nodes + difference
        difference = math.trunc(difference / 2)
    yield request.nodes


def _extra_nodes(nodes: int, fewest: int, excluded: int, in_service: int) -> int:
    """As many as turn up on average, and more until the job is all but sure to keep `fewest`."""
    if nodes + excluded >= in_service:
        return excluded
    extra = math.ceil(excluded * nodes / (in_service - excluded))
    while _chance_of_more(nodes + extra - fewest, nodes + extra, excluded, in_service) > SHORTFALL_RISK:
        extra += 1
    return min(extra, excluded)


def _chance_of_more(most: int, size: int, excluded: int, in_service: int) -> float:
    """That more than `most` excluded hosts are among `size` that are drawn at random."""
    counts = range(max(most + 1, excluded - (in_service - size)), min(size, excluded) + 1)
    ways = (_log_ways(size, k) + _log_ways(in_service - size, excluded - k) for k in counts)
    return sum(math.exp(each - _log_ways(in_service, excluded)) for each in ways)


def _log_ways(n: int, k: int) -> float:
    """The logarithm of n choose k."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

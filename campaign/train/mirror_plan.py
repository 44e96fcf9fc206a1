"""Decides who keeps whose copy of a snapshot, and which one is loaded from whom."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from campaign.node.snapshot_keeper import PartLabel
from campaign.node.trainer.protocol import MirrorSettings


class Partners(NamedTuple):
    """The rank that keeps this one's copy, and the one whose copy this one keeps."""

    target: int
    source: int


class Fetch(NamedTuple):
    """What one rank does so that all get their parts of a snapshot."""

    sends: list[PartLabel]  # each to the rank that it names
    own: PartLabel | None = None  # None if it has its part already
    source: int | None = None  # who sends it; None if its own node holds it


def _ranks_by_host(hosts: Sequence[str]) -> dict[str, list[int]]:
    found = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        found[host].append(rank)
    return found


def choose_partners(hosts: Sequence[str]) -> list[Partners | None]:
    """Given each rank's host. Half the job away, a partner seldom shares a blade or a switch with it."""
    nodes = list(_ranks_by_host(hosts).values())
    order = [rank for ranks in nodes for rank in ranks]
    if len(nodes) < 2:
        return [None] * len(order)
    is_even = len(set(map(len, nodes))) == 1  # then a node's copies all go to one other node
    shift = len(nodes) // 2 * len(nodes[0]) if is_even else len(order) // 2
    found = {
        rank: Partners(order[(place + shift) % len(order)], order[place - shift])
        for place, rank in enumerate(order)
    }
    return [found[rank] for rank in range(len(order))]


def choose_snapshot(
    held: Mapping[str, Sequence[PartLabel]], owner: str, ranks: int, settings: MirrorSettings
) -> tuple[int, int] | str:
    """The newest snapshot that the job allows and that the hosts hold whole, or why there is none."""
    parts = collections.defaultdict(list)
    for labels in held.values():
        for label in labels:
            if label.owner == owner and label.attempt >= settings["since"]:
                parts[label.snapshot].append(label)
    flaws = []
    for snapshot in sorted(parts, reverse=True):
        if not (flaw := _flaw(parts[snapshot], ranks, settings["checkpoint"])):
            return snapshot
        flaws.append(f"the snapshot of step {snapshot[1]} {flaw}")
    return flaws[0] if flaws else "the nodes hold no snapshot"


def _flaw(parts: Sequence[PartLabel], ranks: int, checkpoint: int) -> str | None:
    first = parts[0]
    if first.ranks != ranks:
        return f"is of {first.ranks} ranks, not {ranks}"
    if first.step <= checkpoint:
        return "is no newer than the checkpoint"
    if first.checkpoint != checkpoint:
        return f"follows the checkpoint of step {first.checkpoint}, which the job has not chosen"
    if missing := set(range(ranks)).difference(part.rank for part in parts):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        return f"lacks an intact part for rank {min(missing)}{more}"
    return None


def plan_fetches(
    snapshot: tuple[int, int], held: Mapping[str, Sequence[PartLabel]], hosts: Sequence[str], wanted: set[int]
) -> tuple[list[Fetch], dict[int, tuple[str, PartLabel]]]:
    """For each rank what it does, and for each `wanted` one which host's copy it gets.

    A rank takes its own node's copy if there is one. A node's ranks share out the sending.
    """
    copies = collections.defaultdict(list)
    for host, labels in held.items():
        for label in labels:
            if label.snapshot == snapshot:
                copies[label.rank].append((host, label))
    ranks_on, fetches, chosen = _ranks_by_host(hosts), [Fetch([]) for _ in hosts], {}
    for rank in sorted(wanted):
        here = (copy for copy in copies[rank] if copy[0] == hosts[rank])
        host, label = chosen[rank] = next(here, copies[rank][0])
        source = None
        if host != hosts[rank]:
            source = min(ranks_on[host], key=lambda sender: len(fetches[sender].sends))
            fetches[source].sends.append(label)
        fetches[rank] = fetches[rank]._replace(own=label, source=source)
    return fetches, chosen

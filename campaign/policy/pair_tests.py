"""Which nodes to test together, and what the results say about each.

A pair runs an all-reduce, and each of its nodes a matrix product. The first round pairs all nodes. The second
pairs each member of a failed or slow pair with a node that proved good, and that usually decides. A node
that is still in doubt, as when both of a pair are bad, gets a third.

A node is bad if it never passed, and two results single it out. A product speaks of one node. An all-reduce
speaks of a node only if its partners have passed elsewhere. As in `mass_failure.py`, when many nodes are bad
together none is blamed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from campaign.base.diagnosis import is_most
from campaign.base.text import format_rate
from campaign.policy.mass_failure import MOST_EXCLUDED_AT_ONCE

MOST_ROUNDS = 3
SLOW_SHARE = 0.5  # of the usual speed, below which a node or a pair is slow

Pair = tuple[str, ...]  # of three hosts, for the last of an odd number


@dataclass(frozen=True)
class PairResult:
    """One pair's test. A speed that is left out is not judged."""

    hosts: Pair
    failure: str | None = None  # why it did not finish
    bandwidth: float | None = None  # bytes a second
    flops: Mapping[str, float] = field(default_factory=dict)  # of each host's slowest device
    wrong: Mapping[str, str] = field(default_factory=dict)  # the devices of each host whose product was wrong
    shares_failure: bool = False  # all the pairs of its launch failed, which one node can bring about


Rounds = Sequence[Sequence[PairResult]]


class PairFinding(NamedTuple):
    """What one result holds against one host."""

    kind: Literal["failed", "wrong", "slow"]
    why: str  # a clause, such as "its matrix product was wrong on cuda:3"
    partners: Pair = ()  # that may be the cause instead
    speed: float = 0  # as a share of the usual one


@dataclass(frozen=True)
class PairVerdict:
    """Each host that did not simply pass, with the reason."""

    broken: Mapping[str, str]
    slow: Mapping[str, str]  # slowest first
    doubted: Mapping[str, str]  # it never passed, but nothing singles it out
    wrong_once: Mapping[str, str]  # its product was wrong, and then right


def usual_speed(speeds: Sequence[float], confirmed: bool = False) -> float:
    """The upper quartile, since slow nodes may be in most results. If `confirmed`, two results reach it."""
    place = math.ceil(0.75 * len(speeds)) - 1
    if confirmed:
        place = min(place, len(speeds) - 2)
    return sorted(speeds)[place] if place >= 0 else 0


class _PairEvidence:
    """The results so far, by host."""

    def __init__(self, rounds: Rounds, confirmed: bool) -> None:
        results = [result for results in rounds for result in results]
        self._bandwidth = usual_speed([each.bandwidth for each in results if each.bandwidth], confirmed)
        self._flops = usual_speed([max(each.flops.values()) for each in results if each.flops], confirmed)
        self.good: dict[str, None] = {}  # those that have passed, in order
        self.met: defaultdict[str, set[str]] = defaultdict(set)
        self.findings: defaultdict[str, list[PairFinding]] = defaultdict(list)
        self._telling: defaultdict[str, list[PairFinding]] = defaultdict(list)
        # What fails after the last pass may be an outage of the whole network or file system.
        since_a_pass: list[tuple[str, PairFinding]] = []
        for results_of_round in rounds:
            some_passed = False
            for result in results_of_round:
                for host in result.hosts:
                    self.met[host].update(result.hosts)
                    if finding := self._finding(result, host):
                        self.findings[host].append(finding)
                        since_a_pass += [] if result.shares_failure else [(host, finding)]
                    else:
                        self.good[host], some_passed = None, True
            while some_passed and since_a_pass:
                host, finding = since_a_pass.pop()
                self._telling[host].append(finding)

    def _finding(self, result: PairResult, host: str) -> PairFinding | None:
        partners = tuple(other for other in result.hosts if other != host)
        named = " and ".join(partners)
        if host in result.wrong:
            return PairFinding("wrong", f"its matrix product was wrong on {result.wrong[host]}")
        if result.failure is not None:
            return PairFinding("failed", f"with {named}, {result.failure}", partners)
        if (flops := result.flops.get(host, math.inf)) < SLOW_SHARE * self._flops:
            why = f"its matrix product ran at {_against(flops, self._flops, 'FLOP')}"
            return PairFinding("slow", why, (), flops / self._flops)
        if (bandwidth := result.bandwidth or math.inf) < SLOW_SHARE * self._bandwidth:
            why = f"with {named}, the all-reduce ran at {_against(bandwidth, self._bandwidth, 'B')}"
            return PairFinding("slow", why, partners, bandwidth / self._bandwidth)
        return None

    def against(self, host: str) -> list[PairFinding]:
        """The findings that single the host out."""
        return [each for each in self._telling[host] if all(other in self.good for other in each.partners)]

    def is_bad(self, host: str) -> bool:
        """Two findings with a partner in common may both be that partner's, whose fault comes and goes."""
        findings = itertools.combinations(() if host in self.good else self.against(host), 2)
        return any(set(one.partners).isdisjoint(other.partners) for one, other in findings)


def _against(speed: float, usual: float, unit: str) -> str:
    return f"{format_rate(speed, unit)} where others reach {format_rate(usual, unit)}"


def next_pairs(hosts: Sequence[str], rounds: Rounds) -> list[Pair]:
    """The pairs to test at once after `rounds`. None are left when more tests would tell no more."""
    if len(hosts) < 2:
        return []
    if len(hosts) == 3:
        return _pairs_of_three(hosts, rounds)
    if not rounds:
        last = len(hosts) - 2 - len(hosts) % 2
        return [*(tuple(hosts[first : first + 2]) for first in range(0, last, 2)), tuple(hosts[last:])]
    evidence = _PairEvidence(rounds, confirmed=False)
    in_doubt = [host for host in hosts if host not in evidence.good and not evidence.is_bad(host)]
    if len(rounds) >= MOST_ROUNDS or not in_doubt or not evidence.good:
        return []
    free, pairs = list(evidence.good), list[Pair]()
    for host in sorted(in_doubt, key=lambda host: len(evidence.findings[host]))[: len(free)]:
        partner = next((other for other in free if other not in evidence.met[host]), free[0])
        free.remove(partner)
        pairs.append((host, partner))
    # Two good nodes show that the network and the file system still work.
    return [*pairs, tuple(free[:2])] if len(free) >= 2 else pairs


def _pairs_of_three(hosts: Sequence[str], rounds: Rounds) -> list[Pair]:
    """One pair at a time, so that there is something to compare. A doubt has the good pair tested again."""
    if len(rounds) < 3:
        return [tuple(host for host in hosts if host != hosts[2 - len(rounds)])]
    good = _PairEvidence(rounds, confirmed=False).good
    return [tuple(good)] if len(rounds) == 3 and len(good) == 2 else []


def judge_pairs(hosts: Sequence[str], rounds: Rounds) -> PairVerdict:
    evidence = _PairEvidence(rounds, confirmed=True)
    bad = {host: evidence.against(host) for host in hosts if evidence.is_bad(host)}
    broken = [host for host, findings in bad.items() if sum(each.kind != "slow" for each in findings) >= 2]
    slow = sorted(bad.keys() - broken, key=lambda host: (max(each.speed for each in bad[host]), host))
    wrong_once = [
        host for host in evidence.good if any(each.kind == "wrong" for each in evidence.findings[host])
    ]

    def unless_many(found: Sequence[str]) -> dict[str, str]:
        if len(found) > MOST_EXCLUDED_AT_ONCE or is_most(len(found), len(hosts)):
            return {}
        return {host: _reasons(bad.get(host) or evidence.findings[host]) for host in found}

    blamed = unless_many(broken) | unless_many(slow)
    return PairVerdict(
        broken=unless_many(broken),
        slow=unless_many(slow),
        doubted={
            host: evidence.findings[host][-1].why
            for host in hosts
            if host not in evidence.good and host not in blamed and evidence.findings[host]
        },
        wrong_once=unless_many(wrong_once),
    )


def _reasons(findings: Sequence[PairFinding]) -> str:
    return "; ".join(dict.fromkeys(finding.why for finding in findings))

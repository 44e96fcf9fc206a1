"""Failures from a trace, scaled to a job of any size.

The machine is cut into groups of as many hosts as the trace watched. Each group replays the whole trace in a
loop, from a random moment and with the trace's nodes dealt out at random. So bursts stay within a group,
and a node that failed again and again is one host, whose faults end when it is excluded.
"""

import bisect
import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence

from campaign.forecast.assumptions import Assumptions
from campaign.forecast.failures import Failure
from campaign.forecast.hosts import host_name, host_number
from campaign.forecast.trace import Trace

TOGETHER_SECONDS = 60  # faults of one group within this of the first are one failure


class _Group:
    def __init__(self, trace: Trace, number: int, failing: int, seed: str) -> None:
        chance = random.Random(f"{seed} trace {number}")
        self._faults, self._period = trace.faults, trace.period
        self._offset = chance.random() * trace.period
        self._hosts = [
            host_name(number * trace.nodes + n) for n in chance.sample(range(trace.nodes), failing)
        ]

    def _time(self, index: int) -> float:
        loops, place = divmod(index, len(self._faults))
        return loops * self._period + self._faults[place].time - self._offset

    def faults(self, after: float, until: float, active: Collection[str]) -> Iterator[tuple[float, str]]:
        indices = range((int(after / self._period) + 3) * len(self._faults))
        for index in itertools.count(bisect.bisect_right(indices, after, key=self._time)):
            if (time := self._time(index)) > until:
                return
            if (host := self._hosts[self._faults[index % len(self._faults)].node]) in active:
                yield time, host


class TraceReplay:
    """A `FailureSource` whose times and hosts are the trace's. Their kinds are drawn from the mix."""

    def __init__(self, given: Assumptions, trace: Trace, walltime: float, seed: str) -> None:
        self.clock = 0.0
        self._given, self._trace, self._walltime, self._seed = given, trace, walltime, seed
        self._failing = 1 + max(fault.node for fault in trace.faults)
        self._chance = random.Random(f"{seed} kinds")
        self._groups: list[tuple[_Group, float]] = []  # each with the time until which its faults are spent
        self._next: tuple[float, int] | None = None  # when, and in which group

    def peek(self, active: Sequence[str], lemons: Sequence[str]) -> Failure:
        while len(self._groups) * self._trace.nodes <= host_number(active[-1]):
            self._groups.append((_Group(self._trace, len(self._groups), self._failing, self._seed), 0))
        training, until, self._next = set(active), self.clock + self._walltime, None
        for number, (group, spent) in enumerate(self._groups):
            if fault := next(group.faults(max(spent, self.clock), until, training), None):
                until, self._next = fault[0], (fault[0], number)
        kind = self._given.draw_kind(self._chance)
        if self._next is None:
            return Failure(math.inf, kind, ())
        group, spent = self._groups[self._next[1]]
        together = group.faults(max(spent, self.clock), until + TOGETHER_SECONDS, training)
        return Failure(until - self.clock, kind, tuple(dict.fromkeys(host for _, host in together)))

    def advance(self, seconds: float) -> None:
        if self._next and seconds >= self._next[0] - self.clock:
            time, number = self._next
            self._groups[number] = self._groups[number][0], time + TOGETHER_SECONDS
        self.clock += seconds

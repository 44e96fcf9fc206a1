"""When the machine fails, and how. Its clock runs only while an attempt does."""

import heapq
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from campaign.forecast.assumptions import Assumptions, FailureKind


class Failure(NamedTuple):
    after: float  # seconds into the attempt
    kind: FailureKind
    hosts: tuple[str, ...]


class FailureSource:
    """Draws the time, kind and host of each failure. A lemon is a node that fails far more often.

    Healthy nodes draw from a stream of their own, so that one seed gives every policy the same failures.
    """

    def __init__(self, given: Assumptions, nodes: int, seed: str) -> None:
        self.clock = 0.0
        self._given = given
        self._chance, self._lemon_chance = random.Random(f"{seed} sound"), random.Random(f"{seed} lemons")
        self._rate = nodes / given.node_mtbf / (1 + given.burst_chance * given.burst_size)
        self._drawn_until = 0.0
        self._coming: list[tuple[float, float, FailureKind]] = []  # when, where in the job, what

    def peek(self, active: Sequence[str], lemons: Sequence[str]) -> Failure:
        """The failure that ends an attempt on these hosts, unless something else does first."""
        while not self._coming or self._drawn_until < self._coming[0][0]:
            self._draw()
        time, place, kind = self._coming[0]
        chance, rate = self._lemon_chance, len(lemons) * self._given.lemon_factor / self._given.node_mtbf
        sooner = chance.expovariate(rate) if rate else math.inf
        if sooner < time - self.clock:
            return Failure(sooner, self._given.draw_kind(chance), (chance.choice(lemons),))
        return Failure(max(0, time - self.clock), kind, (active[int(place * len(active))],))

    def advance(self, seconds: float) -> None:
        """An attempt has run this long; a failure that it reached is spent."""
        if self._coming and seconds >= self._coming[0][0] - self.clock:
            heapq.heappop(self._coming)
        self.clock += seconds

    def _draw(self) -> None:
        given, chance = self._given, self._chance
        time = self._drawn_until = self._drawn_until + chance.expovariate(self._rate)
        if given.drift and chance.random() >= given.drift(time):
            return
        is_burst = chance.random() < given.burst_chance
        for _ in range(1 + given.burst_size if is_burst else 1):
            heapq.heappush(self._coming, (time, chance.random(), given.draw_kind(chance)))
            time += chance.expovariate(1 / given.burst_gap)

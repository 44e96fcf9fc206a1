"""A simulated chain's hosts: which are lemons, which train, and what is held against them."""

import itertools
import random
from collections.abc import Collection, Sequence

from campaign.policy.hosts import STRIKE_HALF_LIFE, split_hosts
from campaign.policy.recovery import Decision
from campaign.spec.stage import Stage

FORGOTTEN = 0.01  # suspicion that is no longer worth tracking


class HostPool:
    """Keeps as running totals what `judge_hosts` works out from the whole journal."""

    def __init__(self, stage: Stage, lemon_share: float, seed: str) -> None:
        self.active: tuple[str, ...] = ()
        self.spares: tuple[str, ...] = ()
        self.suspicion: dict[str, float] = {}
        self.excluded = 0
        self._stage, self._lemon_share = stage, lemon_share
        self._chance = random.Random(f"{seed} hosts")
        self._numbers = itertools.count()
        self._hosts: list[str] = []  # of this job, without the excluded
        self._lemons: list[str] = []

    @property
    def head(self) -> str:
        return self._hosts[0]

    @property
    def active_lemons(self) -> list[str]:
        return [host for host in self._lemons if host not in self.spares]

    def allocate(self) -> None:
        """A new job gets the last one's hosts, and new ones for those that were excluded."""
        while len(self._hosts) < self._stage.nodes + self._stage.spares:
            self._hosts.append(f"n{next(self._numbers)}")
            if self._chance.random() < self._lemon_share:
                self._lemons.append(self._hosts[-1])
        # Unsuspected hosts at the front are sure to train, and thousands are slow to sort.
        doubted = 2 * self._stage.spares + len(self.suspicion)
        front = self._hosts[: max(0, len(self._hosts) - doubted)]
        sure = [host for host in front if host not in self.suspicion]
        self._fill(sure, [*filter(self.suspicion.__contains__, front), *self._hosts[len(front) :]])

    def serve(self, seconds: float, blamed: Collection[str]) -> None:
        """Strikes fade with healthy running."""
        fading, resting = 0.5 ** (seconds / STRIKE_HALF_LIFE), {*self.spares, *blamed}
        self.suspicion = {
            host: score if host in resting else score * fading
            for host, score in self.suspicion.items()
            if score > FORGOTTEN
        }

    def accuse(self, hosts: Sequence[str], weight: float) -> None:
        for host in hosts:
            self.suspicion[host] = self.suspicion.get(host, 0) + weight

    def apply(self, decision: Decision) -> None:
        self.accuse(decision.strike, 1)
        if not decision.exclude and not decision.bench:
            return
        staying = list(self.active)
        for host in dict.fromkeys((*decision.exclude, *decision.bench)):
            staying.remove(host)
        for host in decision.exclude:
            self._hosts.remove(host)
            self.suspicion.pop(host, None)
        self._lemons = [host for host in self._lemons if host not in decision.exclude]
        self.excluded += len(decision.exclude)
        free = [host for host in (*self.spares, *decision.bench) if host not in decision.exclude]
        self._fill(staying, free, decision.bench)

    def _fill(self, sure: list[str], others: list[str], benched: Collection[str] = ()) -> None:
        chosen, self.spares = split_hosts(others, self._stage.nodes - len(sure), self.suspicion, (), benched)
        self.active = (*sure, *chosen)

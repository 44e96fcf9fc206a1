"""Spreads the hashing of large files over a job's nodes, so that no single one reads a whole checkpoint."""

from collections.abc import Sequence

from campaign.artifacts.checksums import LocalHasher
from campaign.supervisor.agent_pool import AgentPool


class SpreadHasher(LocalHasher):
    def __init__(self, agents: AgentPool) -> None:
        self.hosts: Sequence[str] = ()

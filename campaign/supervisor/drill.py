"""Injects the next fault of a stage's drill once training reaches its step."""

from collections.abc import Callable

from campaign.logs.progress import Reading
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec
from campaign.supervisor.launch_plan import LaunchPlan


class FaultInjector:
    """Strikes once in an attempt: the node that the fault names, or else the last one not yet struck."""

    def __init__(
        self, spec: AttemptSpec, plan: LaunchPlan, agents: AgentPool, record: Callable[[int, str], None]
    ) -> None:
        self._next = min(spec.faults, key=lambda entry: entry[1].step, default=None)
        self._struck, self._plan, self._agents, self._record = spec.drilled, plan, agents, record

    def take_reading(self, reading: Reading) -> None:
        if self._next is None or (reading.step or 0) < self._next[1].step:
            return
        (index, fault), self._next = self._next, None
        hosts = self._plan.hosts
        fresh = [host for host in hosts if host not in self._struck] or hosts
        host = fresh[-1] if fault.node is None else hosts[fault.node % len(hosts)]
        self._agents.tell([host], {"do": "drill", "mark": self._plan.attempt_id, "fault": fault.fault})
        self._record(index, host)

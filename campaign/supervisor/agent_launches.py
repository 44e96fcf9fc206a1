"""The launcher processes under which a job's agents run."""

import math
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.supervisor.launching import LauncherProcesses, Machine, node_command

# Up to this many hosts each get their own launch, so that one dead node takes no other agent along.
MOST_LAUNCHES = 64


class AgentLaunches:
    """Starts agents on groups of hosts, and remembers which launch serves which."""

    def __init__(self, machine: Machine, agents_file: Path, news: threading.Event) -> None:
        self.extra_args = machine.launcher_args  # for the launches to come
        self._machine, self._file, self._news = machine, agents_file, news
        self._launches: list[tuple[Sequence[str], LauncherProcesses]] = []
        self._latest: dict[str, LauncherProcesses] = {}  # of each host

    def start(self, hosts: Sequence[str]) -> None:
        """Spares get launches of their own, if the death of one would end the agents of working nodes."""
        spares = frozenset(() if self._machine.launcher.survives_node_loss else self._machine.spares)
        for is_spare in (False, True):
            alike = [host for host in hosts if (host in spares) == is_spare]
            size = max(1, math.ceil(len(alike) / MOST_LAUNCHES))
            for first in range(0, len(alike), size):
                self.start_group(alike[first : first + size])

    def start_group(self, hosts: Sequence[str]) -> None:
        machine, folder = self._machine, self._file.parent
        hostfile = folder / f"agents-{len(self._launches) + 1}.hosts"
        placement = replace(machine.place(hosts, 1, hostfile), helper=True, extra_args=self.extra_args)
        argv = node_command("agent", str(self._file), ",".join(hosts))
        launches = machine.launcher.launches(placement, argv, machine.env)
        with open(folder / "agents.log", "ab") as output:
            processes = LauncherProcesses(launches, output.fileno(), self._news)
        self._launches.append((hosts, processes))
        self._latest |= dict.fromkeys(hosts, processes)

    def has_tried(self, host: str) -> bool:
        return host in self._latest

    def running(self) -> set[str]:
        """The hosts whose latest launch has not ended."""
        return {host for host, processes in self._latest.items() if not processes.ended}

    def failed(self, hosts: Sequence[str]) -> bool:
        """Whether the latest launch of any of the hosts exited with an error of its own."""
        return any((status or 0) > 0 for host in hosts for status in self._latest[host].statuses)

    def endangered(self, well: Collection[str]) -> list[list[str]]:
        """For each launch that has lost a host, the hosts that are well and whose agents it still runs.

        PALS ends a whole launch once one of its nodes has not answered for about two minutes.
        """
        if self._machine.launcher.survives_node_loss:
            return []
        groups = []
        for group, processes in self._launches:
            left = [host for host in group if host in well and self._latest[host] is processes]
            if 0 < len(left) < len(group) and not processes.ended:
                groups.append(left)
        return groups

    def end_launch_of(self, host: str, patience: float) -> None:
        """End the host's whole launch. Not with SIGTERM, which agents take for a warning."""
        self._latest[host].wait(patience)
        self._latest[host].end()

    def end(self, hosts: Sequence[str]) -> None:
        """Kill the launches that serve no other host."""
        ending = set(hosts)
        for group, processes in self._launches:
            if ending.issuperset(group):
                processes.end()

    def close(self) -> None:
        """The agents have been told to leave, and get a second for it."""
        deadline = clock.monotonic() + 1
        for _, processes in self._launches:
            processes.wait(deadline - clock.monotonic())
            processes.end()

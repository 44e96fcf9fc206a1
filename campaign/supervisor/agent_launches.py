"""The launcher processes under which a job's agents run."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.supervisor.launching import LauncherProcesses, Machine, node_command

# Up to this many hosts each get their own launch, so that one dead node takes no other agent along.
MOST_LAUNCHES = 64


class AgentLaunches:
    """Starts agents on groups of hosts, and remembers which launch serves which."""

    def __init__(self, machine: Machine, agents_file: Path, news: threading.Event) -> None:
        self._machine, self._file, self._news = machine, agents_file, news
        self._launches: list[tuple[Sequence[str], LauncherProcesses]] = []

    def start(self, hosts: Sequence[str]) -> None:
        size = max(1, math.ceil(len(hosts) / MOST_LAUNCHES))
        for first in range(0, len(hosts), size):
            self._start_group(hosts[first : first + size])

    def _start_group(self, hosts: Sequence[str]) -> None:
        machine, folder = self._machine, self._file.parent
        hostfile = folder / f"agents-{len(self._launches) + 1}.hosts"
        placement = replace(machine.place(hosts, 1, hostfile), helper=True)
        argv = node_command("agent", str(self._file), ",".join(hosts))
        launches = machine.launcher.launches(placement, argv, machine.env)
        with open(folder / "agents.log", "ab") as output:
            self._launches.append((hosts, LauncherProcesses(launches, output.fileno(), self._news)))

    def running(self) -> set[str]:
        """The hosts of the launches that have not ended."""
        return {host for group, processes in self._launches if not processes.ended for host in group}

    def failed(self, hosts: Sequence[str]) -> bool:
        """Whether the latest launch of any of the hosts exited with an error of its own."""
        latest = {host: processes for group, processes in self._launches for host in group}
        return any((status or 0) > 0 for host in hosts for status in latest[host].statuses)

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

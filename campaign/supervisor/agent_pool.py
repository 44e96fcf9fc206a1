"""The job's agents: one on each node, spares included."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from campaign.base.disk import write_record
from campaign.node import probe, sentry
from campaign.node.wire import Message
from campaign.supervisor.heartbeat_server import AwakeClock, Digest, HeartbeatServer
from campaign.supervisor.launching import Machine, Processes, node_command
from campaign.supervisor.probing import ProbeFault, ProbeSpec

MOST_LAUNCHES = (
    64  # up to this many hosts each get their own, so that one dead node takes no other agent along
)
FIRST_AGENT_SECONDS = 60
BEATS_PER_SECOND = 2500
GUARDS = 2
REDIAL_SECONDS = 2  # for an agent that has only lost its connection
MOST_REVIVALS = 5  # of one host's agent, in the middle of attempts


def describe_loss(hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - 3} more" if hosts[3:] else ""
    return f"The agent on {', '.join(hosts[:3])}{more} is gone. Starting another."


class AgentPool:
    def __init__(self, machine: Machine, folder: Path, node_limit: float, rescue: Sequence[str] = ()) -> None:
        """`rescue` is the command by which another node ends the job if its head is lost."""
        hosts = machine.hosts
        self.machine = machine
        self.folder = folder
        self.beat = max(min(1, (node_limit or 4) / 4), len(hosts) / BEATS_PER_SECOND)
        self.silence_limit = max(node_limit, 4 * self.beat) if node_limit else float("inf")
        self.token = secrets.token_hex(6)
        self.rank_key = secrets.token_hex(16)
        self.agent_prefix = f"{'@' if sys.platform == 'linux' else '/tmp/'}campaign-{self.token}"
        self.without_heartbeat: set[str] = set()  # hosts that are used although no agent gets through
        self._launches: list[tuple[Sequence[str], Processes]] = []
        self._launched = 0
        self._revivals: dict[str, tuple[int, float]] = {}  # how many, and when the next may be
        key = secrets.token_hex(16)
        self.hub = HeartbeatServer(hosts, key, "127.0.0.1" if machine.virtual else "")
        (folder / "unheard").mkdir(parents=True, exist_ok=True)
        self._file = folder / "agents.json"
        here = ["127.0.0.1"] if machine.virtual else [socket.gethostname(), machine.spellings[hosts[0]]]
        job = {
            "file": str(self._file),
            "key": key,
            "rank_key": self.rank_key,
            "agent": self.agent_prefix,
            "supervisor": list(dict.fromkeys(here)),
            "port": self.hub.port,
            "beat": self.beat,
            "unheard": str(folder / "unheard"),
            "rank_variables": machine.launcher.rank_variables,
            "head": hosts[0],
            "guards": hosts[1 : 1 + GUARDS] if rescue and node_limit and not machine.virtual else [],
            "echo_port": probe.free_port(),
            "head_silence": 1.5 * self.silence_limit if node_limit else 0,
            "rescue": rescue,
        }
        write_record(self._file, job, mode=0o600)

    @property
    def fence_seconds(self) -> float:
        return sentry.fence_seconds(self.beat)

    @property
    def longest_lag(self) -> float:
        """Well above the time that a rank's counters take to get here."""
        return 10 + 2 * self.beat

    def ask(
        self, hosts: Sequence[str], request: Message, timeout: float = 30, digest: Digest | None = None
    ) -> dict[str, Any]:
        return self.hub.ask(hosts, request, timeout, self.silence_limit, digest)

    def confirm_lease(self) -> None:
        """Tell the nodes that the job's main thread runs, and that the lease was ours when last read.

        Call it at least once a second, also between attempts. Without it the nodes read the lease for
        themselves, and after half an hour they take the supervisor for stuck and end the job.
        """
        self.hub.confirm_lease()

    def connected(self) -> set[str]:
        """The hosts whose agent has a connection now, even if it has fallen silent."""
        return set(self.hub.nodes())

    def device_counts(self, hosts: Sequence[str]) -> dict[str, int]:
        """How many accelerators each host shows. Hosts that do not answer are left out."""
        return self.ask(hosts, {"do": "devices"})

    def probe(self, hosts: Sequence[str], spec: ProbeSpec) -> dict[str, ProbeFault | None]:
        """Check the hosts' health: None for each that passes. Those with no agent connected are left out."""
        request = {
            "do": "probe",
            "paths": [str(path) for path in spec.paths],
            "devices": spec.devices,
            "argv": spec.argv,
            "cwd": str(spec.cwd),
            "env": dict(spec.env),
        }
        answers = self.ask(hosts, request, timeout=probe.USER_PROBE_SECONDS + 10 if spec.argv else 60)
        connected = self.connected()
        results: dict[str, ProbeFault | None] = {}
        for host in hosts:
            if fault := answers.get(host):
                results[host] = ProbeFault(
                    probe.ProbeFaultKind(fault["kind"]), fault["why"], fault.get("status")
                )
            elif host in answers:
                results[host] = None
            elif host in connected:
                results[host] = ProbeFault(probe.ProbeFaultKind.NO_ANSWER, "it did not answer")
        return results

    def silent(self, hosts: Sequence[str], longer_than: float | None = None) -> list[str]:
        silent = self.hub.silent(longer_than or self.silence_limit)
        return [host for host in hosts if host in silent] if silent else []

    def hears_all(self, hosts: Sequence[str]) -> bool:
        """And has, since the attempt began: what ranks did in a gap has to be learnt in other ways."""
        return self.hub.hears_all(hosts)

    def lost_agents(self, hosts: Sequence[str], longer_than: float = 0) -> list[str]:
        lost = self.hub.lost(longer_than)
        return [host for host in hosts if host in lost] if lost else []

    def revive(self, hosts: Sequence[str]) -> list[str]:
        """Start agents in place of those that have died, without waiting for them. Returns their hosts."""
        now, due = time.monotonic(), []
        for host in self.lost_agents(hosts, REDIAL_SECONDS):
            count, not_before = self._revivals.get(host, (0, now))
            if count < MOST_REVIVALS and now >= not_before:
                self._revivals[host] = (count + 1, now + 10 * 2**count)
                due.append(host)
        self._launch_in_groups(due)
        return due

    def is_everyone(self, hosts: Sequence[str], among: Sequence[str]) -> bool:
        """Whether these are all of several hosts beyond the head: then the fault is hardly theirs."""
        others = set(among) if self.machine.virtual else set(among).difference(self.machine.hosts[:1])
        return len(others) > 1 and others <= set(hosts)

    def start_agents(self, hosts: Sequence[str], interrupted: Callable[[], bool]) -> list[str]:
        """Start agents where there are none, and return the hosts on which none would start."""
        connected = self.hub.nodes()
        missing = [host for host in hosts if host not in connected and host not in self.without_heartbeat]
        while missing and not interrupted():
            self._launch_in_groups(missing)
            before, missing = len(missing), self._await(missing, interrupted)
            self._end_launches_of(missing)
            if before <= MOST_LAUNCHES or len(missing) == before:
                break
        return missing

    def _launch_in_groups(self, hosts: Sequence[str]) -> None:
        size = max(1, -(-len(hosts) // MOST_LAUNCHES))
        for first in range(0, len(hosts), size):
            self._launch(hosts[first : first + size])

    def _launch(self, hosts: Sequence[str]) -> None:
        self._launched += 1
        placement = replace(
            self.machine.place(hosts, 1, self.folder / f"agents-{self._launched}.hosts"), helper=True
        )
        argv = node_command("agent", str(self._file), ",".join(hosts))
        launches = self.machine.launcher.launches(placement, argv, self.machine.env)
        with open(self.folder / "agents.log", "ab") as log:
            self._launches.append((hosts, Processes(launches, log.fileno(), self.hub.news)))

    def _await(self, hosts: list[str], interrupted: Callable[[], bool]) -> list[str]:
        """The last ones get as long as a silent node does, or thrice the time that the others took."""
        clock, deadline = AwakeClock(), float(FIRST_AGENT_SECONDS)
        patience = min(max(self.silence_limit, 15), FIRST_AGENT_SECONDS)
        if self.hub.nodes():
            deadline = patience
        while clock.tick() < deadline and not interrupted():
            self.hub.news.clear()
            connected = self.hub.nodes()
            self.without_heartbeat = self.without_heartbeat.union(
                os.listdir(self.folder / "unheard")
            ).difference(connected)
            waiting = [host for host in hosts if host not in connected and host not in self.without_heartbeat]
            if len(waiting) < len(hosts):
                hosts, deadline = waiting, max(clock.now + patience, 3 * clock.now)
            launching = {host for group, processes in self._launches if not processes.ended for host in group}
            if launching.isdisjoint(hosts):
                break
            time.sleep(len(hosts) / 100_000)  # thousands arrive each second
            self.hub.news.wait(0.25)
        return hosts

    def launch_failed(self, hosts: Sequence[str]) -> bool:
        """Whether a launcher gave up by itself on one of the hosts, which a second try may mend."""
        latest = {host: processes for group, processes in self._launches for host in group}
        return any((status or 0) > 0 for host in hosts for status in latest[host].statuses)

    def _end_launches_of(self, hosts: Sequence[str]) -> None:
        ending = set(hosts)
        for group, processes in self._launches:
            if ending.issuperset(group):
                processes.end()

    def dismiss(self, host: str) -> None:
        self.hub.dismiss(host)
        self._end_launches_of([host])

    def address_of(self, host: str) -> str:
        """What other ranks dial to reach this host."""
        addresses = {node.address for node in self.hub.nodes().values()}
        on_one_machine = len(addresses) == 1 and self.hears_all([host]) and addresses.pop().startswith("127.")
        return "127.0.0.1" if self.machine.virtual or on_one_machine else self.machine.spellings[host]

    def addresses(self) -> dict[str, str]:
        """Address to host, for those that one host alone has."""
        owners: dict[str, list[str]] = {}
        for host, node in self.hub.nodes().items():
            owners.setdefault(node.address, []).append(host)
        return {address: hosts[0] for address, hosts in owners.items() if len(hosts) == 1}

    def free_port(self, host: str) -> int:
        return int(self.ask([host], {"do": "port"}).get(host) or probe.random_port())

    def close(self) -> None:
        self.hub.close()
        self._file.unlink(missing_ok=True)
        deadline = time.monotonic() + 1
        for _, processes in self._launches:
            processes.wait(deadline - time.monotonic())
            processes.end()

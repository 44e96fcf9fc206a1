"""The job's agents: one on each node, spares included."""

import logging
import secrets
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from campaign.base import clock
from campaign.base.disk import write_record
from campaign.node import head_monitor, lease_watcher, messages, probe, threads
from campaign.node.launch_files import AgentsFile, CachePlan
from campaign.policy.hang_attribution import RankState
from campaign.supervisor.agent_launches import AgentLaunches
from campaign.supervisor.agent_starter import AgentStarter
from campaign.supervisor.attempt_reports import AttemptReports
from campaign.supervisor.heartbeat_server import Decoder, HeartbeatServer
from campaign.supervisor.launching import LauncherMissing, Machine
from campaign.supervisor.probing import ProbeFault, ProbeSpec

BEATS_PER_SECOND = 2500
HEAD_MONITORS = 2
REDIAL_SECONDS = 2  # for an agent that has only lost its connection
MOST_REVIVALS = 5  # of one host's agent, in the middle of attempts
REVIVAL_SECONDS = 10  # between the first two, and twice as long each time

log = logging.getLogger(__name__)


def describe_loss(hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - 3} more" if len(hosts) > 3 else ""
    return f"The agent on {', '.join(hosts[:3])}{more} is gone. Starting another."


class AgentPool:
    """Starts the agents, replaces those that die, and is the job's only way to talk to them."""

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
        self._revivals: dict[str, tuple[int, float]] = {}  # how many, and when the next may be
        key = secrets.token_hex(16)
        (folder / "unheard").mkdir(parents=True, exist_ok=True)
        self._server = HeartbeatServer(hosts, key, "127.0.0.1" if machine.virtual else "")
        self.news = self._server.news  # set when an agent or a launcher has something for the main loop
        self._file = folder / "agents.json"
        self._launches = AgentLaunches(machine, self._file, self.news)
        self._starter = AgentStarter(self._server, self._launches, folder / "unheard", self.silence_limit)
        here = ["127.0.0.1"] if machine.virtual else [socket.gethostname(), machine.spellings[hosts[0]]]
        job: AgentsFile = {
            "file": str(self._file),
            "key": key,
            "rank_key": self.rank_key,
            "agent": self.agent_prefix,
            "supervisor": list(dict.fromkeys(here)),
            "port": self._server.port,
            "beat": self.beat,
            "unheard": str(folder / "unheard"),
            "rank_variables": list(machine.launcher.rank_variables),
            "head": hosts[0],
            "guards": list(hosts[1 : 1 + HEAD_MONITORS])
            if rescue and node_limit and not machine.virtual
            else [],
            "echo_port": probe.free_port(),
            "head_silence": 1.5 * self.silence_limit if node_limit else 0,
            "rescue": list(rescue),
            "stall_seconds": head_monitor.STALLED_SUPERVISOR_SECONDS,
        }
        try:
            write_record(self._file, dict(job), mode=0o600)
        except BaseException:
            self._server.close()
            raise

    @property
    def signals(self) -> int:
        """How often agents have had SIGTERM, as they do when Slurm warns of a preemption."""
        return self._server.signals

    @property
    def without_heartbeat(self) -> set[str]:
        """The hosts that are used although no agent gets through."""
        return self._starter.without_heartbeat

    @property
    def fence_seconds(self) -> float:
        return lease_watcher.fence_seconds(self.beat)

    @property
    def longest_lag(self) -> float:
        """Well above the time that a rank's counters take to get here."""
        return 10 + 2 * self.beat

    def _ask(
        self,
        hosts: Collection[str],
        request: messages.AgentRequest,
        timeout: float = 30,
        decode: Decoder | None = None,
    ) -> dict[str, Any]:
        answers = self._server.ask(hosts, request, timeout, self.silence_limit, decode)
        self.log_problems()
        return answers

    def tell(self, hosts: Collection[str], request: messages.AgentRequest) -> None:
        """Send a request, and wait for no answer."""
        self._server.tell(hosts, request)

    def begin_attempt(self, attempt_id: str) -> AttemptReports:
        """Returns where the agents' reports of that attempt gather. An empty id stands for none."""
        return self._server.begin_attempt(attempt_id)

    def log_problems(self) -> None:
        """Log what the job's other threads could not. For the main thread."""
        self._server.log_problems()
        threads.log_failures()

    def confirm_lease(self) -> None:
        """Tell the nodes that the job's main thread runs, and that the lease was ours when last read.

        Call it at least once a second, also between attempts. Without it the nodes read the lease for
        themselves, and after half an hour they take the supervisor for stuck and end the job.
        """
        self._server.confirm_lease()

    def connected(self) -> set[str]:
        """The hosts whose agent has a connection now, even if it has fallen silent."""
        return set(self._server.connections())

    def device_counts(self, hosts: Sequence[str]) -> dict[str, int]:
        """How many accelerators each host shows. Hosts that do not answer are left out."""
        return self._ask(hosts, {"do": "devices"})

    def probe(self, hosts: Sequence[str], spec: ProbeSpec) -> dict[str, ProbeFault | None]:
        """Check the hosts' health: None for each that passes. Those with no agent connected are left out."""
        request: messages.ProbeRequest = {
            "do": "probe",
            "paths": [str(path) for path in spec.paths],
            "devices": spec.devices,
            "argv": list(spec.argv) if spec.argv else None,
            "cwd": str(spec.cwd),
            "env": dict(spec.env),
        }
        timeout = 60 + (probe.USER_PROBE_SECONDS if spec.argv else 0)
        answers = self._ask(hosts, request, timeout, _probe_fault)
        connected = self.connected()
        no_answer = ProbeFault(probe.ProbeFaultKind.NO_ANSWER, "it did not answer")
        return {host: answers.get(host, no_answer) for host in hosts if host in answers or host in connected}

    def inspect(self, hosts: Sequence[str], attempt_id: str, timeout: float) -> dict[str, list[RankState]]:
        """The state of the attempt's ranks on each host that answers."""
        return self._ask(hosts, {"do": "inspect", "mark": attempt_id, "details": True}, timeout, _rank_states)

    def hash_parts(
        self, shares: Mapping[str, Sequence[tuple[str, int, int]]], timeout: float
    ) -> dict[str, list[str] | None]:
        """Have each host hash its parts of files: a path, a start and a length each. Any thread may ask."""

        def request_for(host: str) -> messages.HashRequest:
            return {"do": "hash", "parts": list(shares[host])}

        return self._server.ask(shares, request_for, timeout, self.silence_limit)

    def kill_ranks(self, hosts: Sequence[str], attempt_id: str) -> bool:
        """Returns whether every host has confirmed that no process of the attempt is left."""
        answers = self._ask(hosts, {"do": "kill", "mark": attempt_id}, timeout=10)
        return all(answers.get(host) for host in hosts)

    def prepare(self, hosts: Sequence[str], plan: CachePlan) -> dict[str, messages.PrepareAnswer]:
        """Have the hosts unpack their copies and start their warm parents."""
        return self._ask(hosts, {"do": "prepare", "plan": plan})

    def release(self, timeout: float) -> None:
        """Have every host drop what `prepare` made."""
        self._ask(self.connected(), {"do": "release"}, timeout)

    def silent(self, hosts: Sequence[str], longer_than: float | None = None) -> list[str]:
        silent = self._server.silent(longer_than or self.silence_limit)
        return [host for host in hosts if host in silent] if silent else []

    def hears_all(self, hosts: Sequence[str]) -> bool:
        """Whether these hosts' agents have been connected since the attempt began, with no gap."""
        return self._server.hears_all(hosts)

    def lost_agents(self, hosts: Sequence[str], longer_than: float = 0) -> list[str]:
        lost = self._server.lost(longer_than)
        return [host for host in hosts if host in lost] if lost else []

    def revive(self, hosts: Sequence[str]) -> list[str]:
        """Start agents in place of those that have died, without waiting for them. Returns their hosts."""
        now = clock.monotonic()
        due = []
        for host in self.lost_agents(hosts, REDIAL_SECONDS):
            count, not_before = self._revivals.get(host, (0, now))
            if count < MOST_REVIVALS and now >= not_before:
                self._revivals[host] = (count, now + REVIVAL_SECONDS)
                due.append(host)
        try:
            self._launches.start(due)
        except (OSError, LauncherMissing) as error:  # which uses up none of the revivals
            log.warning("No agent could be started on %s for now: %s", due[0], error)
            return []
        for host in due:
            count = self._revivals[host][0]
            self._revivals[host] = (count + 1, now + REVIVAL_SECONDS * 2**count)
        return due

    def is_everyone(self, hosts: Sequence[str], among: Sequence[str]) -> bool:
        """Whether these are all of several hosts beyond the head: then the fault is hardly theirs."""
        others = set(among) if self.machine.virtual else set(among).difference(self.machine.hosts[:1])
        return len(others) > 1 and others <= set(hosts)

    def start_agents(self, hosts: Sequence[str], interrupted: Callable[[], bool]) -> list[str]:
        """Start agents where there are none, and return the hosts on which none would start."""
        return self._starter.start(hosts, interrupted)

    def launch_failed(self, hosts: Sequence[str]) -> bool:
        """Whether a launcher gave up by itself on one of the hosts, which a second try may mend."""
        return self._launches.failed(hosts)

    def dismiss(self, host: str) -> None:
        self._server.dismiss(host)
        self._launches.end([host])

    def address_of(self, host: str) -> str:
        """What other ranks dial to reach this host."""
        addresses = {node.address for node in self._server.connections().values()}
        on_one_machine = len(addresses) == 1 and self.hears_all([host]) and addresses.pop().startswith("127.")
        return "127.0.0.1" if self.machine.virtual or on_one_machine else self.machine.spellings[host]

    def addresses(self) -> dict[str, str]:
        """Address to host, for those that one host alone has."""
        owners: dict[str, list[str]] = {}
        for host, node in self._server.connections().items():
            owners.setdefault(node.address, []).append(host)
        return {address: hosts[0] for address, hosts in owners.items() if len(hosts) == 1}

    def free_ports(self, hosts: Sequence[str]) -> dict[str, int]:
        answers = self._ask(hosts, {"do": "port"})
        return {host: int(answers.get(host) or probe.random_port()) for host in hosts}

    def close(self) -> None:
        self._server.close()
        try:
            self._file.unlink(missing_ok=True)
        except OSError as error:
            log.warning("%s could not be removed: %s", self._file, error)
        self._launches.close()
        self.log_problems()


def _probe_fault(host: str, failure: messages.ProbeFailure | None) -> ProbeFault | None:
    if failure is None:
        return None
    return ProbeFault(probe.ProbeFaultKind(failure["kind"]), failure["why"], failure.get("status"))


def _rank_states(host: str, rows: list[messages.RankRow]) -> list[RankState]:
    """Thousands of hosts tell of the same frames and groups, which are kept once."""
    states = []
    for row in rows:
        stack, each = tuple(map(sys.intern, row["stack"])), row.get("each", {})
        if len(each) != row["size"]:  # not given, or the ranks do not know their numbers
            each = {row["rank"]: row["groups"]}
        states += [
            RankState(
                host,
                rank,
                groups={sys.intern(group): int(count) for group, count in groups.items()},
                waiting=row["waiting"],
                stale=row["stale"],
                busy=row["busy"],
                gone=row["gone"],
                stack=stack,
                awaits=row["awaits"],
                size=row["size"] // len(each),
                still=row.get("still"),
                blocker=row.get("blocker"),
                device=row.get("device"),
                holds_gil=row.get("holds_gil"),
                works=row.get("works", False),
            )
            for rank, groups in each.items()
        ]
    return states

"""Between attempts: gives every host an agent that will last, and finds the hosts on which none starts."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from campaign.base import clock
from campaign.supervisor.agent_launches import MOST_LAUNCHES, AgentLaunches
from campaign.supervisor.awake_clock import AwakeClock
from campaign.supervisor.heartbeat_server import HeartbeatServer

# A host's first agent reads Python from a shared disk that may lag, and that says nothing against the host.
FIRST_START_SECONDS = 120
FIRST_START_SILENCES = 4  # or so many heartbeat limits, if that is longer
LEAST_RESTART_SECONDS, MOST_RESTART_SECONDS = 15, 60  # for a later one; between them, the heartbeat limit
LAUNCHER_SECONDS = 2  # for a launcher to end by itself once its agents have been told to leave
MOST_ROUNDS = 3

Interrupted = Callable[[], bool]

log = logging.getLogger(__name__)


class AgentStarter:
    """Starts the agents that are missing, and moves those whose launch has lost a node to a new launch."""

    def __init__(
        self, server: HeartbeatServer, launches: AgentLaunches, unheard: Path, silence_limit: float
    ) -> None:
        self.without_heartbeat: set[str] = set()  # hosts that are used although no agent gets through
        self._server, self._launches, self._unheard = server, launches, unheard
        self._restart_seconds = min(max(silence_limit, LEAST_RESTART_SECONDS), MOST_RESTART_SECONDS)
        self._first_seconds = max(FIRST_START_SECONDS, FIRST_START_SILENCES * self._restart_seconds)
        self._doubt_seconds = min(silence_limit, LEAST_RESTART_SECONDS)  # of silence, to spare the neighbours
        self._any_started = False

    def start(self, hosts: Sequence[str], interrupted: Interrupted) -> list[str]:
        """Returns the hosts on which none would start. While we wait for those, others may lose theirs."""
        failed: set[str] = set()
        for _ in range(MOST_ROUNDS):
            self._move_endangered(interrupted)
            missing = [host for host in self._missing(hosts) if host not in failed]
            if not missing or interrupted():
                break
            failed.update(self._start_with_any_arguments(missing, interrupted))
        return [host for host in self._missing(hosts) if host in failed or interrupted()]

    def _missing(self, hosts: Sequence[str]) -> list[str]:
        connected = self._server.connections()
        return [host for host in hosts if host not in connected and host not in self.without_heartbeat]

    def _move_endangered(self, interrupted: Interrupted) -> None:
        """Otherwise the launcher would end these agents in the middle of the next attempt."""
        heard = self._server.connections().keys() - self._server.silent(self._doubt_seconds)
        groups = [] if interrupted() else self._launches.endangered(heard | self.without_heartbeat)
        hosts = [host for group in groups for host in group]
        if not hosts:
            return
        log.info("Moving %d of the agents to a new launch, as theirs has lost a node.", len(hosts))
        for host in hosts:
            self._server.dismiss(host)
        deadline = clock.monotonic() + LAUNCHER_SECONDS
        for group in groups:
            self._launches.end_launch_of(group[0], patience=max(0, deadline - clock.monotonic()))
            self._launches.start_group(group)
        self._launches.end(self._await(hosts, self._restart_seconds, interrupted))

    def _start_with_any_arguments(self, hosts: list[str], interrupted: Interrupted) -> list[str]:
        """The site's `launcher_args` are for ranks, and one that we do not know may keep all agents down."""
        missing, arguments = self._start_in_groups(hosts, interrupted), self._launches.extra_args
        self._any_started |= len(missing) < len(hosts)
        if self._any_started or not arguments or interrupted():
            return missing
        self._launches.extra_args = ()
        missing = self._start_in_groups(hosts, interrupted)
        self._any_started = len(missing) < len(hosts)
        if self._any_started:
            log.info("The agents run without the site's launcher_args, as none started with them.")
        else:
            self._launches.extra_args = arguments
        return missing

    def _start_in_groups(self, missing: list[str], interrupted: Interrupted) -> list[str]:
        """A host may be missing only because its group's launch failed, so the rest go in smaller groups."""
        while missing and not interrupted():
            is_first = not all(map(self._launches.has_tried, missing))
            self._launches.start(missing)
            patience = self._first_seconds if is_first else self._restart_seconds
            before, missing = len(missing), self._await(missing, patience, interrupted)
            self._launches.end(missing)
            if before <= MOST_LAUNCHES or len(missing) == before:
                break
        return missing

    def _await(self, hosts: list[str], patience: float, interrupted: Interrupted) -> list[str]:
        """Wait for agents to connect while their launches run, and return the hosts whose agent did not.

        The last ones get `patience` after the others, or thrice the time that those took.
        """
        waited, news = AwakeClock(), self._server.news
        deadline = patience if self._server.connections() else max(patience, MOST_RESTART_SECONDS)
        while waited.tick() < deadline and not interrupted():
            news.clear()
            running = self._launches.running()
            unheard = self.without_heartbeat.union(self._cannot_get_through())
            self.without_heartbeat = unheard.difference(self._server.connections())
            if len(waiting := self._missing(hosts)) < len(hosts):
                hosts, deadline = waiting, max(waited.now + patience, 3 * waited.now)
            if running.isdisjoint(hosts):
                break
            clock.sleep(len(hosts) / 100_000)  # thousands arrive each second
            clock.wait(news, 0.25)
        return hosts

    def _cannot_get_through(self) -> list[str]:
        """The hosts whose agent runs, and has said by the disk that it cannot reach us."""
        try:
            return os.listdir(self._unheard)
        except OSError as error:
            log.debug("The agents' reports on the disk cannot be read for now: %s", error)
            return []

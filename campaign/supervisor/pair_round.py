"""Runs one round of pair tests: all its pairs at once, through the launcher and shims of a real attempt.

Up to 64 pairs each get their own launch. More share 64 launches, and each pair makes its own process group.
The ranks print their readings, and the agents report those that fail. The round ends when every pair has
finished or failed, or at its time limit, and then all its processes are killed.
"""

import contextlib
import json
import logging
import math
import os
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, Any

from campaign.base import clock
from campaign.base.durations import format_duration
from campaign.node import processes
from campaign.policy.diagnose import RankExit
from campaign.policy.pair_tests import Pair, PairResult
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec
from campaign.supervisor.awake_clock import AwakeClock
from campaign.supervisor.launch_plan import LaunchPlan
from campaign.supervisor.launching import LauncherProcesses

MOST_PAIR_LAUNCHES = 64
LEAST_WAIT_SECONDS = 30  # for the last pairs of a first round, once half have finished
READING_PREFIX = "campaign-pair-test "
TICK = 0.25

_READING = re.compile(re.escape(READING_PREFIX).encode() + rb"(\{[^{}\n]*\})")

log = logging.getLogger(__name__)


class _PairLaunch:
    """One call of the launcher, and what its ranks have printed."""

    def __init__(self, pairs: Sequence[Pair], launched: LauncherProcesses, output: IO[bytes]) -> None:
        self.pairs, self.processes, self._output = pairs, launched, output
        self.readings: defaultdict[str, dict[int, dict[str, Any]]] = defaultdict(dict)  # by host and rank
        self.ended = False  # and all its output has been read
        self.last_line = ""
        self._offset = 0

    def read(self) -> None:
        self.ended = self.processes.ended
        descriptor = self._output.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size - self._offset, self._offset)
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        self.last_line = _last_line(_READING.sub(b"", text).decode(errors="replace")) or self.last_line
        for found in _READING.findall(text):
            try:
                reading = json.loads(found)
                self.readings[reading["host"]][reading["rank"]] = reading
            except (ValueError, KeyError) as error:
                log.debug("The launcher garbled a pair test's reading %r: %r", found, error)


class PairRound:
    """`spec` holds the command of a rank, to which its launch's pairs are added as arguments.

    With `hurry` the last pairs are not given the whole limit, since a later round looks at them again.
    """

    def __init__(self, spec: AttemptSpec, agents: AgentPool, limit: float, hurry: bool) -> None:
        self._spec, self._agents, self._limit, self._hurry = spec, agents, limit, hurry
        self._launches: list[_PairLaunch] = []
        self._results: dict[Pair, PairResult] = {}
        self._attempt_id = ""

    def run(self, pairs: Sequence[Pair], interrupted: Callable[[], bool]) -> list[PairResult] | None:
        """None if it was interrupted."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._tear_down, [host for pair in pairs for host in pair])
            self._start(pairs, stack)
            waited, limit = AwakeClock(), self._limit
            while len(self._results) < len(pairs):
                if interrupted():
                    return None
                clock.sleep(TICK)
                self._collect(overdue=limit if waited.tick() > limit else None)
                finished = sum(result.failure is None for result in self._results.values())
                if self._hurry and 2 * finished >= len(pairs):
                    limit = min(limit, max(waited.now + LEAST_WAIT_SECONDS, 3 * waited.now))
        return [result for launch in self._launches for result in self._results_of(launch)]

    def _start(self, pairs: Sequence[Pair], stack: contextlib.ExitStack) -> None:
        spec, agents = self._spec, self._agents
        places = {host: place for place, host in enumerate(agents.machine.hosts)}
        ports = agents.free_ports([pair[0] for pair in pairs])
        size = math.ceil(len(pairs) / MOST_PAIR_LAUNCHES)
        for first in range(0, len(pairs), size):
            group = pairs[first : first + size]
            rendezvous = [(pair, agents.address_of(pair[0]), ports[pair[0]]) for pair in group]
            own = replace(
                spec,
                hosts=tuple(sorted((host for pair in group for host in pair), key=places.__getitem__)),
                argv=(*spec.argv, json.dumps(rendezvous), READING_PREFIX, str(self._limit)),
                folder=spec.folder / str(first),
            )
            plan = LaunchPlan(own, agents)
            launches = plan.write()
            stack.callback(plan.file.unlink, missing_ok=True)
            if not self._launches:
                self._attempt_id, self._reports = plan.attempt_id, agents.begin_attempt(plan.attempt_id)
            output = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
            launched = LauncherProcesses(launches, output.fileno(), agents.news)
            self._launches.append(_PairLaunch(group, launched, output))

    def _collect(self, overdue: float | None) -> None:
        """Record the pairs that have finished or failed. All others fail if a limit is `overdue`."""
        self._agents.log_problems()
        silent = set(self._agents.silent(self._agents.machine.hosts))
        exits = [ending for ending in list(self._reports.exits) if ending.status]
        first_exits = {ending.host: (place, ending) for place, ending in reversed(list(enumerate(exits)))}
        for launch in self._launches:
            launch.read()
            for pair in set(launch.pairs).difference(self._results):
                waiting = [
                    host for host in pair if len(launch.readings[host]) < self._spec.stage.ranks_per_node
                ]
                failed = sorted(first_exits[host] for host in waiting if host in first_exits)
                if not waiting:
                    self._results[pair] = self._finished(pair, launch)
                elif failed:
                    self._results[pair] = PairResult(pair, _describe_exit(failed[0][1]))
                elif lost := silent.intersection(pair):
                    self._results[pair] = PairResult(pair, f"{min(lost)} stopped sending heartbeats")
                elif launch.ended:
                    self._results[pair] = PairResult(pair, f'the launcher ended: "{launch.last_line}"')
                elif overdue:
                    lasted = format_duration(round(overdue))
                    self._results[pair] = PairResult(pair, f"the test did not finish in {lasted}")

    def _finished(self, pair: Pair, launch: _PairLaunch) -> PairResult:
        readings = {host: list(launch.readings[host].values()) for host in pair}
        wrong = {
            host: ", ".join(devices)
            for host in pair
            if (devices := sorted({each["wrong_on"] for each in readings[host]} - {""}))
        }
        if self._agents.machine.virtual:  # they share one machine, so their speeds are noise
            return PairResult(pair, wrong=wrong)
        return PairResult(
            pair,
            bandwidth=statistics.median(each["bandwidth"] for host in pair for each in readings[host]),
            flops={host: min(each["flops"] for each in readings[host]) for host in pair},
            wrong=wrong,
        )

    def _results_of(self, launch: _PairLaunch) -> list[PairResult]:
        results = [self._results[pair] for pair in launch.pairs]
        shared = len(results) > 1 and all(result.failure for result in results)
        return [replace(result, shares_failure=shared) for result in results]

    def _tear_down(self, hosts: Sequence[str]) -> None:
        agents = self._agents
        agents.begin_attempt("")
        for launch in self._launches:
            launch.processes.end(patience=0 if agents.hears_all(hosts) else 2 / len(self._launches))
        if self._launches and not agents.kill_ranks(hosts, self._attempt_id):
            processes.end_all(self._attempt_id)
            log.warning("Not every node has confirmed that the pair test's processes are gone.")


def _last_line(text: str) -> str:
    lines = text.strip().splitlines()
    return lines[-1].strip()[:200] if lines else ""


def _describe_exit(ending: RankExit) -> str:
    said = _last_line(ending.stderr)
    return f'{ending}: "{said}"' if said else str(ending)

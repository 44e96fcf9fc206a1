"""One launch of the command: start it, watch it, find out why it ended, and leave nothing behind."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from campaign.base.disk import Record, read_record, write_record
from campaign.base.job_log import JobLog
from campaign.logs.progress import Reading
from campaign.logs.reader import LogReader
from campaign.node import processes
from campaign.policy.diagnose import NOT_FINISHED, Observations, RankExit, diagnose
from campaign.policy.hang_attribution import RankState, holding_up
from campaign.supervisor.agent_pool import AgentPool, describe_loss
from campaign.supervisor.attempt import AttemptSpec, Interruption, JobHooks, Outcome
from campaign.supervisor.heartbeat_server import AwakeClock
from campaign.supervisor.launching import Processes, node_command
from campaign.supervisor.output import Output
from campaign.supervisor.watch import Watch
from campaign_providers.launchers import Launch

log = logging.getLogger(__name__)

TICK = 0.25
SETTLE_SECONDS = 0.5  # after one rank fails, for the others' last words
LAUNCHER_SECONDS = 5  # after the last rank, for the launcher to pass on the rest of the output
WATCHDOG_EXIT = 124


class AttemptRunner:
    """`on_cold` hears why a rank could not be forked."""

    def __init__(
        self,
        assignment: AttemptSpec,
        agents: AgentPool,
        log: JobLog,
        oversight: JobHooks,
        on_cold: Callable[[str, Record], None] = lambda host, remark: None,
    ) -> None:
        self._on_cold = on_cold
        self._complaints: dict[int, float] = {}  # when each rank last printed a traceback
        self._task, self._agents, self._log, self._oversight = assignment, agents, log, oversight
        stage, hosts = assignment.stage, assignment.hosts
        self._mark = f"{agents.token}-{assignment.number}"
        self._per_node = stage.ranks_per_node if stage.launch == "ranks" else 1
        self._places = self._shim_hosts()
        self._world = len(self._places) * self._per_node
        self._watch = Watch(agents, hosts, self._mark, assignment.watchdog)
        self._faults = sorted(assignment.faults, key=lambda fault: fault[1].step)[:1]
        self._reader = LogReader(hosts, stage.ranks_per_node, stage.signatures, agents.addresses())
        self._interruption: Interruption | None = None
        self._hang: str | None = None

    def _shim_hosts(self) -> tuple[str, ...]:
        """A script that launches its own ranks runs beside the supervisor, outside any job step."""
        task, machine = self._task, self._agents.machine
        if task.stage.launch != "once":
            return task.hosts
        return task.hosts[:1] if machine.virtual or len(task.hosts) == 1 else machine.hosts[:1]

    def run(self) -> Outcome:
        launches = self._prepare()
        self._agents.hub.begin_attempt(self._mark)
        self._output = Output(self._log, self._reader, self._take_reading, self._oversight.take_stall)
        try:
            self._processes = Processes(launches, self._output.sink, self._agents.hub.news)
        finally:
            os.close(self._output.sink)
        try:
            self._supervise()
            outcome = self._conclude()
        finally:
            clean = self._tear_down()
        return replace(outcome, clean=clean)

    def _prepare(self) -> list[Launch]:
        task, agents, machine = self._task, self._agents, self._agents.machine
        (task.folder / "exits").mkdir(parents=True, exist_ok=True)
        placement = machine.place(task.hosts, self._per_node, task.folder / "hostfile")
        address, port = agents.address_of(task.hosts[0]), str(agents.free_port(task.hosts[0]))
        env = {"MASTER_ADDR": address, "MASTER_PORT": port, "NNODES": str(len(task.hosts))}
        if task.stage.launch == "nodes":  # torchrun takes its options from these
            env |= {f"PET_{name}": value for name, value in env.items()}
            env["PET_NPROC_PER_NODE"] = str(task.stage.ranks_per_node)
        if task.stage.launch == "once" and (variable := task.stage.site.scheduler_plugin.hostfile_variable):
            env[variable] = str(placement.hostfile)
        env |= {
            **task.env,
            "CAMPAIGN_HOSTFILE": str(placement.hostfile),
            "CAMPAIGN_STOP_FILE": str(task.folder / "stop"),
            "CAMPAIGN_AGENT": agents.agent_prefix,
            "CAMPAIGN_AGENT_KEY": agents.rank_key,
        }
        once = task.stage.launch == "once"
        direct = once and (machine.virtual or self._places == machine.hosts[:1])
        plan = {
            "argv": task.argv,
            "cwd": str(task.cwd),
            "env": env,
            "hosts": self._places,
            "per_node": self._per_node,
            "launch": task.stage.launch,
            "starts_own_ranks": once and len(task.hosts) * task.stage.ranks_per_node > 1,
            "rank_variables": () if direct else machine.launcher.rank_variables,
            **task.ready,
            "mark": self._mark,
            "next_lease": str(task.next_lease),
            "exits": str(task.folder / "exits"),
        }
        write_record(task.folder / "launch.json", plan, mode=0o600)
        argv = node_command("shim", str(task.folder / "launch.json"))
        if direct:
            return [Launch(argv, machine.env)]
        if task.stage.launch == "ranks":
            site = task.stage.site
            placement = replace(placement, cpu_bind=site.cpu_bind, extra_args=site.launcher_args)
        return machine.launcher.launches(placement, argv, machine.env)

    def _take_reading(self, reading: Reading) -> None:
        self._watch.take_reading(reading)
        self._oversight.take_reading(reading)
        if self._faults and (reading.step or 0) >= self._faults[0][1].step:
            index, fault = self._faults.pop()
            fresh = [host for host in self._places if host not in self._task.drilled] or self._places
            host = fresh[-1] if fault.node is None else self._places[fault.node % len(self._places)]
            self._agents.hub.tell([host], {"do": "drill", "mark": self._mark, "fault": fault.fault})
            self._oversight.record_drill(index, host)

    def _exits(self) -> list[RankExit]:
        """As the agents tell them, or else as the shims or the launcher do."""
        exits = {ending.rank: ending for ending in self._agents.hub.exits}
        if not self._agents.hears_all(self._places):
            for path in sorted((self._task.folder / "exits").glob("*.json")):
                if record := read_record(path):
                    exits.setdefault(record["rank"], RankExit(**record))
            statuses = self._processes.statuses
            for rank, status in enumerate(statuses if self._agents.machine.virtual else ()):
                if status is not None:
                    exits.setdefault(rank, RankExit(self._places[rank // self._per_node], rank, status))
        return list(exits.values())

    def _supervise(self) -> None:
        """Returns when the attempt is over, one way or another."""
        clock, hub, oversight = AwakeClock(), self._agents.hub, self._oversight
        end_by = float("inf")
        while not self._processes.ended and clock.tick() < end_by:
            hub.news.clear()
            exits = self._exits()
            self._take_remarks()
            if interruption := oversight.interruption(self._watch.progress):
                self._interrupt(interruption)
                if interruption.urgent:
                    return
            if len(exits) == self._world:
                end_by = min(end_by, clock.now + LAUNCHER_SECONDS)
            elif not interruption and any(ending.failed for ending in exits):
                end_by = min(end_by, clock.now + SETTLE_SECONDS)
                if self._all_have_spoken(exits):
                    return
            elif self._agents.silent(self._task.hosts) or self._is_hung(clock.now):
                return
            hub.news.wait(max(0, min(TICK, end_by - clock.now)))

    def _take_remarks(self) -> None:
        while self._agents.hub.remarks:
            host, when, remark = self._agents.hub.remarks.popleft()
            if "cold" in remark:
                self._on_cold(host, remark)
            elif remark["mark"] == self._mark:
                self._complaints[remark["rank"]] = when

    def _all_have_spoken(self, exits: Sequence[RankExit]) -> bool:
        """A signal has ended a rank, and each of the others has ended too or has just said why it will."""
        if not next(ending for ending in exits if ending.failed).signal:
            return False
        since = time.monotonic() - SETTLE_SECONDS
        spoken = {rank for rank, when in self._complaints.items() if when > since}
        return len(spoken.union(ending.rank for ending in exits)) == self._world

    def _is_hung(self, now: float) -> bool:
        phases = [phase for phase in (self._output.announced, self._oversight.saving and "save") if phase]
        self._watch.observe(now, self._output.bytes_read, self._oversight.checkpoints_committed, phases)
        self._watch.observe_disk(now, self._oversight.grew_at)
        for host, reason in self._watch.read_beats(now).items():
            self._oversight.record_straggler(host, reason)
        if self._watch.collectives_moved_at == now:
            self._output.outlive(self._agents.longest_lag)
        if lost := self._agents.revive(self._task.hosts):
            log.info(describe_loss(lost))
        self._hang = self._watch.hang(now)
        return self._hang is not None

    def _interrupt(self, interruption: Interruption) -> None:
        first, self._interruption = self._interruption is None, interruption
        if first and not interruption.urgent:
            log.info(f"{interruption.reason} Asking the command to save and leave.")
            with contextlib.suppress(OSError):
                (self._task.folder / "stop").touch()
            if number := self._task.stage.signal or interruption.signal:
                self._agents.hub.tell(self._places, {"do": "warn", "mark": self._mark, "signal": number})

    def _exit_code(self, exits: Sequence[RankExit]) -> int:
        """A launcher can exit with 0 although it lost a rank, so each rank has to have said so itself."""
        if self._hang:
            return WATCHDOG_EXIT
        statuses = [ending.status for ending in exits]
        if len(exits) < self._world:
            statuses += [1 if status is None else status for status in self._processes.statuses]
            statuses += [1] * self._agents.hears_all(self._places)
        worst = next((status for status in statuses if status not in (0, NOT_FINISHED)), max(statuses))
        return 128 - worst if worst < 0 else worst

    def _conclude(self) -> Outcome:
        task, agents = self._task, self._agents
        ranks: list[RankState] = []
        silent: list[str] = []
        exits = self._exits()
        if self._processes.ended:
            self._output.drain(1)
        cut_short = self._interruption is not None and self._interruption.urgent
        if self._watch.hung_ranks is not None:
            ranks = self._watch.hung_ranks
        elif self._exit_code(exits) not in (0, NOT_FINISHED) and not cut_short:
            # A roll call: ranks often notice a dead peer before its silence has lasted long enough.
            ranks, _ = self._watch.inspect(timeout=min(agents.silence_limit, 60) + 5)
            exits, silent = self._exits(), agents.silent(task.hosts)
            if silent:  # nodes that were lost together are not all overdue yet
                silent = agents.silent(task.hosts, longer_than=agents.silence_limit - 2 * agents.beat)
        code = self._exit_code(exits)
        exits = self._output.attribute(exits) if self._world > 1 else exits
        log = self._output.diagnose(0 if code == NOT_FINISHED else code)
        if code in (0, NOT_FINISHED):
            return Outcome(
                code, log, self._interruption or self._late_interruption(code), self._watch.progress
            )
        everyone = agents.is_everyone(
            agents.silent(agents.machine.hosts, 3 * agents.beat), list(agents.hub.nodes())
        )
        alone = bool(silent) and len(agents.hub.nodes()) <= 2 and not self._oversight.scheduler_answers()
        seen = Observations(
            hosts=task.hosts,
            world=self._world,
            log=log,
            exits=exits,
            ranks=ranks,
            silent=silent,
            isolated=everyone or alone,
            hang=self._hang,
            wrapped=task.stage.launch != "ranks",
            signatures=task.stage.signatures,
        )
        diagnosis = diagnose(seen)
        if self._hang:
            shown = [rank.host for rank in holding_up(ranks)][:4] + [r.host for r in ranks if r.waiting][:1]
            agents.hub.tell(shown or task.hosts[:2], {"do": "dump", "mark": self._mark})
            time.sleep(SETTLE_SECONDS)
        launched = bool(exits or agents.hub.ranks_started) or not agents.hears_all(self._places)
        interruption = self._interruption or self._late_interruption(code)
        return Outcome(code, diagnosis, interruption, self._watch.progress, launched=launched)

    def _late_interruption(self, code: int) -> Interruption | None:
        """The ranks may be quicker than we are to see a signal or the deadline."""
        late = self._oversight.interruption(self._watch.progress)
        return late if late and (code == NOT_FINISHED or (code and late.kind == "signalled")) else None

    def _tear_down(self) -> bool:
        agents = self._agents
        hosts = list(dict.fromkeys(self._task.hosts + self._places))
        agents.hub.begin_attempt("")
        self._take_remarks()
        self._processes.end(patience=0 if agents.hears_all(hosts) else 2)
        answers = agents.ask(hosts, {"do": "kill", "mark": self._mark}, timeout=10)
        clean = all(answers.get(host) for host in hosts)
        if not clean:
            clean = processes.end_all(self._mark) and agents.machine.virtual
        self._output.close(writers_are_dead=clean)
        with contextlib.suppress(OSError):
            (self._task.folder / "launch.json").unlink()
        return clean

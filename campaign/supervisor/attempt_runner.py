"""One launch of the command: start it, watch it, find out why it ended, and leave nothing behind.

An attempt passes through these states, all on the job's main thread:

starting     launch.json is written, and the launcher starts the shims. An OSError here means that nothing
             runs, so the job may try again. From then on no storage error leaves this module.
running      Four times a second, and whenever an agent has news, the loop gathers the ranks' exits, asks
             the job for a reason to stop, and feeds the watchdog. A silent node or a hang goes to
             `concluding`.
interrupted  The job wants the command to save and leave: the stop file is written and the stage's signal
             is sent. The attempt runs on, also if a rank fails, until all ranks have ended or the job
             calls the interruption urgent.
saving       After a failure, a hang or the end of the grace period, the surviving ranks save the current
             step if the trainer can do that. `failure_save.py` leads them, and then releases them.
settling     A rank has failed. The others get half a second to print their errors, or less if all have.
             A rank that dies after its main script has ended well does not start this.
             Once every rank has ended, the launcher gets five seconds to pass on the rest of the output.
concluding   The ranks that are left still run, so that they can be looked at. After a failure every agent
             is asked about them, which also finds the nodes that are gone. `policy.diagnose` then makes
             one diagnosis of the log, the exits and those answers.
ending       Whatever came before, the launcher and every process that carries the attempt's id are
             killed. The outcome is `clean` if each host confirms that none is left.
"""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from campaign.base import clock
from campaign.base.diagnosis import NOT_FINISHED, Diagnosis
from campaign.base.job_log import JobLog
from campaign.logs.reader import LogReader
from campaign.node import processes, storage
from campaign.node.trainer.protocol import TrainerReport
from campaign.policy.diagnose import Observations, RankExit, diagnose
from campaign.policy.hang_attribution import RankState, holding_up
from campaign.supervisor.agent_pool import AgentPool, describe_loss
from campaign.supervisor.attempt import AttemptSpec, Interruption, JobHooks, Outcome
from campaign.supervisor.attempt_reports import ColdStart
from campaign.supervisor.awake_clock import AwakeClock
from campaign.supervisor.drill import FaultInjector
from campaign.supervisor.exits import RankExits
from campaign.supervisor.failure_save import FailureSaveLeader
from campaign.supervisor.launch_plan import LaunchPlan
from campaign.supervisor.launching import LauncherProcesses
from campaign.supervisor.output import OutputReader
from campaign.supervisor.step_source import StepSource
from campaign.supervisor.watch import ProgressWatch

log = logging.getLogger(__name__)

TICK = 0.25
SETTLE_SECONDS = 0.5  # after one rank fails, for the others to print their errors
LAUNCHER_SECONDS = 5  # after the last rank, for the launcher to pass on the rest of the output
EXIT_FILES_SECONDS = 1200  # to wait for the disk, if only the shims' files can tell that no rank failed
UNPARSED_SECONDS = 1800  # for which the watchdog gives no verdict after the log's parser has failed
WATCHDOG_EXIT = 124
_KEEPS_ITS_WORK = ("walltime", "preempted", "signalled", "stopped")  # kinds of interruption


class AttemptRunner:
    """Runs one attempt. `on_cold_start` hears why a rank could not be forked."""

    def __init__(
        self,
        spec: AttemptSpec,
        agents: AgentPool,
        job_log: JobLog,
        job: JobHooks,
        on_cold_start: Callable[[ColdStart], None],
    ) -> None:
        self._spec, self._agents, self._job_log, self._job = spec, agents, job_log, job
        self._on_cold_start = on_cold_start
        self._plan = LaunchPlan(spec, agents)
        self._interruption: Interruption | None = None
        self._was_asked = self._stop_file_due = False
        self._hang: str | None = None
        self._end_by = float("inf")  # on the supervising loop's clock
        self._saves_told = 0
        self._storage_errors: set[str] = set()  # that have been logged

    def run(self) -> Outcome:
        self._start()
        try:
            self._supervise()
            outcome = self._conclude()
        finally:
            clean = self._tear_down()
        return replace(outcome, clean=clean, failure_save=self._saver.result)

    def _start(self) -> None:
        spec, plan, agents = self._spec, self._plan, self._agents
        launches = plan.write()
        self._reports = agents.begin_attempt(plan.attempt_id)
        self._watch = ProgressWatch(agents, spec.hosts, self._reports, spec.watchdog)
        reader = LogReader(spec.hosts, spec.stage.ranks_per_node, spec.stage.signatures, agents.addresses())
        drill = FaultInjector(spec, plan, agents, self._job.record_drill)
        listeners = (self._watch.take_reading, self._job.take_reading, drill.take_reading)
        start_over = (self._watch.start_over, self._job.start_over)
        trainer = self._watch.progress.trainer
        steps = StepSource(trainer, listeners, start_over, self._job.take_mirror_step, self._job.take_metrics)
        self._saver = FailureSaveLeader(
            spec,
            plan.attempt_id,
            agents,
            self._job,
            self._watch.progress,
            self._exited_ranks,
            lambda: self._output.diagnose(1),
        )

        def take_report(report: TrainerReport) -> None:
            self._saver.take_report(report)
            steps.take_report(report)

        self._reports.take_trainer_report = take_report
        self._output = OutputReader(self._job_log, reader, steps.take_logged, steps.take_logged_metrics)
        try:
            self._processes = LauncherProcesses(launches, self._output.sink, agents.news)
        except BaseException:
            self._output.close(writers_are_dead=True)
            raise
        finally:
            os.close(self._output.sink)
        self._exits = RankExits(plan, agents, self._reports, self._processes)

    def _supervise(self) -> None:
        """Returns when the attempt is over, one way or another."""
        awake, news = AwakeClock(), self._agents.news
        while not self._processes.ended and awake.tick() < self._end_by:
            news.clear()
            self._agents.log_problems()
            try:
                if self._is_over(awake.now):
                    return
            except OSError as error:
                self._note_storage_error("Supervising goes on after a storage error", error)
            clock.wait(news, max(0, min(TICK, self._end_by - awake.now)))

    def _is_over(self, now: float) -> bool:
        """One turn of the supervising loop."""
        exits = self._exits.so_far()
        self._pass_on_reports()
        self._job.poll(self._watch.progress)
        if interruption := self._job.interruption(self._watch.progress):
            self._interrupt(interruption)
            if interruption.urgent:
                if self._was_asked and interruption.kind in _KEEPS_ITS_WORK:
                    self._saver.run()
                return True
        if len(exits) == self._plan.shims:
            self._end_by = min(self._end_by, now + LAUNCHER_SECONDS)
            return False
        failures = self._exits.failures(exits)
        if (failures or self._saver.is_awaited) and self._saver.run():
            return False  # that took time, so look afresh
        if failures and (not interruption or self._saver.has_saved):
            self._end_by = min(self._end_by, now + SETTLE_SECONDS)
            return failures[0].signal is not None and self._all_have_reported(exits)
        if self._agents.silent(self._spec.hosts) or self._is_hung(now):
            self._saver.run()
            return True
        return False

    def _exited_ranks(self) -> list[int]:
        """Where the launched processes start the ranks themselves, their numbers are not the trainer's."""
        return [each.rank for each in self._exits.so_far()] if self._spec.stage.launch == "ranks" else []

    def _note_storage_error(self, what: str, error: OSError) -> None:
        level = logging.DEBUG if what in self._storage_errors else logging.WARNING
        self._storage_errors.add(what)
        log.log(level, "%s: %s", what, error)

    def _pass_on_reports(self) -> None:
        while self._reports.cold_starts:
            self._on_cold_start(self._reports.cold_starts.popleft())
        self._watch.progress.names_epochs |= self._output.names_epochs
        trainer = self._watch.progress.trainer
        for stall in (trainer.stalls if trainer.name else self._output.logged_stalls)[self._saves_told :]:
            self._saves_told += 1
            self._job.take_stall(stall)

    def _all_have_reported(self, exits: Sequence[RankExit]) -> bool:
        """Whether each rank has ended, or has just printed a traceback."""
        since = clock.monotonic() - SETTLE_SECONDS
        printed = {rank for rank, when in self._reports.traceback_at.copy().items() if when > since}
        return len(printed.union(ending.rank for ending in exits)) == self._plan.shims

    def _is_hung(self, now: float) -> bool:
        job, watch, output = self._job, self._watch, self._output
        now = watch.watchdog_time(now)
        phases = [output.announced] if output.announced else []
        watch.progress.announced_save |= output.announced == "save"
        if job.saving:
            phases.append("save")
        watch.observe(now, output.bytes_read, job.checkpoints_committed, phases)
        watch.observe_bars(now, output.bar_advances)
        watch.observe_disk(now, job.grew_at)
        for host, reason in watch.read_beats(now).items():
            job.record_straggler(host, reason)
        if watch.collectives_moved_at == now:
            output.forget_errors(older_than=self._agents.longest_lag)
        if lost := self._agents.revive(self._spec.hosts):
            log.info(describe_loss(lost))
        unparsed_at = output.unparsed_at
        if unparsed_at is not None and clock.monotonic() - unparsed_at < UNPARSED_SECONDS:
            return False
        if self._interruption and self._spec.stage.grace:
            return False  # a save may be silent, and the grace period has an end of its own
        self._hang = watch.hang(now)
        return self._hang is not None

    def _interrupt(self, interruption: Interruption) -> None:
        asks = self._interruption is None and not interruption.urgent
        self._interruption, self._was_asked = interruption, self._was_asked or asks
        if asks:
            log.info(f"{interruption.reason} Asking the command to save and leave.")
        if asks or self._stop_file_due:
            self._write_stop_file()
        if asks and (name := self._spec.stage.signal or interruption.signal):
            self._agents.tell(self._plan.hosts, {"do": "warn", "mark": self._plan.attempt_id, "signal": name})

    def _write_stop_file(self) -> None:
        try:
            self._plan.stop_file.touch()
            self._stop_file_due = False
        except OSError as error:
            self._stop_file_due = True
            self._note_storage_error("The stop file could not be written, and will be tried again", error)

    def _exit_code(self, exits: Sequence[RankExit]) -> int:
        return WATCHDOG_EXIT if self._hang else self._exits.exit_code(exits)

    def _final_exits(self) -> list[RankExit]:
        """If the launcher says that all is well, a shim's file that cannot be read may yet say otherwise."""
        deadline = clock.monotonic() + EXIT_FILES_SECONDS
        while True:
            exits = self._exits.so_far()
            in_doubt = self._exits.unreadable and len(exits) < self._plan.shims
            seems_well = all(status == 0 for status in self._processes.statuses)
            if not (in_doubt and seems_well) or clock.monotonic() > deadline:
                return exits
            self._agents.confirm_lease()
            clock.sleep(1)

    def _conclude(self) -> Outcome:
        agents, progress = self._agents, self._watch.progress
        ranks: list[RankState] = []
        silent: list[str] = []
        exits = self._final_exits()
        if self._processes.ended:
            self._output.drain(1)
        cut_short = self._interruption is not None and self._interruption.urgent
        if self._watch.hung_ranks is not None:
            ranks = self._watch.hung_ranks
        elif self._exit_code(exits) not in (0, NOT_FINISHED) and not cut_short:
            ranks, silent = self._inspect_nodes()
            exits = self._exits.so_far()
        code = self._exit_code(exits)
        exits = self._exits.unmasked(exits)
        if self._plan.shims > 1:
            exits = self._output.attribute(exits)
        from_log = self._output.diagnose(0 if code == NOT_FINISHED else code)
        if code in (0, NOT_FINISHED):
            return self._explained(Outcome(code, from_log, self._final_interruption(code), progress), exits)
        diagnosis = self._diagnose(from_log, exits, ranks, silent)
        if self._hang:
            self._dump_stacks(ranks)
        launched = bool(exits or self._reports.ranks_started) or not agents.hears_all(self._plan.hosts)
        outcome = Outcome(code, diagnosis, self._final_interruption(code), progress, launched=launched)
        return self._explained(outcome, exits)

    def _explained(self, outcome: Outcome, exits: Sequence[RankExit]) -> Outcome:
        """With what the exit code does not show."""
        hidden = next(iter(self._exits.hidden.values()), None)
        outcome = replace(outcome, hidden_failure=hidden, uncaught_exception=self._has_crash_file())
        if outcome.exit_code == 0 and not hidden:
            return replace(outcome, hides_nothing=self._plan.command.shows_every_failure)
        programs, command = self._exits.programs_on_way_out(exits), self._plan.command
        goes_on = any(map(command.may_go_on_after, programs)) if programs else command.may_go_on_after(None)
        return replace(outcome, on_way_out=bool(programs), rest_may_not_have_run=goes_on)

    def _has_crash_file(self) -> bool:
        """The hook leaves it. If the disk cannot tell, the answer is yes, so that the log decides."""
        try:
            return storage.exists(str(self._spec.folder / "crashed"))
        except OSError as error:
            self._note_storage_error("It is not known whether a Python crashed", error)
            return True

    def _inspect_nodes(self) -> tuple[list[RankState], list[str]]:
        """The ranks' states and the silent hosts. Ranks often notice a dead peer before we do."""
        agents, hosts = self._agents, self._spec.hosts
        ranks, _ = self._watch.inspect(timeout=min(agents.silence_limit, 60) + 5)
        if not agents.silent(hosts):
            return ranks, []
        # Nodes that were lost together are not all overdue yet.
        return ranks, agents.silent(hosts, longer_than=agents.silence_limit - 2 * agents.beat)

    def _diagnose(
        self, from_log: Diagnosis, exits: list[RankExit], ranks: list[RankState], silent: list[str]
    ) -> Diagnosis:
        agents, connected = self._agents, list(self._agents.connected())
        everyone = agents.is_everyone(agents.silent(agents.machine.hosts, 3 * agents.beat), connected)
        # Of two nodes that lose each other, the one that cannot reach the scheduler is the one cut off.
        alone = bool(silent) and len(connected) <= 2 and not self._job.scheduler_answers()
        seen = Observations(
            hosts=self._spec.hosts,
            world=self._plan.shims,
            log=from_log,
            exits=exits,
            ranks=ranks,
            silent=silent,
            isolated=everyone or alone,
            hang=self._hang,
            wrapped=self._spec.stage.launch != "ranks",
            signatures=self._spec.stage.signatures,
        )
        return diagnose(seen)

    def _dump_stacks(self, ranks: Sequence[RankState]) -> None:
        """Into the log: those of a few hosts that hold the others up, and of one that waits."""
        holding = [rank.host for rank in holding_up(ranks)]
        waiting = [rank.host for rank in ranks if rank.waiting]
        hosts = holding[:4] + waiting[:1] or self._spec.hosts[:2]
        self._agents.tell(hosts, {"do": "dump", "mark": self._plan.attempt_id})
        clock.sleep(SETTLE_SECONDS)

    def _final_interruption(self, code: int) -> Interruption | None:
        """The ranks may be quicker than we are to see a signal or the deadline, so the job is asked again."""
        if self._interruption:
            return self._interruption
        late = self._job.interruption(self._watch.progress)
        explains_the_exit = late and (code == NOT_FINISHED or (code != 0 and late.kind == "signalled"))
        return late if explains_the_exit else None

    def _tear_down(self) -> bool:
        """Returns whether no rank is left for certain."""
        agents, plan = self._agents, self._plan
        hosts = list(dict.fromkeys(self._spec.hosts + plan.hosts))
        agents.begin_attempt("")
        self._processes.end(patience=0 if agents.hears_all(hosts) else 2)
        clean = agents.kill_ranks(hosts, plan.attempt_id)
        if not clean:
            clean = processes.end_all(plan.attempt_id) and agents.machine.virtual
        self._output.close(writers_are_dead=clean)
        self._pass_on_reports()
        agents.log_problems()
        try:
            plan.file.unlink()
        except OSError as error:
            self._note_storage_error(f"{plan.file} could not be removed", error)
        return clean

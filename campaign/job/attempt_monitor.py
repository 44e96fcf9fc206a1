"""The job's side of a running attempt: it reads commands, reports progress, and says when to stop."""

import collections
import logging
import math
import statistics
from collections.abc import Callable
from dataclasses import replace

from campaign.base import clock
from campaign.base.disk import write_text
from campaign.base.polling import PollTimer
from campaign.base.storage import optional, retrying
from campaign.chain.environment import output_places
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.write_activity import WriteActivity
from campaign.job.attempt_spec import DEADLINE_FILE, INTERVAL_FILE, checkpoint_interval
from campaign.job.exit_conditions import ExitConditions
from campaign.job.loss_monitor import LossMonitor
from campaign.job.metric_monitor import MetricMonitor
from campaign.job.node_checks import NodeChecks
from campaign.job.start_monitor import StartMonitor
from campaign.job.step_tracker import StepTracker
from campaign.journal.curves import CurveWriter
from campaign.journal.events import Event, FaultInjected, HostIncident
from campaign.journal.progress_file import LONGEST_INTERVAL_SECONDS, ProgressReport, write_progress
from campaign.logs.progress import Reading
from campaign.policy.failure_save import SaveTerms, time_allowed
from campaign.policy.grace import CommandActivity, GracePeriod
from campaign.spec.changes import alters_result
from campaign.supervisor.attempt import AttemptSpec, Interruption
from campaign.supervisor.watch import TrainingProgress

ADVICE_SECONDS = 600  # between two updates of the advised interval, if no save comes first
PAUSE_SECONDS = 5  # without a step, after which it is worth looking whether the command writes

log = logging.getLogger(__name__)


class AttemptMonitor:
    """The supervisor calls `poll` a few times a second. What that cannot write now, it writes later.

    The `take_` and `record_` methods may be called on the output's thread, so they touch no disk.
    """

    def __init__(
        self,
        run: StageRun,
        spec: AttemptSpec,
        conditions: ExitConditions,
        nodes: NodeChecks,
        committer: CheckpointCommitter,
        losses: LossMonitor,
        request_reconcile: Callable[[], None],
    ) -> None:
        self.save_stalls: list[float] = []  # as the trainer reports them
        self.steps = StepTracker()
        self.began_at, self.ended_at = clock.monotonic(), float("inf")
        self._run, self._spec, self._conditions, self._nodes = run, spec, conditions, nodes
        self._committer, self._losses, self._request_reconcile = committer, losses, request_reconcile
        self._curve = CurveWriter(run.dir.curve(run.name, spec.number))
        self._metrics = MetricMonitor(run, spec.number, losses)
        self._start = StartMonitor(run, spec.number, committer)
        self._unrecorded: collections.deque[Event] = collections.deque()
        self._commands_timer = PollTimer(0.25, 2)
        self._progress_timer = PollTimer(0.5, LONGEST_INTERVAL_SECONDS)
        self._reported: ProgressReport | None = None
        self._advised: tuple[float, object] = (0.0, None)  # when the interval was worked out, and from what
        self._deadline_told = int(spec.env["CAMPAIGN_DEADLINE"])
        self._commands_seen = (run.state.commands.last, run.state.plans.revision)
        self._commits_seen = (committer.commits, run.generation.doubted)
        self._request: tuple[Interruption, GracePeriod] | None = None
        self._commits_when_asked: int | None = None
        staging, places = spec.folder / "staging", list(output_places(run.dir, run.version).values())
        self._outputs = WriteActivity([staging / "outputs"], self._checkpoint_paths, places)
        self._saves = WriteActivity([run.checkpoint_folder, staging], self._settled_paths)

    def _checkpoint_paths(self) -> list[str]:
        folder, names = self._run.checkpoint_folder, self._run.generation.checkpoints.values()
        return [f"{folder}/{name}" for name in names]

    def _settled_paths(self) -> list[str]:
        return [str(self._spec.folder / "staging" / "outputs"), *self._checkpoint_paths()]

    @property
    def checkpoints_committed(self) -> int:
        return self._committer.commits

    @property
    def saving(self) -> bool:
        return self._committer.saving or self._saves.unfinished

    @property
    def grew_at(self) -> float | None:
        return max(filter(None, (self._saves.grew_at, self._outputs.grew_at)), default=None)

    @property
    def saved_on_request(self) -> bool:
        return self._commits_when_asked is not None and self._committer.commits > self._commits_when_asked

    def scheduler_answers(self) -> bool:
        return self._nodes.scheduler_answers()

    def take_reading(self, reading: Reading) -> None:
        self.steps.take(reading, clock.monotonic())
        if reading.reward is None or reading.loss is not None:
            self._curve.add(reading.step, reading.loss, reading.grad_norm)
        self._losses.take(reading)
        self._metrics.take_reading(reading)
        self._start.take(reading)
        self._committer.steps.take(reading.step, reading.loss)

    def take_metrics(self, step: int | None, values: dict[str, float]) -> None:
        self._metrics.take(step, values)

    def start_over(self) -> None:
        self.steps = StepTracker()
        self._losses.start_over()
        self._start.start_over()
        self._committer.steps.begin()

    def take_mirror_step(self, step: int) -> None:
        self._losses.resume_at(step)

    def take_stall(self, seconds: float) -> None:
        self.save_stalls.append(seconds)

    def failure_save_terms(self, progress: TrainingProgress) -> SaveTerms | str:
        generation, trainer, losses = self._run.generation, progress.trainer, self._losses
        found = self._conditions.check(self._run.stage, self._run.state.commands)
        if found and found.kind == "superseded":
            return "a later job has taken over"
        if generation.pending_rollback is not None:
            return "it is being rolled back"
        if losses.diverged or trainer.origins or trainer.rejected:
            return "training has diverged"
        if losses.trusted_until is not None:
            return "the guard doubts the latest steps"
        newest, now = max(generation.checkpoints, default=0), clock.now()
        unsaved = now - max(self._run.attempts[-1].started, generation.committed_at.get(newest, 0))
        seconds = time_allowed(unsaved, self._conditions.deadline - now, self._conditions.is_being_killed)
        return SaveTerms(seconds, newest, generation.suspect_hosts)

    def expect_failure_save(self, step: int) -> None:
        self._committer.saved_on_failure = step

    def record_drill(self, index: int, host: str) -> None:
        self._unrecorded.append(FaultInjected(index=index, host=host))
        log.info("Drill: %s on %s.", self._run.stage.drill[index].fault, host)

    def record_straggler(self, host: str, reason: str) -> None:
        incident = HostIncident(
            host=host, verdict="slow", weight=0.5, reason=reason, attempt=self._spec.number
        )
        self._unrecorded.append(incident)
        log.info("%s is a straggler. %s", host, reason)

    def poll(self, progress: TrainingProgress) -> None:
        """Read new commands, write down what has happened, and look whether the command writes."""
        if self._commands_timer.due():
            with optional("read new commands"):
                self._run.state.refresh_commands()
        if not self._conditions.is_superseded():
            with optional("write to the journal"):
                self._record_events()
                self._start.check(progress, self.began_at)
                self._follow_changes()
            with optional("write the attempt's progress"):
                self._report(progress)
                self._advise()
                self._pass_on_deadline()
        self._watch_writes()

    def note_end(self) -> None:
        self.ended_at = clock.monotonic()

    def flush(self, progress: TrainingProgress) -> None:
        """Once the ranks are gone: write all that is left, and wait for the storage if need be."""
        self._record_events()
        self._start.check(progress, self.began_at, self.ended_at)
        retrying(self._report)(progress, force=True)

    def interruption(self, progress: TrainingProgress) -> Interruption | None:
        """Why the command should leave, if it should. It is `urgent` once the time to save is over."""
        found = self._conditions.check(self._run.stage, self._run.state.commands) or self._update()
        generation = self._run.generation
        if found and found.kind == "superseded":
            return found
        if generation.pending_rollback is not None:
            return Interruption("rollback", generation.rollbacks[-1].event.reason, urgent=True)
        if why := self._committer.unrecognised.started_over():
            return Interruption("started-over", why, urgent=True)
        if self._losses.diverged:
            return Interruption("diverged", "The loss has diverged.", urgent=True)
        now, commits = clock.monotonic(), self._committer.commits
        if found and not self._request:
            self._request = (found, GracePeriod(self._run.stage, now, commits))
            self._commits_when_asked = commits
            self._committer.expect_save()
        if not self._request:
            return None
        first, grace = self._request
        found = found or first  # a trainer that was asked to leave does, even if the stop has been lifted
        seen = CommandActivity(
            commits,
            max(generation.checkpoints, default=None),
            progress.step,
            self.saving,
            self._saves.grew_at,
            is_trainer=progress.trainer.name is not None,
        )
        has_deadline = found.kind in ("walltime", "preempted")
        if expired := grace.expired(now, seen, self._conditions.is_being_killed, has_deadline):
            log.debug("Ending the command, as %s.", expired)
        return replace(found, urgent=found.urgent or expired is not None)

    def must_leave(self) -> bool:
        return self._conditions.check(self._run.stage, self._run.state.commands) is not None

    def request_from_outside(self) -> Interruption | None:
        """A signal or the deadline, which a trainer can see and obey before we ask it to."""
        found = self._conditions.check(self._run.stage, self._run.state.commands)
        return found if found and found.kind in ("signalled", "walltime") else None

    def _update(self) -> Interruption | None:
        old = self._run.version
        new = self._run.state.plans.stages.get(old.stage.name, old)
        if new.revision != old.revision and alters_result(old.stage, new.stage):
            return Interruption("updated", "The stage was updated.")
        if new.source_revision > old.revision and self._run.generation.checkpoints:
            return Interruption("updated", "The source was updated.")
        return None

    def _record_events(self) -> None:
        while self._unrecorded:
            self._run.record(self._unrecorded[0])
            self._unrecorded.popleft()
        self._losses.record_notices()
        self._metrics.record_warnings()

    def _follow_changes(self) -> None:
        """A command or a plan may be for the queue, and a checkpoint may be what another stage waits for."""
        state = self._run.state
        if self._commands_seen != (commands := (state.commands.last, state.plans.revision)):
            state.refresh()  # a rollback by hand is in the journal
            self._request_reconcile()
            self._commands_seen = commands
        if self._commits_seen != (commits := (self._committer.commits, self._run.generation.doubted)):
            if state.plans.has_checkpoint_readers(self._run.name):
                self._request_reconcile()
            self._losses.save_memory()
            self._progress_timer.hurry()  # `artifacts prune` goes by the doubt that it reports
            self._commits_seen = commits

    def _report(self, progress: TrainingProgress, force: bool = False) -> None:
        is_first_step = progress.step is not None and (self._reported is None or self._reported.step is None)
        if not (self._progress_timer.due() or is_first_step or force):
            return
        agents = self._nodes.agents
        self._reported = ProgressReport(
            attempt=self._spec.number,
            time=clock.now(),
            slot=self._run.slot,
            step=progress.step,
            stepped_at=clock.now() - self.steps.seconds_since_step(clock.monotonic()),
            total=progress.total,
            loss=None if progress.loss is None else str(progress.loss),
            rate=self.steps.rate(clock.monotonic()),
            nodes_heard=len(agents.connected()) - len(agents.silent(agents.machine.hosts, 3 * agents.beat)),
            trusted_until=self._losses.trusted_until,
            phase=progress.trainer.phase,
            metrics={name: value for name, value in progress.trainer.metrics.items() if math.isfinite(value)},
        )
        self._curve.flush(is_last=force)
        write_progress(self._run.dir.progress_file(self._run.name), self._reported)
        self._metrics.flush(is_last=force)

    def _advise(self) -> None:
        (when, known), can = self._advised, self._run.attempts[-1].can
        if (len(self.save_stalls), can) != known or clock.monotonic() - when > ADVICE_SECONDS:
            recent = self.save_stalls[-5:]
            seconds = checkpoint_interval(self._run, statistics.median(recent) if recent else None, can)
            write_text(self._spec.folder / INTERVAL_FILE, f"{seconds:.10g}\n")
            self._advised = (clock.monotonic(), (len(self.save_stalls), can))

    def _pass_on_deadline(self) -> None:
        """For a trainer that keeps to the deadline by itself, and would leave too soon or too late."""
        if (deadline := int(self._conditions.deadline)) != self._deadline_told:
            write_text(self._spec.folder / DEADLINE_FILE, f"{deadline}\n")
            self._deadline_told = deadline

    def _watch_writes(self) -> None:
        """Writes matter only in a pause or a grace period, and looking for them loads the file system."""
        limit = self._run.stage.watchdog.step
        pause = max(PAUSE_SECONDS, 1.5 * self.steps.usual_gap)
        is_paused = self.steps.seconds_since_step(clock.monotonic()) > (
            min(pause, limit / 4) if limit else pause
        )
        for activity in (self._saves, self._outputs):
            if is_paused or self._request:
                activity.poll(urgent=bool(self._request or limit))
            else:
                activity.suspend()

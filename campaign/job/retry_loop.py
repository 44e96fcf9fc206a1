"""Runs attempts, one after another, until the job has a reason to leave."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import Record
from campaign.base.disk_space import wait_for_disk_space
from campaign.base.job_log import JobLog
from campaign.base.polling import PollTimer
from campaign.base.storage import optional, retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.cleanup import clear_abandoned_saves
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.folder_lock import FolderInUse, claim_folder
from campaign.checkpoints.held_copies import CannotHold, clear_unfinished_copies
from campaign.checkpoints.resume import NothingToResume, make_checkpoint_folder, prepare_resume
from campaign.checkpoints.verification import Verifier
from campaign.job.attempt_end import PreparedAttempt, finish_attempt
from campaign.job.attempt_monitor import AttemptMonitor
from campaign.job.attempt_spec import attempt_spec, last_imported
from campaign.job.env_pack import Packer
from campaign.job.exit_conditions import ExitConditions
from campaign.job.inputs import InputUnusable, check_inputs, input_paths
from campaign.job.late_interruption import interruption_in_hindsight
from campaign.job.lease_holder import LeaseHolder
from campaign.job.loss_monitor import LossMonitor
from campaign.job.mirror_offer import MirrorOffer
from campaign.job.node_checks import NodeChecks, ProbeUnusable
from campaign.job.output_places import OutputPlaces
from campaign.job.pair_tester import PairTester
from campaign.job.spread_hasher import SpreadHasher
from campaign.journal.events import AttemptStarted, StageFailure, StepsAdvanced
from campaign.node.threads import log_failures
from campaign.plan.folder_mirror import prepare_own_folder
from campaign.plan.source_repair import prepare_source
from campaign.policy.job_exit import ExitKind, JobExit
from campaign.policy.recovery import Decision
from campaign.supervisor.attempt import Interruption, Outcome
from campaign.supervisor.attempt_runner import AttemptRunner
from campaign.supervisor.launching import LauncherMissing
from campaign.supervisor.node_preparer import NodePreparer

_ENDS_THE_JOB = ("walltime", "preempted", "signalled", "stopped", "superseded")
_NEEDS_A_PERSON = (NothingToResume, InputUnusable, CannotHold, LauncherMissing, FolderInUse, ProbeUnusable)
_NO_HOSTS_FAULT = (Cause.NONE, Cause.SOFTWARE)
_HANDOVER_KINDS: dict[Cause, ExitKind] = {Cause.BAD_HOST: "short", Cause.WALLTIME: "walltime"}

log = logging.getLogger(__name__)


class RetryLoop:
    """Each turn checks the inputs and the nodes, picks a checkpoint, launches, and acts on how that ended.

    `campaign launch` sets `amend`, to overrule decisions that need a chain, and `steps_are_progress`, since
    its command need not save.
    """

    def __init__(
        self,
        run: StageRun,
        holder: LeaseHolder,
        conditions: ExitConditions,
        nodes: NodeChecks,
        job_log: JobLog,
        request_reconcile: Callable[[], None] = lambda: None,
        amend: Callable[[Decision], Decision] = lambda decision: decision,
        steps_are_progress: bool = False,
    ) -> None:
        self.ranks_are_gone = True  # no rank of this job can still be running
        self.has_launched = False
        self.last_exit_code = 1
        self._run, self._holder, self._conditions, self._nodes = run, holder, conditions, nodes
        self._job_log, self._request_reconcile = job_log, request_reconcile
        self._amend, self._steps_are_progress = amend, steps_are_progress
        self._inputs: dict[str, Path] | None = None
        self._input_lineage: Record = {}
        self._probe_next = True
        self._commands_timer = PollTimer(0.1, 2)
        self._hasher = SpreadHasher(nodes.agents)
        self._verifier = Verifier(self._hasher)
        self._packer = Packer(self._must_leave)
        self._preparer = NodePreparer(nodes.agents, log.info)
        self._mirror = MirrorOffer(nodes.agents)
        self._pairs = PairTester(nodes, self._packer, self._preparer, self._must_leave)

    def run(self, fence_first: bool) -> JobExit:
        """`fence_first`: wait until the ranks of the lease's last holder, which may still run, are ended."""
        fence_seconds = self._nodes.agents.fence_seconds
        delay = fence_seconds if fence_first else 0
        try:
            while not (leaving := self._pause(delay)):
                self._run = self._run.latest()
                attempt = self._prepare()
                if isinstance(attempt, JobExit):
                    return attempt
                outcome = self._in_hindsight(attempt, self._launch(attempt))
                diagnosis, decision = finish_attempt(attempt, outcome, self._nodes, self._amend)
                if leaving := self._exit_after(outcome, diagnosis, decision):
                    return leaving
                self._mirror.note_end(attempt.spec.number, doubted=attempt.losses.trusted_until is not None)
                self._probe_next = diagnosis.cause not in _NO_HOSTS_FAULT
                if outcome.progress.step is None and not self._run.attempts[-1].progressed:
                    self._verifier.forget()
                self._holder.renew(self._run.slot, self._run.job)
                delay = decision.delay if self.ranks_are_gone else max(decision.delay, fence_seconds)
        except _NEEDS_A_PERSON as error:
            return self._fail(str(error))
        finally:
            self._preparer.close()
        return leaving

    def _interruption(self, fresh: bool = False) -> Interruption | None:
        log_failures()
        if fresh:
            self._holder.look()
        if fresh or self._commands_timer.due():
            with optional("read new commands"):
                self._run.state.refresh_commands()
        return self._conditions.check(self._run.stage, self._run.state.commands)

    def _must_leave(self) -> bool:
        return self._interruption() is not None

    def _pause(self, seconds: float) -> JobExit | None:
        """Wait so long, unless a reason to leave comes first."""
        end = clock.monotonic() + seconds
        while clock.monotonic() < end and not self._must_leave():
            clock.sleep(0.1)
        found = self._interruption(fresh=True)
        return JobExit(found.kind, found.reason) if found else None

    def _fail(self, reason: str) -> JobExit:
        self._holder.lease.check()
        self._run.record(StageFailure(reason=reason))
        return JobExit("failed", reason)

    def _prepare(self) -> PreparedAttempt | JobExit:
        """The nodes come before the inputs and the checkpoint, since they help to verify those."""
        run, lease, nodes = self._run, self._holder.lease, self._nodes
        make_checkpoint_folder(run)
        claim_folder(run.state, run.stage, self._must_leave)
        prepare_source(run.dir, run.version)
        prepare_own_folder(run)
        shortage = nodes.choose(run, self._probe_next, self._must_leave)
        if not shortage and not self._must_leave() and self._pairs.test_once(run, lease):
            shortage = nodes.choose(run, False, self._must_leave)
        if leaving := self._pause(0) or (JobExit("short", shortage) if shortage else None):
            return leaving
        self._hasher.hosts = (*nodes.pool.active, *nodes.pool.spares)
        if (inputs := input_paths(run, self._hasher)) != self._inputs:
            self._inputs, self._input_lineage = inputs, check_inputs(run, inputs, self._hasher)
        committer = CheckpointCommitter(run, lease, self._verifier, self._input_lineage)
        resume = prepare_resume(run, lease, committer, self._verifier)
        losses = LossMonitor(run, resume.step if resume else 0)
        deadline = self._conditions.deadline
        mirror_since = self._mirror.decide(run, len(nodes.pool.active))
        spec = attempt_spec(run, lease, nodes.pool.active, inputs, resume, deadline, mirror_since)
        pack = self._packer.pack(run, spec)
        used = last_imported(run)
        ready = self._preparer.prepare(spec.stage, spec.hosts, spec.command, pack, self._must_leave, used)
        spec = replace(spec, ready=ready)
        if spec.stage.pack and (leaving := self._pause(0)):
            return leaving
        monitor = AttemptMonitor(
            run, spec, self._conditions, nodes, committer, losses, self._request_reconcile
        )
        return PreparedAttempt(
            run,
            lease,
            spec,
            resume,
            list(inputs.values()),
            self._input_lineage,
            self._hasher,
            committer,
            losses,
            monitor,
            OutputPlaces(run, lease),
        )

    def _launch(self, attempt: PreparedAttempt) -> Outcome:
        """Returns when the ranks have been ended, and their last checkpoint is committed."""
        run, lease, committer = attempt.run, attempt.lease, attempt.committer
        self._record_start(attempt)
        first_lease = lease.number - 2 if self.has_launched else 1
        committer.start(lambda: attempt.losses.trusted_until, functools.partial(_clean_up, run, first_lease))
        self.ranks_are_gone, self.has_launched = False, True
        try:
            runner = AttemptRunner(
                attempt.spec,
                self._nodes.agents,
                self._job_log,
                attempt.monitor,
                self._preparer.take_cold_start,
            )
            outcome = retrying(runner.run)()  # it raises a storage error only before anything runs
        except BaseException:
            committer.stop()
            raise
        attempt.monitor.note_end()
        self.ranks_are_gone, self.last_exit_code = outcome.clean, outcome.exit_code
        wait_for_disk_space(lease.folder, self._conditions.signalled)
        committer.finish(outcome.progress.first_step)
        lease.check()
        attempt.monitor.flush(outcome.progress)
        reached = max(earlier.step or 0 for earlier in run.attempts)
        if self._steps_are_progress and (outcome.progress.step or 0) > reached:
            run.record(StepsAdvanced())
        return outcome

    def _in_hindsight(self, attempt: PreparedAttempt, outcome: Outcome) -> Outcome:
        agents, told = self._nodes.agents, float(attempt.spec.env["CAMPAIGN_DEADLINE"])
        may_be_warned = bool(agents.signals or agents.without_heartbeat)
        found = interruption_in_hindsight(attempt.run, outcome, self._conditions, told, may_be_warned)
        return replace(outcome, interruption=found)

    def _record_start(self, attempt: PreparedAttempt) -> None:
        run, hosts, resume = attempt.run, attempt.spec.hosts, attempt.resume
        start = "with no checkpoint to resume from" if run.attempts else "from the start"
        mirror = ", unless the mirror has a later step" if self._mirror.is_open else ""
        shown = ", ".join(hosts) if len(hosts) <= 8 else f"{len(hosts)} nodes"
        log.info(
            "Attempt %d on %s, %s.",
            attempt.spec.number,
            shown,
            (f"from {resume.path.name}" if resume else start) + mirror,
        )
        run.record(
            AttemptStarted(
                attempt=attempt.spec.number,
                revision=run.version.revision,
                hosts=hosts,
                spares=self._nodes.pool.spares,
                without_heartbeat=len(self._nodes.agents.without_heartbeat),
                resumed_from=resume.step if resume else None,
            )
        )

    def _exit_after(self, outcome: Outcome, diagnosis: Diagnosis, decision: Decision) -> JobExit | None:
        interruption = outcome.interruption
        if decision.action == "finish":
            return JobExit("done", "The stage is done.")
        if interruption and interruption.kind in _ENDS_THE_JOB:
            return JobExit(interruption.kind, interruption.reason)
        if decision.action == "stop":
            return self._fail(f"{decision.reason[0].upper()}{decision.reason[1:]}: {diagnosis.reason}")
        if decision.action == "handover":
            return JobExit(_HANDOVER_KINDS.get(diagnosis.cause, "unfinished"), diagnosis.reason)
        return None


def _clean_up(run: StageRun, first_lease: int) -> None:
    """Deleting a large folder takes a while, so this runs beside the attempt and not before it."""
    clear_abandoned_saves(run, first_lease)
    clear_unfinished_copies(run.state)

"""The process and node loops: attempts, one after another, until the job has a reason to leave."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import Record
from campaign.base.disk_space import wait_for_disk_space
from campaign.checkpoints.folder_lock import FolderInUse, claim_folder
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.job.attempt_end import Aftermath
from campaign.job.attempt_monitor import AttemptMonitor
from campaign.job.attempt_spec import assign
from campaign.job.committer import CheckpointCommitter
from campaign.job.context import Post
from campaign.job.env_pack import Packer
from campaign.job.loss_monitor import LossMonitor
from campaign.job.node_checks import NodePool, ProbeUnusable
from campaign.job.resume import NothingToResume, resume_point
from campaign.plan.inputs import InputUnusable, check_inputs, input_paths
from campaign.plan.source_snapshot import link_newcomers
from campaign.policy.recovery import Decision
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec, Outcome
from campaign.supervisor.attempt_runner import AttemptRunner
from campaign.supervisor.launching import LauncherMissing
from campaign.supervisor.node_preparer import NodePreparer

log = logging.getLogger(__name__)

_ENDS_THE_JOB = ("walltime", "signalled", "stopped", "superseded")
_NO_HOSTS_FAULT = (Cause.NONE, Cause.SOFTWARE, Cause.BAD_CHECKPOINT)


@dataclass(frozen=True)
class JobExit:
    kind: str  # done, failed, short (of nodes), yielded, unfinished, or that of an interruption
    reason: str
    exit_code: int = 1  # of the last attempt


class RetryLoop:
    """`amend` may overrule a decision. With `steps_are_progress`, progress needs no checkpoint."""

    def __init__(
        self,
        post: Post,
        agents: AgentPool,
        amend: Callable[[Decision], Decision] = lambda decision: decision,
        steps_are_progress: bool = False,
    ) -> None:
        self.pool = NodePool(post, agents)
        self.clean = True  # no rank of this job can still be running
        self.has_launched = False
        self._post, self._agents, self._amend = post, agents, amend
        self._steps_are_progress = steps_are_progress
        self._inputs: dict[str, Path] | None = None
        self._descent: Record = {}
        self._probe_next = True
        self._last_code = 1
        self._packer, self._preparer = Packer(post, self._must_leave), NodePreparer(agents, log.info)

    def run(self, fence_first: bool) -> JobExit:
        """`fence_first`: the lease's last holder did not promise that its ranks are gone."""
        post = self._post
        delay = self._agents.fence_seconds if fence_first else 0
        try:
            while True:
                if leaving := self._pause(delay):
                    return leaving
                post.declared = post.state.declared[post.declared.stage.name]
                result = self._one_attempt()
                if isinstance(result, JobExit):
                    return replace(result, exit_code=self._last_code)
                post.lease = post.lease.succeed(post.lease.holder)
                post.lease.clear_abandoned()
                delay = result if self.clean else max(result, self._agents.fence_seconds)
        except (NothingToResume, InputUnusable, LauncherMissing, FolderInUse, ProbeUnusable) as error:
            return self._fail(str(error))
        finally:
            self._preparer.close()

    def _must_leave(self) -> bool:
        self._agents.confirm_lease()
        return self._post.reason_to_leave() is not None

    def _fail(self, reason: str) -> JobExit:
        self._post.lease.check()
        self._post.record("failed", reason=reason)
        return JobExit("failed", reason)

    def _pause(self, seconds: float) -> JobExit | None:
        end = time.monotonic() + seconds
        while not (leaving := self._post.reason_to_leave()):
            if time.monotonic() >= end:
                return None
            time.sleep(min(0.1, seconds))
        return JobExit(leaving.kind, leaving.reason, self._last_code)

    def _one_attempt(self) -> JobExit | float:
        """Returns why the job leaves, or how long to wait before the next attempt."""
        post, pool = self._post, self.pool
        if (inputs := input_paths(post.state, post.declared)) != self._inputs:
            self._inputs, self._descent = inputs, check_inputs(post.state, post.declared.stage, inputs)
        keeper = CheckpointCommitter(post, self._descent)
        keeper.folder.mkdir(parents=True, exist_ok=True)
        claim_folder(post.state, post.declared.stage, lambda: post.reason_to_leave() is not None)
        link_newcomers(post.state.run, post.declared)
        enough = pool.choose(probe=self._probe_next)
        if leaving := self._pause(0):
            return leaving
        if not enough:
            return JobExit("short", pool.shortage)
        resume = resume_point(post, keeper)
        guard = LossMonitor(post, resume.step if resume else 0)
        assignment = assign(post, pool.active, inputs, resume, guard.environment())
        pack, hosts = self._packer.pack(assignment), assignment.hosts
        ready = self._preparer.prepare(assignment.stage, hosts, assignment.command, pack, self._must_leave)
        assignment = replace(assignment, ready=ready)
        if assignment.stage.pack and (leaving := self._pause(0)):
            return leaving
        oversight = AttemptMonitor(post, self._agents, keeper, guard, assignment.number)
        self._announce(assignment, resume)
        keeper.start(lambda: guard.trusted_until)
        self.clean, self.has_launched = False, True
        try:
            outcome = AttemptRunner(
                assignment, self._agents, post.log, oversight, self._preparer.take_cold_start
            ).run()
            self.clean, self._last_code = outcome.clean, outcome.exit_code
        finally:
            wait_for_disk_space(post.lease.folder, log.info, post.signalled)
            keeper.finish()
        post.lease.check()
        oversight.write_pulse(outcome.progress, force=True)
        reached = max(attempt.step or 0 for attempt in post.state.attempts(post.declared))
        if self._steps_are_progress and (outcome.progress.step or 0) > reached:
            post.record("progress")
        aftermath = Aftermath(
            post, pool, keeper, guard, assignment, outcome, resume, oversight.stalls, self._descent
        )
        return self._next(outcome, *aftermath.conclude(self._amend))

    def _announce(self, assignment: AttemptSpec, resume: FoundCheckpoint | None) -> None:
        post, hosts = self._post, assignment.hosts
        again = (
            "step 0, as there is no checkpoint to resume from" if post.state.attempts(post.declared) else ""
        )
        shown = ", ".join(hosts) if len(hosts) <= 8 else f"{len(hosts)} nodes"
        start = resume.path.name if resume else again or "the start"
        log.info(f"Attempt {assignment.number} on {shown}, from {start}.")
        post.record(
            "attempt-started",
            attempt=assignment.number,
            revision=post.declared.revision,
            hosts=hosts,
            spares=self.pool.spares,
            unheard=len(self._agents.without_heartbeat),
            resumed_from=resume and resume.step,
        )

    def _next(self, outcome: Outcome, diagnosis: Diagnosis, decision: Decision) -> JobExit | float:
        self._probe_next = diagnosis.cause not in _NO_HOSTS_FAULT
        interruption = outcome.interruption
        if decision.action == "finish":
            return JobExit("done", "The stage is done.")
        if interruption and interruption.kind in _ENDS_THE_JOB:
            return JobExit(interruption.kind, interruption.reason)
        if decision.action == "stop":
            return self._fail(f"{decision.reason[0].upper()}{decision.reason[1:]}: {diagnosis.reason}")
        if decision.action == "handover":
            kinds = {Cause.BAD_HOST: "short", Cause.WALLTIME: "walltime"}
            return JobExit(kinds.get(diagnosis.cause, "unfinished"), diagnosis.reason)
        return decision.delay

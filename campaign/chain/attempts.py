"""The process and node loops: attempts, one after another, until the job has a reason to leave."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from campaign.artifacts.layouts import Found
from campaign.base.disk import Record
from campaign.chain.assignment import assign
from campaign.chain.checkpoints import CheckpointKeeper
from campaign.chain.conclusion import Aftermath
from campaign.chain.guarding import AttemptGuard
from campaign.chain.inputs import InputUnusable, check_inputs, input_paths
from campaign.chain.nodes import NodePool, ProbeUnusable
from campaign.chain.oversight import AttemptOversight
from campaign.chain.packing import Packer
from campaign.chain.post import Post
from campaign.chain.resuming import NothingToResume, resume_point
from campaign.chain.room import wait_for_room
from campaign.chain.sharing import FolderInUse, claim_folder
from campaign.chain.source import link_newcomers
from campaign.policy.diagnosis import Cause, Diagnosis
from campaign.policy.recovery import Decision
from campaign.supervisor.attempt import Assignment, Attempt, Outcome
from campaign.supervisor.fleet import Fleet
from campaign.supervisor.launching import LauncherMissing
from campaign.supervisor.readiness import Readiness

_ENDS_THE_JOB = ("walltime", "signalled", "stopped", "superseded")
_NO_HOSTS_FAULT = (Cause.NONE, Cause.SOFTWARE, Cause.BAD_CHECKPOINT)


@dataclass(frozen=True)
class Departure:
    kind: str  # done, failed, short (of nodes), yielded, unfinished, or that of an interruption
    reason: str
    exit_code: int = 1  # of the last attempt


class AttemptLoop:
    """`amend` may overrule a decision. With `steps_are_progress`, progress needs no checkpoint."""

    def __init__(
        self,
        post: Post,
        fleet: Fleet,
        amend: Callable[[Decision], Decision] = lambda decision: decision,
        steps_are_progress: bool = False,
    ) -> None:
        self.pool = NodePool(post, fleet)
        self.clean = True  # no rank of this job can still be running
        self.has_launched = False
        self._post, self._fleet, self._amend = post, fleet, amend
        self._steps_are_progress = steps_are_progress
        self._inputs: dict[str, Path] | None = None
        self._descent: Record = {}
        self._probe_next = True
        self._last_code = 1
        self._packer, self._readiness = Packer(post, self._must_leave), Readiness(fleet, post.log.note)

    def run(self, fence_first: bool) -> Departure:
        """`fence_first`: the lease's last holder did not promise that its ranks are gone."""
        post = self._post
        delay = self._fleet.fence_seconds if fence_first else 0
        try:
            while True:
                if leaving := self._pause(delay):
                    return leaving
                post.declared = post.state.declared[post.declared.stage.name]
                result = self._one_attempt()
                if isinstance(result, Departure):
                    return replace(result, exit_code=self._last_code)
                post.lease = post.lease.succeed(post.lease.holder)
                post.lease.clear_abandoned()
                delay = result if self.clean else max(result, self._fleet.fence_seconds)
        except (NothingToResume, InputUnusable, LauncherMissing, FolderInUse, ProbeUnusable) as error:
            return self._fail(str(error))
        finally:
            self._readiness.close()

    def _must_leave(self) -> bool:
        self._fleet.hub.vouch()
        return self._post.reason_to_leave() is not None

    def _fail(self, reason: str) -> Departure:
        self._post.lease.check()
        self._post.record("failed", reason=reason)
        return Departure("failed", reason)

    def _pause(self, seconds: float) -> Departure | None:
        end = time.monotonic() + seconds
        while not (leaving := self._post.reason_to_leave()):
            if time.monotonic() >= end:
                return None
            time.sleep(min(0.1, seconds))
        return Departure(leaving.kind, leaving.reason, self._last_code)

    def _one_attempt(self) -> Departure | float:
        """Returns why the job leaves, or how long to wait before the next attempt."""
        post, pool = self._post, self.pool
        if (inputs := input_paths(post.state, post.declared)) != self._inputs:
            self._inputs, self._descent = inputs, check_inputs(post.state, post.declared.stage, inputs)
        keeper = CheckpointKeeper(post, self._descent)
        keeper.folder.mkdir(parents=True, exist_ok=True)
        claim_folder(post.state, post.declared.stage, lambda: post.reason_to_leave() is not None)
        link_newcomers(post.state.run, post.declared)
        enough = pool.choose(probe=self._probe_next)
        if leaving := self._pause(0):
            return leaving
        if not enough:
            return Departure("short", pool.shortage)
        resume = resume_point(post, keeper)
        guard = AttemptGuard(post, resume.step if resume else 0)
        assignment = assign(post, pool.active, inputs, resume, guard.environment())
        pack, hosts = self._packer.pack(assignment), assignment.hosts
        ready = self._readiness.prepare(assignment.stage, hosts, assignment.command, pack, self._must_leave)
        assignment = replace(assignment, ready=ready)
        if assignment.stage.pack and (leaving := self._pause(0)):
            return leaving
        oversight = AttemptOversight(post, self._fleet, keeper, guard, assignment.number)
        self._announce(assignment, resume)
        keeper.start(lambda: guard.trusted_until)
        self.clean, self.has_launched = False, True
        try:
            outcome = Attempt(assignment, self._fleet, post.log, oversight, self._readiness.take_remark).run()
            self.clean, self._last_code = outcome.clean, outcome.exit_code
        finally:
            wait_for_room(post.lease.folder, post.log.note, post.signalled)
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

    def _announce(self, assignment: Assignment, resume: Found | None) -> None:
        post, hosts = self._post, assignment.hosts
        again = (
            "step 0, as there is no checkpoint to resume from" if post.state.attempts(post.declared) else ""
        )
        shown = ", ".join(hosts) if len(hosts) <= 8 else f"{len(hosts)} nodes"
        start = resume.path.name if resume else again or "the start"
        post.log.note(f"Attempt {assignment.number} on {shown}, from {start}.")
        post.record(
            "attempt-started",
            attempt=assignment.number,
            revision=post.declared.revision,
            hosts=hosts,
            spares=self.pool.spares,
            unheard=len(self._fleet.unheard),
            resumed_from=resume and resume.step,
        )

    def _next(self, outcome: Outcome, diagnosis: Diagnosis, decision: Decision) -> Departure | float:
        self._probe_next = diagnosis.cause not in _NO_HOSTS_FAULT
        interruption = outcome.interruption
        if decision.action == "finish":
            return Departure("done", "The stage is done.")
        if interruption and interruption.kind in _ENDS_THE_JOB:
            return Departure(interruption.kind, interruption.reason)
        if decision.action == "stop":
            return self._fail(f"{decision.reason[0].upper()}{decision.reason[1:]}: {diagnosis.reason}")
        if decision.action == "handover":
            kinds = {Cause.BAD_HOST: "short", Cause.WALLTIME: "walltime"}
            return Departure(kinds.get(diagnosis.cause, "unfinished"), diagnosis.reason)
        return decision.delay

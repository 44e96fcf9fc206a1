"""After an attempt: gather what the policy needs, take its decision, and record it."""

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from campaign.base.diagnosis import Diagnosis
from campaign.base.disk import Record
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.rollback import carry_out_rollback
from campaign.job.committer import CheckpointCommitter
from campaign.job.context import Post
from campaign.job.loss_monitor import LossMonitor, record_rollback
from campaign.job.node_checks import NodePool
from campaign.job.outputs import commit_outputs, missing_output
from campaign.job.resume import put_aside
from campaign.journal.curves import read_curve
from campaign.journal.history import AttemptRecord
from campaign.journal.provenance import provenance
from campaign.policy.attempt_result import AttemptFacts, AttemptResult, classify_attempt, earlier_refusals
from campaign.policy.exit_code_trust import ends_as_its_trainer
from campaign.policy.recovery import Decision, Situation, decide, exhaustion, implicated_by_recovery
from campaign.policy.save_cost import infer_save_cost
from campaign.supervisor.attempt import AttemptSpec, Outcome

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Aftermath:
    post: Post
    pool: NodePool
    keeper: CheckpointCommitter
    guard: LossMonitor
    assignment: AttemptSpec
    outcome: Outcome
    resume: FoundCheckpoint | None
    stalls: list[float]  # of the saves that our own checkpointer logged
    descent: Record

    def conclude(self, amend: Callable[[Decision], Decision]) -> tuple[Diagnosis, Decision]:
        post, number = self.post, self.assignment.number
        verdict = self._verdict()
        diagnosis, situation = verdict.diagnosis, self._situation(verdict)
        decision = verdict.decision or decide(diagnosis, situation)
        if verdict.counts and decision.action == "rollback" and (why := exhaustion(situation)):
            decision = replace(decision, action="stop", reason=why)
        retries = verdict.decision is None or (verdict.counts and decision.action == "rollback")
        if retries or decision.action == "handover":
            decision = amend(decision)
        if decision.action == "finish":
            step = max(self.keeper.trusted, default=self.outcome.progress.step)
            if not commit_outputs(post, step, provenance(post.state, post.declared, self.descent)):
                verdict = classify_attempt(
                    AttemptFacts(1, diagnosis, ("updated", "The stage was updated as it ended."))
                )
                diagnosis, decision = verdict.diagnosis, verdict.decision or decision
        self.pool.implicate(implicated_by_recovery(situation.attempts), number)
        self.pool.apply(decision, diagnosis, number)
        self._record(verdict, decision)
        if decision.fall_back and self.resume:
            put_aside(post, self.resume, "it would not load")
        carry_out_rollback(post.state, post.declared, post.lease, log.info)
        return diagnosis, decision

    def _verdict(self) -> AttemptResult:
        post, outcome, stage = self.post, self.outcome, self.assignment.stage
        post.state.refresh()
        generation = post.state.generation(post.declared)
        interruption = (
            (outcome.interruption.kind, outcome.interruption.reason) if outcome.interruption else None
        )
        if generation.pending_rollback is not None:  # by hand, and even if the command has just finished
            return classify_attempt(
                AttemptFacts(1, outcome.diagnosis, ("rollback", generation.rollbacks[-1]["reason"]))
            )
        verdict = classify_attempt(
            AttemptFacts(
                exit_code=outcome.exit_code,
                diagnosis=outcome.diagnosis,
                interruption=interruption,
                has_outputs=bool(stage.outputs),
                missing=missing_output(stage, post.lease),
                progressed=post.state.attempts(post.declared)[-1].progressed,
                trains=bool(self.keeper.trusted) or outcome.progress.step is not None,
                job_progressed=generation.progress_link == post.link,
                scheduler_was_away=not outcome.launched and self.pool.await_scheduler(),
                refusals=None if outcome.launched else earlier_refusals(post.state.attempts(post.declared)),
                own_exit=ends_as_its_trainer(stage.command) and not (post.lease.folder / "crashed").exists(),
            )
        )
        finished = verdict.decision is not None and verdict.decision.action == "finish"
        if fall := self.guard.conclude(finished, outcome.diagnosis):
            return AttemptResult(*record_rollback(post, fall), counts=True)
        if verdict.decision:  # what the guard doubted and has now cleared was held back
            self.keeper.sweep(quiet=True)
        return verdict

    def _situation(self, verdict: AttemptResult) -> Situation:
        state, declared, step = self.post.state, self.post.declared, self.outcome.progress.step
        continued = state.orders.number("continue", declared.stage.name)
        *earlier, current = state.attempts(declared)
        diagnosis = verdict.diagnosis
        ended: AttemptRecord = replace(
            current,
            ended=time.time(),
            cause=diagnosis.cause,
            blame=diagnosis.blame,
            step=step,
            counts=verdict.counts,
        )
        older = self.resume is not None and any(saved < self.resume.step for saved in self.keeper.trusted)
        return Situation(
            attempts=[*(attempt for attempt in earlier if attempt.order >= continued), ended],
            spares=self.pool.spares,
            fewest_nodes=self.pool.fewest,
            suspicion=self.pool.suspicion,
            limits=declared.stage.limits,
            can_fall_back=older and step is None and not current.progressed,
        )

    def _save_cost(self) -> float | None:
        if self.stalls:
            return statistics.median(self.stalls)
        state, declared = self.post.state, self.post.declared
        points = read_curve(state.run.curve(declared.stage.name, self.assignment.number), last_bytes=1 << 20)
        return infer_save_cost(points, state.generation(declared).committed_at)

    def _record(self, verdict: AttemptResult, decision: Decision) -> None:
        diagnosis, number = verdict.diagnosis, self.assignment.number
        self.post.record(
            "attempt-ended",
            attempt=number,
            scope=diagnosis.scope,
            cause=diagnosis.cause.value,
            blame=diagnosis.blame,
            reason=diagnosis.reason,
            evidence=diagnosis.evidence,
            action=decision.action,
            decision=decision.reason,
            counts=verdict.counts,
            step=self.outcome.progress.step,
            longest_gap=self.assignment.watchdog.longest_pause,
            cut_pause=self.assignment.watchdog.cut_pause,
            save_stall=sum(self.stalls),
            save_cost=self._save_cost(),
        )
        log.info(f"Attempt {number} ended. {diagnosis.reason} Next: {decision.action}, as {decision.reason}.")

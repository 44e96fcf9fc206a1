"""After an attempt: gathers the facts, has the policy decide, and carries out and records the decision."""

import logging
import signal
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from campaign.artifacts.checksums import Hasher
from campaign.base import clock, storage
from campaign.base.diagnosis import NOT_FINISHED, Cause, Diagnosis
from campaign.base.disk import Record
from campaign.base.storage_check import await_readable, await_storage
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.rollback import carry_out_rollback
from campaign.checkpoints.set_aside import put_aside, put_back
from campaign.checkpoints.whole_outputs import looks_torn, proves_itself_whole
from campaign.job.attempt_monitor import AttemptMonitor
from campaign.job.loss_monitor import LossMonitor
from campaign.job.node_checks import NodeChecks
from campaign.job.output_places import OutputPlaces
from campaign.job.outputs import commit_outputs, missing_output, staged_outputs
from campaign.journal.curves import read_curve
from campaign.journal.events import AttemptEnded, StageDone
from campaign.journal.lease import Lease
from campaign.journal.provenance import provenance
from campaign.policy.attempt_result import (
    AttemptFacts,
    AttemptResult,
    InterruptionKind,
    classify_attempt,
    earlier_refusals,
    free_retries,
    supported_diagnosis,
)
from campaign.policy.recovery import Decision, Situation, attempts_exhausted, decide, implicated_by_recovery
from campaign.policy.save_cost import infer_save_cost
from campaign.spec.recipes import last_step
from campaign.supervisor.attempt import AttemptSpec, Outcome
from campaign.supervisor.shell_command import ends_as_its_trainer

OUTAGE_WINDOW_SECONDS = 30  # a storage error this shortly before an attempt's end may have caused it

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedAttempt:
    """What one attempt runs, and the parts that follow it while it does."""

    run: StageRun
    lease: Lease
    spec: AttemptSpec
    resume: FoundCheckpoint | None
    inputs: Sequence[Path]
    input_lineage: Record
    hasher: Hasher
    committer: CheckpointCommitter
    losses: LossMonitor
    monitor: AttemptMonitor
    places: OutputPlaces


def finish_attempt(
    attempt: PreparedAttempt, outcome: Outcome, nodes: NodeChecks, amend: Callable[[Decision], Decision]
) -> tuple[Diagnosis, Decision]:
    """Commit the outputs, or record the failure with what it means for hosts and checkpoints."""
    run, number = attempt.run, attempt.spec.number
    result = _with_drill_named(_result(attempt, outcome, nodes), run)
    situation = _situation(attempt, outcome, result, nodes)
    decision = result.decision or decide(result.diagnosis, situation)
    by_the_guard = result.counts and decision.action == "rollback"
    if by_the_guard and (why := attempts_exhausted(situation)):
        decision = replace(decision, action="stop", reason=why)
    elif result.decision is None or by_the_guard or decision.action == "handover":
        decision = amend(decision)
    if decision.action == "finish" and not _commit(attempt, outcome, result.warning):
        result = _ended_by("updated", "The stage was updated as it ended.", result.diagnosis)
        decision = result.decision or decision
    nodes.strike_benched(run, implicated_by_recovery(situation.attempts), number)
    nodes.apply(run, decision, result.diagnosis, number)
    _record(attempt, outcome, result, decision)
    if decision.fall_back and attempt.resume:
        put_aside(run, attempt.lease, attempt.resume, "it would not load", result.diagnosis.proven_damage)
    elif decision.action == "stop" and result.diagnosis.cause == Cause.BAD_CHECKPOINT:
        put_back(run, attempt.lease)
    carry_out_rollback(run, attempt.lease)
    return result.diagnosis, decision


def _with_drill_named(result: AttemptResult, run: StageRun) -> AttemptResult:
    """A rehearsed fault is handled like a real one, but should not read like one."""
    diagnosis = result.diagnosis
    if not run.attempts[-1].drilled or diagnosis.scope in ("none", "scheduler", "dynamics"):
        return result
    return result._replace(diagnosis=replace(diagnosis, reason=f"{diagnosis.reason} This was a drill."))


def _ended_by(kind: InterruptionKind, reason: str, diagnosis: Diagnosis) -> AttemptResult:
    """The result of an attempt whose outputs are not wanted, even if it has finished."""
    return classify_attempt(AttemptFacts(1, diagnosis, (kind, reason)))


def _result(attempt: PreparedAttempt, outcome: Outcome, nodes: NodeChecks) -> AttemptResult:
    run = attempt.run
    run.state.refresh()
    if run.generation.pending_rollback is not None:  # ordered by hand
        return _ended_by("rollback", run.generation.rollbacks[-1].event.reason, outcome.diagnosis)
    facts = _facts(attempt, _unmasked(outcome), nodes)
    result = classify_attempt(facts)
    trainer = outcome.progress.trainer
    finished = result.decision is not None and result.decision.action == "finish"
    if divergence := attempt.losses.conclude(finished, supported_diagnosis(facts), trainer):
        return AttemptResult(*attempt.losses.record_rollback(divergence, trainer), counts=True)
    if result.decision:  # what the guard doubted and has now cleared was held back
        attempt.committer.commit_new(ranks_stopped=True)
    if finished and (flaw := attempt.places.copy()):
        return classify_attempt(replace(facts, missing=flaw))
    return result


def _unmasked(outcome: Outcome) -> Outcome:
    """The outcome as it would be had no wrapper hidden the trainer's exit status."""
    hidden = outcome.hidden_failure
    if outcome.exit_code == 0 and outcome.progress.trainer.leaving:
        return replace(outcome, exit_code=NOT_FINISHED)
    if hidden is None or outcome.exit_code != 0:
        return outcome
    status = -signal.SIGKILL if hidden.status is None else hidden.status
    diagnosis = outcome.diagnosis
    if diagnosis.cause == Cause.NONE and status != NOT_FINISHED:
        diagnosis = Diagnosis("software", Cause.UNEXPLAINED, f"The command exited with 0, but {hidden}.")
    return replace(outcome, exit_code=128 - status if status < 0 else status, diagnosis=diagnosis)


def _facts(attempt: PreparedAttempt, outcome: Outcome, nodes: NodeChecks) -> AttemptFacts:
    run, stage, monitor = attempt.run, attempt.run.stage, attempt.monitor
    attempts, checkpoints = run.attempts, run.generation.checkpoints
    missing = attempt.places.link() or missing_output(stage, attempt.lease)
    # An attempt that resumes at the last step logs none.
    earlier_total = (
        next((old.total for old in reversed(attempts) if old.total), None)
        if outcome.progress.step is None
        else None
    )
    steps = monitor.steps.count(
        total=monitor.steps.total or earlier_total or (None if missing else last_step(stage)),
        newest_checkpoint=max(checkpoints, default=None),
        logged_before=any(old.step is not None for old in attempts),
    )
    request = outcome.interruption
    if request is None and outcome.exit_code == 0 and steps.reached is not None:
        request = monitor.request_from_outside()
    failed = outcome.exit_code not in (0, NOT_FINISHED) or outcome.diagnosis.cause != Cause.NONE
    at_end = (
        list(staged_outputs(stage, attempt.lease).values())
        if failed and not missing and (steps.at_total or outcome.on_way_out)
        else None
    )
    return AttemptFacts(
        exit_code=outcome.exit_code,
        diagnosis=outcome.diagnosis,
        interruption=(request.kind, request.reason) if request else None,
        has_outputs=bool(stage.outputs),
        missing=missing,
        outputs_prove_whole=at_end is not None
        and all(proves_itself_whole(output, monitor.steps.final_since) for output in at_end),
        outputs_look_torn=any(map(looks_torn, at_end or ())),
        steps=steps,
        cut_short=outcome.progress.trainer.was_cut_short,
        trains=bool(checkpoints) or outcome.progress.step is not None,
        saved_on_request=monitor.saved_on_request,
        progressed=attempts[-1].progressed,
        job_progressed=run.generation.progress_slot == run.slot,
        scheduler_was_away=not outcome.launched and nodes.await_scheduler(monitor.must_leave),
        refusals=None if outcome.launched else earlier_refusals(attempts),
        own_exit=(outcome.hides_nothing or ends_as_its_trainer(stage.command))
        and not outcome.uncaught_exception,
        was_exiting=outcome.on_way_out,
        more_to_run=outcome.rest_may_not_have_run,
        storage_error=_storage_error(attempt) if failed else None,
        free_retries=free_retries(attempts),
    )


def _storage_error(attempt: PreparedAttempt) -> str | None:
    """Try all that the command reads and writes, wait for what fails, and say if anything has of late."""
    await_storage(attempt.run.checkpoint_folder)
    for path in (attempt.spec.cwd, *attempt.inputs):
        await_readable(path)
    if attempt.resume:
        await_readable(attempt.resume.path, deep=True)
    monitor = attempt.monitor
    error = storage.error_since(max(monitor.began_at, monitor.ended_at - OUTAGE_WINDOW_SECONDS))
    return None if error is None else error.strerror or str(error)


def _situation(
    attempt: PreparedAttempt, outcome: Outcome, result: AttemptResult, nodes: NodeChecks
) -> Situation:
    run, resume, step, diagnosis = attempt.run, attempt.resume, outcome.progress.step, result.diagnosis
    *earlier, current = run.attempts
    ended = replace(
        current,
        ended=clock.now(),
        cause=diagnosis.cause,
        blame=diagnosis.blame,
        step=step,
        counts=result.counts,
        failure_save_step=outcome.failure_save.step if outcome.failure_save else None,
    )
    has_older = resume is not None and any(saved < resume.step for saved in run.generation.checkpoints)
    return Situation(
        attempts=[*(old for old in earlier if old.last_command >= run.last_continue), ended],
        spares=nodes.pool.spares,
        fewest_nodes=run.stage.min_nodes or run.stage.nodes,
        suspicion=nodes.suspicion,
        limits=run.stage.limits,
        can_fall_back=has_older and step is None and not current.progressed,
    )


def _commit(attempt: PreparedAttempt, outcome: Outcome, warning: str | None) -> bool:
    run = attempt.run
    step = max(run.generation.checkpoints, default=outcome.progress.step)
    made_by = provenance(run.state, run.version, attempt.input_lineage)
    if not commit_outputs(run, attempt.lease, step, made_by, attempt.hasher):
        return False
    paths = {name: str(output.path) for name, output in run.dir.committed_outputs(run.version).items()}
    warning = " ".join(filter(None, (warning, attempt.places.warning()))) or None
    run.record(StageDone(outputs=paths, warning=warning))
    if warning:
        log.warning("%s", warning)
    return True


def _save_cost(attempt: PreparedAttempt) -> float | None:
    run = attempt.run
    if attempt.monitor.save_stalls:
        return statistics.median(attempt.monitor.save_stalls)
    points = read_curve(run.dir.curve(run.name, attempt.spec.number), last_bytes=1 << 20)
    return infer_save_cost(points, run.generation.committed_at)


def _record(attempt: PreparedAttempt, outcome: Outcome, result: AttemptResult, decision: Decision) -> None:
    diagnosis, spec = result.diagnosis, attempt.spec
    attempt.run.record(
        AttemptEnded(
            attempt=spec.number,
            scope=diagnosis.scope,
            cause=diagnosis.cause.value,
            blame=diagnosis.blame,
            reason=diagnosis.reason,
            evidence=diagnosis.evidence,
            action=decision.action,
            decision=decision.reason,
            counts=result.counts,
            step=outcome.progress.step,
            total=attempt.monitor.steps.total,
            longest_gap=spec.watchdog.longest_pause,
            timed_out_after=spec.watchdog.timed_out_after,
            save_stall=sum(attempt.monitor.save_stalls),
            save_cost=_save_cost(attempt),
            trained_for=attempt.committer.steps.seconds,
            failure_save_step=outcome.failure_save.step if outcome.failure_save else None,
            failure_save_seconds=outcome.failure_save.seconds if outcome.failure_save else None,
        )
    )
    log.info(
        "Attempt %d ended. %s Next: %s, as %s.",
        spec.number,
        diagnosis.reason,
        decision.action,
        decision.reason,
    )

"""The process and node loops: attempts, one after another, until the job has a reason to leave."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from campaign.artifacts.layouts import Found
from campaign.base.disk import Record
from campaign.chain import environment
from campaign.chain.checkpoints import CheckpointKeeper, NothingToResume
from campaign.chain.inputs import InputUnusable, check_inputs, input_paths
from campaign.chain.nodes import NodePool
from campaign.chain.outputs import commit_outputs, missing_output, staged_outputs
from campaign.chain.oversight import AttemptOversight, Post
from campaign.chain.provenance import provenance
from campaign.chain.source import link_newcomers
from campaign.journal.history import Attempt as PastAttempt
from campaign.policy.completion import Ending, judge_ending
from campaign.policy.diagnosis import Cause, Diagnosis
from campaign.policy.interval import advised_interval
from campaign.policy.recovery import Decision, Situation, decide, implicated_by_recovery
from campaign.policy.watchdog import Watchdog
from campaign.supervisor.attempt import Assignment, Attempt, Outcome
from campaign.supervisor.fleet import Fleet
from campaign.supervisor.launching import LauncherMissing

DepartureKind = Literal[
    "done",
    "failed",
    "stopped",
    "updated",
    "walltime",
    "signalled",
    "superseded",
    "short",
    "yielded",
    "unfinished",
]


@dataclass(frozen=True)
class Departure:
    kind: DepartureKind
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
        self._post, self._fleet, self._amend, self._steps_are_progress = (
            post,
            fleet,
            amend,
            steps_are_progress,
        )
        self._inputs: dict[str, Path] | None = None
        self._descent: Record = {}
        self._probe_next = True
        self._last_code = 1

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
                delay = result if self.clean else max(result, self._fleet.fence_seconds)
        except (NothingToResume, InputUnusable, LauncherMissing) as error:
            return self._fail(str(error))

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
        post.state.checkpoint_folder(post.declared).mkdir(parents=True, exist_ok=True)
        link_newcomers(post.state.run, post.declared)
        enough = pool.choose(probe=self._probe_next)
        if leaving := self._pause(0):
            return leaving
        if not enough:
            return Departure("short", pool.shortage)
        keeper = CheckpointKeeper(post.state, post.declared, post.lease, self._descent, post.log.note)
        resume = keeper.resume_point()
        assignment = self._assign(inputs, resume)
        oversight = AttemptOversight(post, self._fleet, keeper, assignment.number)
        self._announce(assignment, resume)
        keeper.start()
        self.clean, self.has_launched = False, True
        try:
            outcome = Attempt(assignment, self._fleet, post.log, oversight).run()
            self.clean, self._last_code = outcome.clean, outcome.exit_code
        finally:
            keeper.finish()
        post.lease.check()
        oversight.write_pulse(outcome.progress, force=True)
        return self._conclude(assignment, outcome, keeper, resume)

    def _assign(self, inputs: dict[str, Path], resume: Found | None) -> Assignment:
        post, state, declared = self._post, self._post.state, self._post.declared
        stage, earlier = declared.stage, state.attempts(declared)
        number = len(state.history.stages[stage.name].attempts) + 1
        outputs = staged_outputs(stage, post.lease)
        post.lease.clear_abandoned()
        env = environment.standing_environment(state, declared) | environment.path_variables(inputs, outputs)
        env |= {
            "CAMPAIGN_JOB": post.job,
            "CAMPAIGN_ATTEMPT": str(number),
            "CAMPAIGN_CHECKPOINTS": str(state.checkpoint_folder(declared)),
            "CAMPAIGN_RESUME": str(resume.path) if resume else "",
            "CAMPAIGN_STAGING": str(post.lease.staging),
            "CAMPAIGN_DEADLINE": str(int(post.deadline)),
            "CAMPAIGN_CHECKPOINT_SECONDS": f"{advised_interval(stage):.10g}",
            "CAMPAIGN_RUN_ID": state.run_id(declared),
        }
        drilled = state.generation(declared).drilled
        return Assignment(
            number=number,
            stage=stage,
            hosts=self.pool.active,
            argv=environment.command_line(stage),
            env=env,
            cwd=environment.workdir(state, declared),
            folder=post.lease.folder,
            next_lease=post.lease.next_path,
            watchdog=Watchdog(
                stage.watchdog,
                longest_pause=max((attempt.longest_gap for attempt in earlier), default=0),
                expects_steps=bool(stage.recipe) or any(attempt.step is not None for attempt in earlier),
            ),
            faults=[(index, fault) for index, fault in enumerate(stage.drill) if index not in drilled],
            drilled=list(drilled.values()),
        )

    def _announce(self, assignment: Assignment, resume: Found | None) -> None:
        post, hosts = self._post, assignment.hosts
        first = not post.state.attempts(post.declared)
        start = "from the start" if first else "from step 0, as there is no checkpoint yet"
        shown = ", ".join(hosts) if len(hosts) <= 8 else f"{len(hosts)} nodes"
        post.log.note(
            f"Attempt {assignment.number} on {shown}, {f'from {resume.path.name}' if resume else start}."
        )
        post.record(
            "attempt-started",
            attempt=assignment.number,
            revision=post.declared.revision,
            hosts=hosts,
            spares=self.pool.spares,
            unheard=len(self._fleet.unheard),
            resumed_from=resume and resume.step,
        )

    def _history(self) -> list[PastAttempt]:
        state, declared = self._post.state, self._post.declared
        continued = state.orders.number("continue", declared.stage.name)
        *earlier, current = state.attempts(declared)
        return [*(attempt for attempt in earlier if attempt.order >= continued), current]

    def _conclude(
        self, assignment: Assignment, outcome: Outcome, keeper: CheckpointKeeper, resume: Found | None
    ) -> Departure | float:
        post, stage, step = self._post, assignment.stage, outcome.progress.step
        *earlier, current = self._history()
        if self._steps_are_progress and (step or 0) > max((old.step or 0 for old in earlier), default=0):
            post.record("progress")
        scheduler_was_away = not outcome.launched and self.pool.await_scheduler()
        ending = judge_ending(
            Ending(
                exit_code=outcome.exit_code,
                diagnosis=outcome.diagnosis,
                interruption=(outcome.interruption.kind, outcome.interruption.reason)
                if outcome.interruption
                else None,
                has_outputs=bool(stage.outputs),
                missing=missing_output(stage, post.lease),
                progressed=current.progressed,
                trains=bool(keeper.trusted) or step is not None,
                job_progressed=post.state.generation(post.declared).progress_link == post.link,
                scheduler_was_away=scheduler_was_away,
            )
        )
        diagnosis = ending.diagnosis
        summary = {"cause": diagnosis.cause.value, "step": step, "counts": ending.counts}
        finished = replace(current, ended=time.time(), blame=diagnosis.blame, **summary)  # type: ignore[arg-type]
        situation = Situation(
            attempts=[*earlier, finished],
            spares=self.pool.spares,
            fewest_nodes=self.pool.fewest,
            suspicion=self.pool.suspicion,
            limits=stage.limits,
            can_fall_back=bool(
                resume and step is None and min(keeper.trusted, default=resume.step) < resume.step
            ),
        )
        decision = ending.decision or self._amend(decide(diagnosis, situation))
        if decision.action == "finish":
            last = max(keeper.trusted, default=step)
            commit_outputs(post, last, provenance(post.state, post.declared, self._descent))
        self.pool.implicate(implicated_by_recovery(situation.attempts), assignment.number)
        self.pool.apply(decision, diagnosis, assignment.number)
        self._record_end(assignment, diagnosis, decision, summary)
        if decision.fall_back and resume:
            keeper.set_aside(resume, "it would not load")
        self._probe_next = diagnosis.cause not in (Cause.NONE, Cause.SOFTWARE, Cause.BAD_CHECKPOINT)
        return self._next(outcome, diagnosis, decision)

    def _record_end(
        self, assignment: Assignment, diagnosis: Diagnosis, decision: Decision, summary: Record
    ) -> None:
        self._post.record(
            "attempt-ended",
            attempt=assignment.number,
            scope=diagnosis.scope,
            blame=diagnosis.blame,
            reason=diagnosis.reason,
            evidence=diagnosis.evidence,
            action=decision.action,
            decision=decision.reason,
            longest_gap=assignment.watchdog.longest_pause,
            **summary,
        )
        self._post.log.note(
            f"Attempt {assignment.number} ended. {diagnosis.reason} "
            f"Next: {decision.action}, as {decision.reason}."
        )

    def _next(self, outcome: Outcome, diagnosis: Diagnosis, decision: Decision) -> Departure | float:
        if decision.action == "finish":
            return Departure("done", "The stage is done.")
        if outcome.interruption and outcome.interruption.kind != "updated":
            return Departure(outcome.interruption.kind, outcome.interruption.reason)
        if decision.action == "stop":
            return self._fail(f"{decision.reason[0].upper()}{decision.reason[1:]}: {diagnosis.reason}")
        if decision.action == "handover" and not outcome.interruption:
            kinds: dict[Cause, DepartureKind] = {Cause.BAD_HOST: "short", Cause.WALLTIME: "walltime"}
            return Departure(kinds.get(diagnosis.cause, "unfinished"), diagnosis.reason)
        return decision.delay

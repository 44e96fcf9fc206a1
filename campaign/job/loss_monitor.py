"""Runs the loss guard on one attempt's readings, and records what it finds."""

import logging
import threading
from dataclasses import replace

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import Record, read_record, write_record
from campaign.chain.notify import notify
from campaign.chain.stage_run import StageRun
from campaign.guard.follower import LossFollower
from campaign.guard.reward_collapse import RewardWatch
from campaign.journal.events import GuardNotice, HostIncident, ReplayPassed, RollbackOrdered, StageWarning
from campaign.logs.progress import Reading
from campaign.policy.recovery import Decision
from campaign.policy.rollback import (
    Divergence,
    DivergenceSigns,
    RollbackPlan,
    locate_divergence,
    plan_rollback,
)
from campaign.policy.start_checks import REWARD, saves_are_unseen
from campaign.spec.changes import alters_result
from campaign.supervisor.trainer_state import TrainerState

log = logging.getLogger(__name__)

COMMIT_SECONDS = 10  # for a checkpoint from before a rise to be committed, before the rise is accepted


class LossMonitor:
    """`take` and `start_over` are called on other threads than the main one, and touch no disk."""

    def __init__(self, run: StageRun, resumed_from: int) -> None:
        self._run, self._resumed_from = run, resumed_from
        self._memory_file = run.dir.guard_memory(run.name, run.version.generation)
        saved = self._read_memory()
        self._memory, self._reward_memory = saved.get("memory"), saved.get("reward")
        self._follower = LossFollower(run.stage.guard, self._memory, resumed_from)
        self._rewards = RewardWatch(self._reward_memory, resumed_from)
        self._accept_at: float | None = None
        self._lock = threading.Lock()

    def _read_memory(self) -> Record:
        """Empty after an update that changes the data or the arguments, which may well move the loss."""
        run, saved = self._run, read_record(self._memory_file)
        if saved is None or alters_result(run.state.version_in(saved["revision"], run.name).stage, run.stage):
            return {}
        return saved

    def save_memory(self) -> None:
        with self._lock:
            saved = {"memory": self._follower.guard.snapshot(), "reward": self._rewards.snapshot()}
        write_record(self._memory_file, {"revision": self._run.version.revision, **saved})

    def resume_at(self, step: int) -> None:
        """The trainer goes on from a step past its checkpoint, so the losses up to there still count."""
        with self._lock:
            self._resumed_from = step
            self._follower = LossFollower(self._run.stage.guard, self._memory, step)
            self._rewards = RewardWatch(self._reward_memory, step)

    def start_over(self) -> None:
        """Forget this attempt's readings."""
        with self._lock:
            if len(self._follower.numbering):
                self._follower = LossFollower(self._run.stage.guard, self._memory, self._resumed_from)

    @property
    def diverged(self) -> bool:
        """Whether the ranks have to be ended."""
        with self._lock:
            follower = self._follower
            return bool(follower.divergence) and not follower.should_accept_rise(self._checkpoints)

    @property
    def _checkpoints(self) -> list[int]:
        return list(self._run.generation.checkpoints)

    @property
    def trusted_until(self) -> int | None:
        """Set while the guard doubts the steps after this one."""
        with self._lock:
            return self._follower.guard.trusted_until

    def take(self, reading: Reading) -> None:
        with self._lock:
            self._follower.take(reading, self._run.generation.highest or 0)

    @property
    def step(self) -> int:
        """That of the last reading. Readings without one are counted."""
        return self._follower.step

    def take_reward(self, step: int, reward: float) -> None:
        if self._run.stage.guard.enabled:
            with self._lock:
                self._rewards.observe(step, reward)

    def record_notices(self) -> None:
        """Write down warnings, and what a replay has shown."""
        self._record_reward_collapse()
        self._accept_rise_when_due()
        self._record_warnings()
        replay = self._run.generation.open_replay
        if replay and self._follower.step > replay.event.step and self.trusted_until is None:
            self._close_replay()

    def _record_reward_collapse(self) -> None:
        """The warning stands until the reward recovers, or an attempt trains from before the collapse."""
        with self._lock:
            reason, has_rewards = self._rewards.collapse, self._rewards.has_readings
        if has_rewards and bool(reason) != bool(self._run.generation.warnings.get(REWARD)):
            self._run.record(StageWarning(topic=REWARD, reason=reason))
            log.info("Guard: %s", reason or "The reward is no longer down.")

    def _accept_rise_when_due(self) -> None:
        """A moderate rise is no reason to start again from step 0."""
        with self._lock:
            if not self._follower.should_accept_rise(self._checkpoints):
                self._accept_at = None
            elif self._accept_at is None:
                self._accept_at = clock.monotonic() + COMMIT_SECONDS
            elif clock.monotonic() >= self._accept_at:
                self._follower.accept_rise()
                self._accept_at = None

    def _record_warnings(self) -> None:
        run, notices = self._run, self._follower.notices
        while notices:
            verdict = notices[0]
            # The rise came back in the replay, and no batch is skipped for it.
            if verdict.accepted and run.generation.open_replay:
                run.record(ReplayPassed(host=None))
            run.record(GuardNotice(step=verdict.step, action=verdict.action, reason=verdict.reason))
            log.info("Guard, at step %d: %s", verdict.step, verdict.reason)
            if verdict.accepted:
                notify(run.dir, run.version, "accepted", {"step": verdict.step, "reason": verdict.reason})
            del notices[0]

    def _close_replay(self) -> None:
        """A fault that does not come back was no fault of the data, so its host gets a strike."""
        if replay := self._run.generation.open_replay:
            fault = replay.event
            reason = f"The fault at step {fault.origin_step or fault.step} did not come back in the replay"
            reason += f", and it first appeared on {fault.host}." if fault.host else "."
            self._run.record(ReplayPassed(host=fault.host))
            if fault.host:
                self._run.record(
                    HostIncident(
                        host=fault.host, verdict="strike", weight=1, reason=reason, evidence=(fault.reason,)
                    )
                )
            log.info("%s", reason)

    def conclude(self, complete: bool, diagnosis: Diagnosis, trainer: TrainerState) -> Divergence | None:
        """Once the ranks are gone: where the run diverged, if it did. `complete`: it has finished."""
        with self._lock:
            self._follower.finish(complete, self._checkpoints)
        self._record_warnings()
        signs = self._signs(complete, diagnosis, trainer)
        found = locate_divergence(signs)
        if found is None and complete and not trainer.reports_steps and (ignored := self._ignored_rollback()):
            reason = (
                "After the rollback it finished without training, so it did not go back to CAMPAIGN_RESUME."
            )
            return Divergence(ignored.step, ignored.trusted, reason)
        if found is None:
            self.record_notices()
            if complete:
                self._close_replay()
        self.save_memory()
        newest, numbering = max(self._checkpoints, default=0), self._follower.numbering
        if found and not (
            trainer.reports_steps or found.origin_step or signs.probe or numbering.agrees(newest)
        ):
            # The log numbers its steps in another way than the checkpoints do.
            return replace(found, step=newest + 1, to_step=numbering.checkpoint_before(found.to_step))
        return found

    def _signs(self, complete: bool, diagnosis: Diagnosis, trainer: TrainerState) -> DivergenceSigns:
        faults = trainer.origins if self._run.stage.guard.enabled else ()
        origin = min((step for step, _ in faults), default=None)
        refused = None if complete or not self._run.stage.guard.enabled else trainer.rejected
        seen = self._follower.divergence
        stopped_itself = (
            self._run.stage.guard.enabled and not complete and (diagnosis.cause == Cause.DIVERGED or faults)
        )
        return DivergenceSigns(
            probe=Divergence(refused["step"], refused["trusted"], refused["reason"]) if refused else None,
            guard=Divergence(seen.step, seen.to_step or 0, seen.reason, is_rise=bool(seen.rise))
            if seen
            else None,
            trainer=diagnosis.reason if stopped_itself else None,
            last_step=self._follower.step,
            trusted_until=self.trusted_until,
            origin_step=origin,
            origin_hosts={host for step, host in faults if step == origin},
            nodes=len(self._run.attempts[-1].hosts),
            not_finite_since=trainer.not_finite_since,
            has_norms=trainer.has_norms,
        )

    def _ignored_rollback(self) -> RollbackOrdered | None:
        """The guard's last rollback, if this attempt came right after it and has logged no loss."""
        run = self._run
        if len(self._follower.numbering) or not run.stage.guard.enabled:
            return None
        *earlier, current = run.attempts
        for last in run.generation.rollbacks[-1:]:
            follows = last.attempt == current.number - 1 and earlier[-1].revision == current.revision
            if follows and not last.event.by and any(old.step is not None for old in earlier):
                return last.event
        return None

    def record_rollback(self, found: Divergence, trainer: TrainerState) -> tuple[Diagnosis, Decision]:
        """Decide, and record the intent. The checkpoints are moved after that, by this job or the next."""
        run, generation = self._run, self._run.generation
        earlier = [old.event for old in generation.rollbacks if old.event.last_command >= run.last_continue]
        can_replay, can_skip = (each in trainer.can and not trainer.aside for each in ("replay", "skip"))
        skips_left = run.stage.guard.max_skipped - len(generation.skipped_steps)
        most = run.stage.guard.rollbacks
        plan = plan_rollback(found, earlier, self._checkpoints, most, can_replay, can_skip, skips_left)
        if saves_are_unseen(generation, run.attempts):
            reason = "it cannot be rolled back, as its saves are not recognised; name them in `checkpoints`"
            plan = RollbackPlan(None, reason, give_up=True)
        if plan.skip and can_skip:
            skipping = f"It came back, so the batches of steps {plan.skip[0]} to {plan.skip[1]} are skipped."
        else:
            skipping = ""
        if plan.to_step is None:  # whoever continues the stage has chosen to go on with the rise
            with self._lock:
                self._follower.guard.accept()
            self.save_memory()
        else:
            run.record(
                RollbackOrdered(
                    step=found.step,
                    trusted=found.to_step,
                    to_step=plan.to_step,
                    reason=f"{found.reason} {skipping}".strip(),
                    origin_step=found.origin_step,
                    host=found.host,
                    replay=plan.replay,
                    skip=plan.skip,
                    unconfirmed=bool(plan.skip) and not can_skip,
                )
            )
        blame = (plan.exclude,) if plan.exclude else ()
        evidence = (f"step {found.to_step} is the last one trusted",)
        diagnosis = Diagnosis("dynamics", Cause.DIVERGED, found.reason, blame, evidence)
        return diagnosis, Decision("stop" if plan.give_up else "rollback", plan.reason, exclude=blame)

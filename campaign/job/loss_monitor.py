"""Runs the loss guard on one attempt's readings, and records what it finds."""

import logging
import threading
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import Record, make_folder, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.base.files import exists, names_in
from campaign.chain.notify import notify
from campaign.chain.stage_run import StageRun
from campaign.guard.follower import LossFollower
from campaign.journal.events import GuardNotice, HostIncident, ReplayPassed, RollbackOrdered
from campaign.logs.progress import Reading
from campaign.policy.recovery import Decision
from campaign.policy.rollback import Divergence, DivergenceSigns, locate_divergence, plan_rollback
from campaign.spec.changes import alters_result
from campaign.spec.recipe import uses_campaign_train

log = logging.getLogger(__name__)

COMMIT_SECONDS = 10  # for a checkpoint from before a rise to be committed, before the rise is accepted


class LossMonitor:
    """`take` is called on the thread that reads the output, and touches no disk.

    Ranks that use `campaign.train` leave their own findings in the attempt's `faults` folder.
    """

    def __init__(self, run: StageRun, attempt_folder: Path, resumed_from: int) -> None:
        self._run = run
        self._faults = attempt_folder / "faults"
        self._memory_file = run.dir.guard_memory(run.name, run.version.generation)
        self._follower = LossFollower(run.stage.guard, self._read_memory(), resumed_from)
        self._accept_at: float | None = None
        self._lock = threading.Lock()

    def _read_memory(self) -> Record | None:
        """None after an update that changes the data or the arguments, which may well move the loss."""
        run, saved = self._run, read_record(self._memory_file)
        if saved is None or alters_result(run.state.version_in(saved["revision"], run.name).stage, run.stage):
            return None
        return dict(saved["memory"])

    def save_memory(self) -> None:
        with self._lock:
            memory = self._follower.guard.snapshot()
        write_record(self._memory_file, {"revision": self._run.version.revision, "memory": memory})

    def environment(self) -> dict[str, str]:
        """What `campaign.train` needs for its side of the guard."""
        generation = self._run.generation
        replay = generation.open_replay
        skips = [old.event.skip for old in generation.rollbacks if old.event.skip]
        make_folder(self._faults)
        return {
            "CAMPAIGN_FAULTS": str(self._faults) if self._run.stage.guard.enabled else "",
            "CAMPAIGN_REPLAY": f"{replay.event.trusted + 1}-{replay.event.step}" if replay else "",
            "CAMPAIGN_SKIP": ",".join(f"{first}-{last}" for first, last in skips),
        }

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

    def record_notices(self) -> None:
        """Write down warnings, and what a replay has shown."""
        self._accept_rise_when_due()
        self._record_warnings()
        replay = self._run.generation.open_replay
        if replay and self._follower.step > replay.event.step and self.trusted_until is None:
            self._close_replay()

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
            if (
                verdict.accepted and run.generation.open_replay
            ):  # it came back, and no batch is skipped for it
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

    def conclude(self, complete: bool, diagnosis: Diagnosis) -> Divergence | None:
        """Once the ranks are gone: where the run diverged, if it did. `complete`: it has finished."""
        with self._lock:
            self._follower.finish(complete, self._checkpoints)
        self._record_warnings()
        signs = self._signs(complete, diagnosis)
        found = locate_divergence(signs)
        if found is None and complete and (ignored := self._ignored_rollback()):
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
            uses_campaign_train(self._run.stage.recipe)
            or found.origin_step
            or signs.probe
            or numbering.agrees(newest)
        ):
            # The log numbers its steps in another way than the checkpoints do.
            return replace(found, step=newest + 1, to_step=numbering.checkpoint_before(found.to_step))
        return found

    def _signs(self, complete: bool, diagnosis: Diagnosis) -> DivergenceSigns:
        faults = self._rank_faults()
        origin = min((fault["step"] for fault in faults), default=None)
        refused = None if complete else read_record(self._faults / "refused")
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
            origin_hosts={fault["host"] for fault in faults if fault["step"] == origin},
            nodes=len(self._run.attempts[-1].hosts),
        )

    def _rank_faults(self) -> list[Record]:
        """The step and host of each rank that saw a value that is not finite."""
        faults = []
        for name in names_in(self._faults):
            try:
                if name.endswith(".json") and (fault := read_record(self._faults / name)):
                    faults.append(fault)
            except CampaignError as error:
                log.debug("Passing over a rank's fault: %s", error)
        return faults

    def _ignored_rollback(self) -> RollbackOrdered | None:
        """The guard's last rollback, if this attempt came right after it and has logged no loss."""
        run = self._run
        if (
            len(self._follower.numbering)
            or uses_campaign_train(run.stage.recipe)
            or not run.stage.guard.enabled
        ):
            return None
        *earlier, current = run.attempts
        for last in run.generation.rollbacks[-1:]:
            follows = last.attempt == current.number - 1 and earlier[-1].revision == current.revision
            if follows and not last.event.by and any(old.step is not None for old in earlier):
                return last.event
        return None

    def record_rollback(self, found: Divergence) -> tuple[Diagnosis, Decision]:
        """Decide, and record the intent. The checkpoints are moved after that, by this job or the next."""
        run, generation = self._run, self._run.generation
        earlier = [old.event for old in generation.rollbacks if old.event.last_command >= run.last_continue]
        can_replay = uses_campaign_train(run.stage.recipe) or exists(
            self._faults / "replays"
        )  # left by `train.Guard`
        plan = plan_rollback(found, earlier, self._checkpoints, run.stage.guard.rollbacks, can_replay)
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
                    reason=found.reason,
                    origin_step=found.origin_step,
                    host=found.host,
                    replay=plan.replay,
                    skip=plan.skip,
                )
            )
        blame = (plan.exclude,) if plan.exclude else ()
        evidence = (f"step {found.to_step} is the last one trusted",)
        diagnosis = Diagnosis("dynamics", Cause.DIVERGED, found.reason, blame, evidence)
        return diagnosis, Decision("stop" if plan.give_up else "rollback", plan.reason, exclude=blame)

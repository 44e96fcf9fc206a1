"""The loss guard at work on one attempt."""

import contextlib
import logging
import threading
from pathlib import Path

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import Record, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.guard.numbering import Numbering
from campaign.guard.watcher import GuardVerdict, LossGuard
from campaign.job.context import Post
from campaign.logs.progress import Reading
from campaign.policy.recovery import Decision
from campaign.policy.rollback import Divergence, remedy
from campaign.spec.changes import alters_result

log = logging.getLogger(__name__)


class LossMonitor:
    def __init__(self, post: Post, resumed_from: int) -> None:
        self._post, self._step = post, resumed_from
        self._settings = post.declared.stage.guard
        self._file = post.state.run.guard_memory(post.declared.stage.name, post.declared.generation)
        self._guard = LossGuard.restore(self._settings, self._memory())
        self._guard.rewind(resumed_from)
        self._numbering = Numbering(resumed_from)
        self._verdicts: list[GuardVerdict] = []
        self._fallen: GuardVerdict | None = None
        self._lock = threading.Lock()

    def _memory(self) -> Record | None:
        """An update that changes the data or the arguments may well move the loss."""
        stage, saved = self._post.declared.stage, read_record(self._file)
        if saved is None or alters_result(
            self._post.state.declared_in(saved["revision"], stage.name).stage, stage
        ):
            return None
        return dict(saved["memory"])

    @property
    def faults(self) -> Path:
        """Where a rank that uses `campaign.train` says that it saw the first value that is not finite."""
        return self._post.lease.folder / "faults"

    def environment(self) -> dict[str, str]:
        rollbacks = self._post.state.generation(self._post.declared).rollbacks
        replay = self._post.state.generation(self._post.declared).open_replay
        self.faults.mkdir(exist_ok=True)
        return {
            "CAMPAIGN_FAULTS": str(self.faults) if self._settings.enabled else "",
            "CAMPAIGN_REPLAY": f"{replay['trusted'] + 1}-{replay['step']}" if replay else "",
            "CAMPAIGN_SKIP": ",".join("{}-{}".format(*old["skip"]) for old in rollbacks if old["skip"]),
        }

    @property
    def has_fallen(self) -> bool:
        return self._fallen is not None

    @property
    def trusted_until(self) -> int | None:
        with self._lock:
            return self._guard.trusted_until

    def take(self, reading: Reading, newest_checkpoint: int) -> None:
        with self._lock:
            if self._fallen:
                return
            self._step = self._numbering.take(reading.step, newest_checkpoint)
            self._keep(self._guard.observe(self._step, reading.loss, reading.grad_norm))

    def _keep(self, verdict: GuardVerdict | None) -> None:
        if verdict and verdict.action == "rollback":
            self._fallen = verdict
        elif verdict:
            self._verdicts.append(verdict)

    def report(self) -> None:
        """Write down warnings, and what a replay has shown."""
        post = self._post
        while self._verdicts:
            verdict = self._verdicts.pop(0)
            log.info(f"Guard, at step {verdict.step}: {verdict.reason}")
            post.record("guard", step=verdict.step, action=verdict.action, reason=verdict.reason)
        replay = post.state.generation(post.declared).open_replay
        if replay and self._step > replay["step"] and self.trusted_until is None:
            self._close_replay()

    def _close_replay(self) -> None:
        post = self._post
        if replay := post.state.generation(post.declared).open_replay:
            reason = (
                f"The fault at step {replay['origin_step'] or replay['step']} did not come back in the replay"
            )
            if host := replay["host"]:
                reason += f", and it first appeared on {host}"
                post.record(
                    "host",
                    host=host,
                    verdict="strike",
                    weight=1,
                    reason=f"{reason}.",
                    evidence=[replay["reason"]],
                )
            post.record("replay-passed", host=host)
            log.info(f"{reason}.")

    def remember(self) -> None:
        with self._lock:
            memory = self._guard.snapshot()
        with contextlib.suppress(OSError):
            write_record(self._file, {"revision": self._post.declared.revision, "memory": memory})

    def conclude(self, complete: bool, diagnosis: Diagnosis) -> Divergence | None:
        """The ranks are gone. A trainer may have stopped on a divergence before the guard was sure of it."""
        with self._lock:
            self._keep(self._guard.finish(complete))
        origin_step, hosts = self._origin()
        stopped_itself = (
            self._settings.enabled and not complete and (diagnosis.cause == Cause.DIVERGED or bool(hosts))
        )
        if (
            refused := None if complete else read_record(self.faults / "refused")
        ):  # by our checkpointer's probe
            step, trusted, reason = refused["step"], refused["trusted"], refused["reason"]
            trusted = trusted if (until := self.trusted_until) is None else min(trusted, until)
            origin_step, hosts = (origin_step, hosts) if origin_step == step else (None, set())
        elif fallen := self._fallen:
            step, trusted, reason = fallen.step, fallen.to_step or 0, fallen.reason
        elif stopped_itself:
            until = self.trusted_until
            step, trusted, reason = (
                origin_step or self._step + 1,
                self._step if until is None else until,
                diagnosis.reason,
            )
        elif complete and (ignored := self._ignored_rollback()):
            reason = (
                "After the rollback it finished without training, so it did not go back to CAMPAIGN_RESUME."
            )
            return Divergence(ignored["step"], ignored["trusted"], reason)
        else:
            self.report()
            if complete:
                self._close_replay()
            self.remember()
            return None
        self.remember()
        alone = len(hosts) == 1 and len(self._post.state.attempts(self._post.declared)[-1].hosts) > 1
        trusted = min(trusted, origin_step - 1) if origin_step else trusted
        newest = max(self._post.state.generation(self._post.declared).checkpoints, default=0)
        if not (self._post.declared.stage.recipe or origin_step or refused or self._numbering.agrees(newest)):
            step, trusted = newest + 1, self._numbering.checkpoint_before(trusted)
        return Divergence(step, trusted, reason, origin_step, hosts.pop() if alone else None)

    def _ignored_rollback(self) -> Record | None:
        """The guard's last rollback, if this attempt came right after it and has logged no loss."""
        state, declared = self._post.state, self._post.declared
        if len(self._numbering) or declared.stage.recipe or not self._settings.enabled:
            return None
        *earlier, current = state.attempts(declared)
        for last in state.generation(declared).rollbacks[-1:]:
            follows = last["attempt"] == current.number - 1 and earlier[-1].revision == current.revision
            if follows and not last.get("by") and any(old.step is not None for old in earlier):
                return last
        return None

    def _origin(self) -> tuple[int | None, set[str]]:
        seen: list[Record] = []
        for path in self.faults.glob("*.json"):
            with contextlib.suppress(CampaignError):
                seen += filter(None, [read_record(path)])
        first = min((fault["step"] for fault in seen), default=None)
        return first, {fault["host"] for fault in seen if fault["step"] == first}


def record_rollback(post: Post, fall: Divergence) -> tuple[Diagnosis, Decision]:
    """Decide, and record the intent. The checkpoints are moved after that, by this job or the next."""
    stage, generation = post.declared.stage, post.state.generation(post.declared)
    continued = post.state.orders.number("continue", stage.name)
    earlier = [old for old in generation.rollbacks if old["order"] >= continued]
    can_replay = bool(stage.recipe) or (post.lease.folder / "faults" / "replays").exists()  # it uses Guard
    cure = remedy(fall, earlier, list(generation.checkpoints), stage.guard.rollbacks, can_replay)
    post.record(
        "rollback",
        step=fall.step,
        trusted=fall.to_step,
        to_step=cure.to_step,
        reason=fall.reason,
        origin_step=fall.origin_step,
        host=fall.host,
        replay=cure.replay,
        skip=cure.skip,
    )
    blame = (cure.exclude,) if cure.exclude else ()
    diagnosis = Diagnosis(
        "dynamics", Cause.DIVERGED, fall.reason, blame, (f"step {fall.to_step} is the last one trusted",)
    )
    return diagnosis, Decision("stop" if cure.give_up else "rollback", cure.reason, exclude=blame)

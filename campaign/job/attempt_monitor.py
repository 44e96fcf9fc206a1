"""What a job keeps an eye on while its command runs: the lease, people's orders, the clock and the chain."""

import contextlib
import logging
import statistics
import time
from dataclasses import replace

from campaign.base.disk import write_record, write_text
from campaign.job.committer import CheckpointCommitter
from campaign.job.context import Post
from campaign.job.loss_monitor import LossMonitor
from campaign.job.write_activity import WriteActivity
from campaign.journal.curves import CurveWriter
from campaign.logs.progress import Reading
from campaign.policy.budget import grace_seconds
from campaign.policy.watchdog import MAX_TIMEOUT_SECONDS
from campaign.spec.changes import alters_result
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import Interruption
from campaign.supervisor.watch import TrainingProgress

log = logging.getLogger(__name__)

SIGNALLED_SECONDS = 20  # schedulers kill soon after they warn
UNRESPONSIVE_SECONDS = 15  # for a command that has shown no sign of being a trainer
MOVED_ON_SECONDS = 3  # after the checkpoint that it was asked for
LEAST_PATIENCE = 60
STALLED_SAVE_SECONDS = 30  # without growth, once the grace period is over
ADVICE_SECONDS = 600


class AttemptMonitor:
    def __init__(
        self, post: Post, agents: AgentPool, keeper: CheckpointCommitter, guard: LossMonitor, attempt: int
    ) -> None:
        self._post, self._agents, self._keeper, self._attempt = post, agents, keeper, attempt
        self._curve = CurveWriter(post.state.run.curve(post.declared.stage.name, attempt))
        self.stalls: list[float] = []
        self._guard = guard
        self._advised = (0.0, -1)  # when the interval was last worked out, and from how many saves
        self._pulsed = 0.0
        self._first_step: tuple[float, int] | None = None
        self._seen = (post.state.orders.last, post.state.revision, keeper.committed)
        self._asked: tuple[Interruption, float, int] | None = None
        self._saved_since_asked: float | None = None
        self._signalled_at: float | None = None
        self._overdue: tuple[float, int | None, int] | None = None  # since when, at which step and commit
        outputs = post.lease.staging / "outputs"
        self._outputs = WriteActivity([outputs])
        self._saves = WriteActivity(
            [keeper.folder, post.lease.staging],
            lambda: [outputs, *(keeper.folder / name for name in keeper.trusted.values())],
        )

    @property
    def checkpoints_committed(self) -> int:
        return self._keeper.committed

    @property
    def saving(self) -> bool:
        return self._keeper.saving or self._saves.unfinished

    @property
    def grew_at(self) -> float | None:
        return max(filter(None, (self._saves.look(), self._outputs.look())), default=None)

    def scheduler_answers(self) -> bool:
        return self._post.scheduler_answers()

    def take_reading(self, reading: Reading) -> None:
        self._curve.add(reading.step, reading.loss, reading.grad_norm)
        self._guard.take(reading, self._keeper.newest)

    def take_stall(self, seconds: float) -> None:
        self.stalls.append(seconds)

    def record_drill(self, index: int, host: str) -> None:
        self._post.record("drill", index=index, host=host)
        log.info(f"Drill: {self._post.declared.stage.drill[index].fault} on {host}.")

    def record_straggler(self, host: str, reason: str) -> None:
        self._post.record(
            "host", host=host, verdict="slow", weight=0.5, reason=reason, evidence=[], attempt=self._attempt
        )
        log.info(f"{host} is a straggler. {reason}")

    def interruption(self, progress: TrainingProgress) -> Interruption | None:
        post = self._post
        found = post.reason_to_leave() or self._update()
        if found and found.kind == "superseded":
            return found
        with contextlib.suppress(OSError):  # the disk is full or away, and the trainer will tell
            self._guard.report()
            self._advise()
        self._agents.confirm_lease()
        self.write_pulse(progress)
        if self._seen != (seen := (post.state.orders.last, post.state.revision, self._keeper.committed)):
            with contextlib.suppress(OSError):
                post.state.refresh()
            self._guard.remember()
            if seen[:2] != self._seen[:2] or post.state.has_checkpoint_readers(post.declared.stage.name):
                post.tend_chain()
            self._seen = seen
        if post.state.generation(post.declared).pending_rollback is not None:
            return Interruption(
                "rollback", post.state.generation(post.declared).rollbacks[-1]["reason"], urgent=True
            )
        if self._guard.has_fallen:
            return Interruption("diverged", "The loss has diverged.", urgent=True)
        if found and not self._asked:
            self._asked = (found, time.monotonic(), self._keeper.committed)
        if not self._asked:
            return None
        # A trainer that was asked to leave is leaving, even if the stop has been lifted since.
        found = found or self._asked[0]
        return replace(found, urgent=found.urgent or self._has_had_its_time(found, progress))

    def _advise(self) -> None:
        """Our own checkpointer reads this after each save."""
        when, saves = self._advised
        if len(self.stalls) != saves or time.monotonic() - when > ADVICE_SECONDS:
            self._advised = (time.monotonic(), len(self.stalls))
            seconds = self._post.checkpoint_interval(
                statistics.median(self.stalls[-5:]) if self.stalls else None
            )
            write_text(self._post.lease.folder / "interval", f"{seconds:.10g}\n")

    def _update(self) -> Interruption | None:
        old = self._post.declared
        new = self._post.state.declared.get(old.stage.name, old)
        if new.revision != old.revision and alters_result(old.stage, new.stage):
            return Interruption("updated", "The stage was updated.")
        if new.source_revision > old.revision and self._keeper.trusted:
            return Interruption("updated", "The source was updated.")
        return None

    def _has_had_its_time(self, interruption: Interruption, progress: TrainingProgress) -> bool:
        assert self._asked
        _, asked_at, committed = self._asked
        now, stage = time.monotonic(), self._post.declared.stage
        if self._post.signalled.is_set():
            self._signalled_at = self._signalled_at or now
            return now - self._signalled_at > SIGNALLED_SECONDS
        if interruption.kind == "walltime":
            return False
        trusted = self._keeper.trusted
        if self._keeper.committed > committed:
            self._saved_since_asked = self._saved_since_asked or now
            moved_on = self._keeper.committed > committed + 1 or (progress.step or 0) > max(
                trusted, default=0
            )
            if moved_on and not self.saving and now - self._saved_since_asked > MOVED_ON_SECONDS:
                return True
        trains = trusted or self.saving or progress.step is not None or stage.recipe
        usual = max(grace_seconds(stage), LEAST_PATIENCE) if trains else UNRESPONSIVE_SECONDS
        overdue = now - asked_at > (usual if stage.grace is None else stage.grace)
        return overdue and not self._is_finishing_a_save(now, progress)

    def _is_finishing_a_save(self, now: float, progress: TrainingProgress) -> bool:
        """No deadline presses, so one save that still grows may end. A command that trains on may not."""
        self._overdue = self._overdue or (now, progress.step, self._keeper.committed)
        since, step, committed = self._overdue
        if progress.step != step and (self._keeper.committed > committed or not self.saving):
            return False
        grew_at = self._saves.look()
        return (
            grew_at is not None and now - grew_at < STALLED_SAVE_SECONDS and now - since < MAX_TIMEOUT_SECONDS
        )

    def write_pulse(self, progress: TrainingProgress, force: bool = False) -> None:
        """What `status` shows of a running attempt, and what tells other nodes that this one lives."""
        post, agents, now = self._post, self._agents, time.monotonic()
        if progress.step is not None and self._first_step is None:
            self._first_step, force = (now, progress.step), True
        if not force and now - self._pulsed < (0.5 if agents.machine.virtual else 2):
            return
        self._pulsed = now
        self._curve.flush()
        since, first = self._first_step or (now, 0)
        quiet = agents.silent(agents.machine.hosts, longer_than=3 * agents.beat)
        pulse = {
            "link": post.link,
            "attempt": self._attempt,
            "time": time.time(),
            "step": progress.step,
            "total": progress.total,
            "loss": None if progress.loss is None else str(progress.loss),
            "rate": ((progress.step or 0) - first) / (now - since) if now - since > 1 else None,
            "nodes_heard": len(agents.connected()) - len(quiet),
        }
        with contextlib.suppress(OSError):
            write_record(post.state.run.pulse(post.declared.stage.name), pulse)

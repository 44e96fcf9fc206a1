"""Records how an attempt's training begins, and warns of what `policy/start_checks.py` finds."""

import functools
import logging
import math
import statistics

from campaign.base import clock
from campaign.base.polling import PollTimer
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.journal.curves import read_curve
from campaign.journal.events import StageWarning, StepsAdvanced, TrainingBegan
from campaign.logs.progress import Reading
from campaign.node.trainer import failure_save
from campaign.node.trainer.saving import ORDERED_SAVE
from campaign.policy import start_checks
from campaign.policy.start_checks import FIRST_LOSSES, StartFacts
from campaign.supervisor.watch import TrainingProgress

_TRAINS_AGAIN = (
    "It trains more than once, and only the first training is saved and resumed: make each a stage."
)

log = logging.getLogger(__name__)


class StartMonitor:
    """`take` and `start_over` are called on other threads than the main one, and touch no disk."""

    def __init__(self, run: StageRun, attempt: int, committer: CheckpointCommitter) -> None:
        self._run, self._attempt, self._committer = run, attempt, committer
        self._timer = PollTimer(0.25, 2)
        self._losses: list[float] = []
        self._first_step_at: float | None = None
        self._save_announced_at: float | None = None
        self._settled: set[str] = set()  # topics that are not checked again in this attempt

    def take(self, reading: Reading) -> None:
        if self._first_step_at is None:
            self._first_step_at = clock.monotonic()
            self._timer.hurry()
        if len(self._losses) < FIRST_LOSSES and reading.loss is not None and math.isfinite(reading.loss):
            self._losses.append(reading.loss)

    def start_over(self) -> None:
        self._losses, self._first_step_at, self._settled = [], None, set()

    def check(self, progress: TrainingProgress, began_at: float, ended_at: float | None = None) -> None:
        """Its times stop at `ended_at`, since a wait for the storage after that is no training."""
        has_ended, now = ended_at is not None, clock.monotonic() if ended_at is None else ended_at
        if not (self._timer.due() or has_ended or progress.trainer.name != self._run.attempts[-1].trainer):
            return
        self._record_beginning(progress)
        run, facts, trainer = self._run, self._facts(progress, began_at, now), progress.trainer
        *earlier, attempt = run.attempts
        advances = (progress.step or 0) > max((old.step or 0 for old in earlier), default=0)
        if advances and not attempt.progressed and start_checks.resumes_by_itself(attempt, earlier):
            log.info("It has resumed by itself, from a save that is not recognised, and advances.")
            run.record(StepsAdvanced())
        if run.stage.recipe is None or facts.will_report:
            self._warn("steps", start_checks.check_steps(facts, earlier, attempt.resumed_from is not None))
        if run.version.origin != "launch":  # whose command need not save
            self._warn("saves", start_checks.check_saves(facts, run.generation, str(run.checkpoint_folder)))
        if run.stage.checkpoints.on_failure and not run.generation.open_replay and trainer.run <= 1:
            self._warn("on_failure", start_checks.check_on_failure(facts, has_ended))
        rollbacks = [old for old in run.generation.rollbacks[-1:] if old.attempt == attempt.number - 1]
        to_step = rollbacks[0].event.to_step if rollbacks else None
        self._warn("resume", start_checks.check_resume(facts, attempt, earlier, to_step))
        if trainer.name or trainer.aside:
            aside = trainer.aside and f"It is no longer saved or followed from inside, since {trainer.aside}."
            self._warn("adapter", aside or "")
        if trainer.run > 1:
            self._warn(start_checks.TRAININGS, _TRAINS_AGAIN)
        if trainer.stalls and ORDERED_SAVE not in trainer.warnings:
            self._warn(ORDERED_SAVE, "")
        for topic, text in trainer.warnings.items():
            self._warn(topic, text)
        if len(self._losses) == FIRST_LOSSES and attempt.resumed_from is None and self._parent:
            self._warn("branch", start_checks.check_branch(self._losses, *self._parent))

    def _record_beginning(self, progress: TrainingProgress) -> None:
        trainer, known = progress.trainer, self._run.attempts[-1]
        can = () if trainer.aside else tuple(sorted(trainer.can))
        if (trainer.name, can, progress.first_step) != (known.trainer, known.can, known.first_step):
            began = TrainingBegan(
                attempt=self._attempt,
                trainer=trainer.name,
                can=can,
                first_step=progress.first_step,
                imported=trainer.imported,
                mirror_step=trainer.mirror_step,
            )
            self._run.record(began)

    def _facts(self, progress: TrainingProgress, began_at: float, now: float) -> StartFacts:
        trainer = progress.trainer
        if self._save_announced_at is None and (progress.announced_save or trainer.stalls):
            self._save_announced_at = now
        return StartFacts(
            age=now - began_at,
            first_step=progress.first_step,
            step=progress.step,
            resumed_at=trainer.resumed_at if trainer.reports_steps or "save" in trainer.can else None,
            names_epochs=progress.names_epochs,
            will_report=trainer.reports_steps,
            can_save="save" in trainer.can and not trainer.aside and not trainer.stalls,
            training_for=0 if self._first_step_at is None else now - self._first_step_at,
            sees_saves=self._committer.sees_saves,
            save_announced=None
            if self._save_announced_at is None or progress.step is None
            else now - self._save_announced_at,
            answers_on_failure=failure_save.TOPIC in trainer.warnings
            or not {"save-on-failure", "mirror"}.isdisjoint(trainer.can | trainer.withdrawn),
        )

    def _warn(self, topic: str, reason: str | None) -> None:
        """A warning is given once while it holds. One on where an attempt began, for each such attempt."""
        known = self._run.generation.warnings.get(topic, "")
        if reason is None or reason == known or (reason and topic in self._settled):
            return
        if reason:
            self._settled.add(topic)
            log.warning("%s", reason)
        self._run.record(StageWarning(topic=topic, reason=reason))

    @functools.cached_property
    def _parent(self) -> tuple[str, float, float] | None:
        """The stage whose model this one starts from, with its loss at its start and at that model."""
        run = self._run
        for source in () if run.stage.recipe else run.stage.inputs.values():  # a recipe always loads it
            parent = run.state.plans.stages.get(source.stage or "")
            is_model = source.kind == "checkpoint" or (source.type or "").endswith("checkpoint")
            if parent is None or not is_model:
                continue
            until = source.step or math.inf
            attempts = [
                old
                for old in run.state.history.attempts(parent)
                if (old.first_step or old.resumed_from or 0) <= until and (old.step or old.first_step)
            ]
            losses = [
                point.loss
                for old in attempts[:1] + attempts[1:][-1:]
                for point in read_curve(run.dir.curve(parent.stage.name, old.number))
                if point.loss is not None and math.isfinite(point.loss) and (point.step or 0) <= until
            ]
            if len(losses) > 1:
                return parent.stage.name, losses[0], statistics.median(losses[1:][-FIRST_LOSSES:])
        return None

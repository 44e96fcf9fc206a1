"""One call of `Trainer.fit`, followed from its checkpoint to its last step."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from . import launch
from .batches import TrainingData
from .callback import callback_for
from .loading import FitStart, trusting
from .position import LoopResume, Point, logged_metrics, schedules_kept
from .readings import StepReadings, total_steps
from .saving import FitSaves, epoch_is_ending

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.protocol import Capability
    from campaign.node.trainer.run import TrainingRun

Original = Callable[..., Any]


class FollowedFit:
    """A method that takes `original` stands in for one of Lightning's, and gets that one's arguments.

    The script's code and the collectives stay outside `job.guard`: the former's errors are its own, and a
    rank must take part in the latter even after an error of ours.
    """

    _run: TrainingRun

    def __init__(self, package: ModuleType, job: TrainerJob, trainer: Any) -> None:
        self._job, self._trainer = job, trainer
        self._data, self._readings = TrainingData(trainer), StepReadings(trainer)
        self.start = FitStart(job, trainer)
        self.saves = FitSaves(job, trainer, self._data, self._readings)
        self._callback = callback_for(package, self)
        self._resume: LoopResume | None = None
        self._is_set_up = self._has_begun = self._passing_through = False
        self._last_outputs: Any = None
        self._metrics: dict[str, Any] = {}  # as last reported

    @contextlib.contextmanager
    def callback_added(self) -> Iterator[None]:
        callbacks, saving = self._trainer.callbacks, self._trainer.checkpoint_callbacks
        callbacks.insert(callbacks.index(saving[0]) if saving else len(callbacks), self._callback)
        try:
            yield
        finally:
            self._trainer.callbacks = [each for each in self._trainer.callbacks if each is not self._callback]

    def owns(self, part: Any) -> bool:
        """Whether this loop, connector, fetcher or callback is at work for this fit."""
        trainer = self._trainer
        if self._passing_through or (self._has_begun and not self._run.is_followed):
            return False
        if getattr(part, "trainer", part) is trainer or part is trainer.fit_loop._data_fetcher:
            return True
        return any(part is each for each in trainer.callbacks)

    @contextlib.contextmanager
    def _unfollowed(self) -> Iterator[None]:
        self._passing_through = True
        try:
            yield
        finally:
            self._passing_through = False

    @property
    def _is_training(self) -> bool:
        return self._has_begun and self._run.is_followed and not self._passing_through

    @property
    def _is_saved(self) -> bool:
        """Not Lightning's save on an exception, which one rank may make alone."""
        return self._is_training and self._run.is_first and not self._trainer.interrupted

    def parse_ckpt_path(
        self, original: Original, _: Any, fn: Any, asked: Any, *rest: Any, **more: Any
    ) -> Any:
        return self.start.parse(lambda path: original(fn, path, *rest, **more), asked)

    def prepare_data(self, original: Original, _: Any) -> None:
        """The ranks have met, and the callbacks are set up next."""
        if self._trainer.world_size > 1 and not torch.distributed.is_initialized():
            self._job.step_aside("this strategy's ranks do not use torch.distributed")
            self._passing_through = True
        else:
            self.start.allow_own_config()
        original()

    def load(self, original: Original, _: Any, named: Any = None, *rest: Any, **more: Any) -> None:
        """By now the ranks have met, and each ModelCheckpoint knows its folder."""
        self._run = self._job.new_run(next(iter(self.start.folders()), None))
        self.start.load(self._run, original, named, *rest, **more)
        if position := self.start.position:
            places = position["ranks"]
            self._data.return_to(places[self._trainer.global_rank % len(places)])
            self._readings.uncounted_steps = position["uncounted_steps"]

    def run_stage(self, original: Original, trainer: Any) -> Any:
        """Lightning has restored the loops, and the sanity check comes next."""
        if position := self.start.position:
            if trainer.ckpt_path != self.start.path:  # a LearningRateFinder has loaded one of its own since
                restore = trainer._checkpoint_connector.restore
                restore(self.start.path, **trusting(restore))
            with self._job.guard("return to the checkpoint's place"):
                self._resume = LoopResume(trainer, position)
        self._is_set_up = True
        return original()

    def run_loop(self, original: Original, loop: Any) -> None:
        if not self._is_set_up or self._has_begun:  # a trial of a LearningRateFinder or a BatchSizeFinder
            with self._unfollowed():
                original()
            return
        if self._resume:
            with self._job.guard("return to the checkpoint's place"):
                self._resume.before_training()
        loop.setup_data()
        self._begin()
        try:
            if self._resume and loop.skip:  # resumed at the end; scripts export in `on_train_end`
                loop.on_run_start()
                loop.on_run_end()
            else:
                original()
        finally:
            self._readings.end()
        self._run.finish(self._readings.step)

    def _begin(self) -> None:
        trainer, total = self._trainer, None
        with self._job.guard("count the steps"):
            self._readings.begin()
            total, self._metrics = total_steps(trainer), dict(logged_metrics(trainer))
        can: set[Capability] = {"steps", "resume", "save"}
        if trainer.lightning_module.automatic_optimization:
            can.add("skip")
        with _without_lightnings_sigterm(trainer):
            step, leader = self._readings.step, trainer.is_global_zero
            self._run.begin(step, total, leader=leader, add_up=self._add_up, can=can)
        self._has_begun = True
        self.start.say_if_inexact()

    def _add_up(self, numbers: list[float]) -> list[float]:
        if self._trainer.world_size == 1:
            return numbers
        sums = torch.tensor(numbers, dtype=torch.float32, device=self._trainer.strategy.root_device)
        torch.distributed.all_reduce(sums)
        return sums.tolist()

    def iterate(self, original: Original, _: Any) -> Any:
        with self._job.guard("follow the data"):
            self._data.before_pass()
        return original()

    def start_epoch(self, original: Original, _: Any) -> None:
        resume = self._resume
        with self._job.guard("follow the data"):
            if resume:
                resume.before_epoch()
            self._data.before_epoch()
        with schedules_kept(self._trainer) if resume and resume.in_mid_epoch else contextlib.nullcontext():
            original()

    def start_batches(self, original: Original, _: Any, fetcher: Any) -> None:
        resume, self._resume = self._resume, None
        original(fetcher)
        if resume and resume.in_mid_epoch:
            resume.restore_counters()
            with self._run.phase("load"):
                self._data.seek()
        with self._job.guard("follow the data"):
            self._data.before_batch()

    def optimize(self, original: Original, loop: Any, *arguments: Any, **named: Any) -> Any:
        """A skipped step's batches never reach the model, whose running statistics they could spoil."""
        if not self._run.should_skip(self._readings.step + 1):
            outputs = original(*arguments, **named)
            self._last_outputs = outputs if self._run.should_skip(self._readings.step + 1) else None
            return outputs
        if not self._trainer.fit_loop._should_accumulate():
            loop.optim_progress.optimizer.step.increment_ready()
            loop.optim_progress.optimizer.step.increment_completed()
        # The script's `on_train_batch_end` may count on a loss.
        return self._last_outputs or {"loss": torch.zeros((), device=self._trainer.strategy.root_device)}

    def before_update(self, optimizer: Any) -> None:
        if self._is_training and self._trainer.is_global_zero:
            with self._job.guard("read the gradient norm"):
                self._readings.measure_norm(optimizer)

    def after_batch(self, outputs: Any) -> None:
        if self._is_training:
            self._readings.count_batch()
            with self._job.guard("read the loss"):
                self._readings.add_loss(outputs)

    def end_batch(self, original: Original, _: Any, *arguments: Any, **named: Any) -> None:
        """All hooks of the batch have run, and a validation may follow."""
        trainer, readings = self._trainer, self._readings
        if readings.has_stepped:
            if self._run.step(readings.step, *readings.take()):
                self.saves.is_due = True
            if readings.step % max(1, trainer.log_every_n_steps) == 0:
                self.report_metrics()
        original(*arguments, **named)
        # At an epoch's last batch, a save waits for the hooks that sum up what the script has collected.
        if self.saves.is_due and readings.has_stepped and not epoch_is_ending(trainer):
            self._save("between batches")
        readings.has_stepped = False
        with self._job.guard("follow the data"):
            self._data.before_batch()

    def end_epoch(self, original: Original, _: Any) -> None:
        original()
        self.report_metrics()
        self._save("between epochs")

    def _save(self, point: Point) -> None:
        if not self._is_saved:
            return
        try:
            with self._unfollowed():
                write = functools.partial(self._trainer.save_checkpoint, weights_only=False)
                self.saves.settle(self._run, point, write)
        except SystemExit:
            launch.release_children(self._trainer)
            raise

    def save_for_callback(self, original: Original, callback: Any, *arguments: Any, **named: Any) -> None:
        with self.saves.by_callback(callback):
            original(*arguments, **named)

    def save_checkpoint(self, original: Original, _: Any, *arguments: Any, **named: Any) -> None:
        save = functools.partial(original, *arguments, **named)
        if not self._is_saved:
            save()
            return
        given = {**dict(zip(("filepath", "weights_only"), arguments)), **named}
        with self._run.phase("save"):
            self.saves.by_script(save, given.get("filepath"), bool(given.get("weights_only")))

    def set_phase(self, name: str | None) -> None:
        if self._is_training:
            self._run.set_phase(name)

    def report_metrics(self) -> None:
        """Lightning keeps each metric's latest tensor, so one that was reported before is old."""
        if self._is_training and self._trainer.is_global_zero:
            with self._job.guard("read the metrics"):
                earlier, self._metrics = self._metrics, dict(logged_metrics(self._trainer))
                new = {name: value for name, value in self._metrics.items() if value is not earlier.get(name)}
                self._run.metrics(self._readings.step, new)


@contextlib.contextmanager
def _without_lightnings_sigterm(trainer: Any) -> Iterator[None]:
    """Around `begin`, whose handler calls the one before it. Lightning's would leave with no save."""
    scripts = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
    if scripts is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    lightnings = signal.signal(signal.SIGTERM, scripts)
    yield
    if signal.getsignal(signal.SIGTERM) == scripts:  # no saves are ordered in this fit
        signal.signal(signal.SIGTERM, lightnings)

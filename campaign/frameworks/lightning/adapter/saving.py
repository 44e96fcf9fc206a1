"""Saves that the job orders, and which of the script's own the stage can resume from.

The stage gets a hard link to a save of the script's. It costs no time, and outlives `save_top_k`, whose
default of 1 would leave nothing to roll back to. Saves that the script keeps for good get a symbolic link,
so that the stage's retention does not put them out of a branch's reach.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .loading import is_local, model_checkpoints
from .position import EPOCH_ENDS, KEY, LoopPosition, Point, describe

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob
    from campaign.node.trainer.run import TrainingRun

    from .batches import DataPlace, TrainingData
    from .readings import StepReadings


class OwnSave(NamedTuple):
    path: str
    seconds: float
    point: Point
    is_kept: bool  # never deleted or overwritten by the script


class FitSaves:
    """Gives the stage a checkpoint at the first point after an order, or after a save of the script's.

    That is a link to the script's save if training can go on exactly from it, and otherwise a new save.
    All ranks decide alike, since saving is collective.
    """

    def __init__(self, job: TrainerJob, trainer: Any, data: TrainingData, readings: StepReadings) -> None:
        self._job, self._trainer, self._data, self._readings = job, trainer, data, readings
        self.is_due = False
        self._own: OwnSave | None = None
        self._position: LoopPosition | None = None  # for the checkpoint that is being written
        self._callback: Any = None  # the ModelCheckpoint that is writing it

    @contextlib.contextmanager
    def by_callback(self, callback: Any) -> Iterator[None]:
        self._callback = callback
        try:
            yield
        finally:
            self._callback = None

    def by_script(self, save: Callable[[], None], path: Any, weights_only: bool) -> None:
        trainer, callback, began = self._trainer, self._callback, time.monotonic()
        if weights_only:
            save()
            return
        point = point_of(trainer, self._readings.has_stepped) if callback else None
        with self._positioned(point):
            save()
        if _background_writers(trainer):
            return  # it is not complete yet, and a save of ours would hold up training
        self.is_due = True
        # `last.ckpt` comes second, and is the same but for its name.
        if point and is_local(path) and is_last_to_save(trainer, callback) and not self._own:
            is_kept = callback.save_top_k == -1 and _names_the_step(path, trainer.global_step)
            self._own = OwnSave(os.path.abspath(path), time.monotonic() - began, point, is_kept)

    def settle(self, run: TrainingRun, point: Point, save: Callable[[str], None]) -> None:
        """Make the save that is due, if any. The process may then leave."""
        if not self.is_due:
            return
        own, step, trainer = self._own, self._readings.step, self._trainer
        self.is_due, self._own = False, None
        if own and (own.point in EPOCH_ENDS) != (point in EPOCH_ENDS):  # a later hook has ended the epoch
            own = None

        def write(target: str) -> None:
            if own is None:
                with self._positioned(point):
                    save(target)
                _wait_for_writers(trainer)
            elif trainer.is_global_zero:
                link(own.path, target, trainer.global_step)

        name, spent = f"step={step}.ckpt", own.seconds if own else 0.0
        if own and own.is_kept:
            with run.own_save(step, own.path, name, spent):
                pass
        run.save(step, name, write, spent)  # which writes nothing if the step is saved

    @contextlib.contextmanager
    def _positioned(self, point: Point | None) -> Iterator[None]:
        if point:
            place: DataPlace | None = None
            with self._job.guard("note the place in the data"):
                place = self._data.place(epoch_has_ended=point in EPOCH_ENDS)
            places: list[Any] = [place] * self._trainer.world_size
            if len(places) > 1:
                torch.distributed.all_gather_object(places, place)
            with self._job.guard("note the place in the loop"):
                if all(places):
                    self._position = describe(self._trainer, point, self._readings.uncounted_steps, places)
        try:
            yield
        finally:
            self._position = None

    def add_position(self, checkpoint: dict[str, Any]) -> None:
        if self._position:
            checkpoint[KEY] = self._position


def epoch_is_ending(trainer: Any) -> bool:
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._is_training_done or (trainer.should_stop and loop._can_stop_early))


def point_of(trainer: Any, has_stepped: bool) -> Point | None:
    """Where a ModelCheckpoint is saving, or None if training could not go on exactly from there."""
    hook = trainer.lightning_module._current_fx_name
    if hook == "on_train_epoch_end":
        return "epoch"
    # Gradients that are being accumulated are not saved, nor what a script collects for the epoch's end.
    if not has_stepped or epoch_is_ending(trainer):
        return None
    if hook == "on_validation_end" or (hook == "on_train_batch_end" and not _batch_has_more_to_do(trainer)):
        return "batch"
    return None


def _batch_has_more_to_do(trainer: Any) -> bool:
    """The module's own `on_train_batch_end` and a validation both come after the callbacks."""
    hook, loop = type(trainer.lightning_module).on_train_batch_end, trainer.fit_loop
    if not hook.__qualname__.startswith("ModelHooks."):
        return True
    by_the_clock = getattr(trainer, "_val_check_time_interval", None)  # on which ranks would differ
    return not by_the_clock and bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def is_last_to_save(trainer: Any, callback: Any) -> bool:
    """A checkpoint would lack the record of a save that another callback makes just after it."""
    callbacks = model_checkpoints(trainer)
    later = callbacks[callbacks.index(callback) + 1 :]
    if trainer.lightning_module._current_fx_name == "on_train_batch_end":
        return not any(each._every_n_train_steps or each._train_time_interval for each in later)
    return not any(each._every_n_epochs for each in later)


def _names_the_step(path: Any, global_step: int) -> bool:
    return global_step in map(int, re.findall(r"\d+", os.path.basename(path)))


def link(source: str, target: str, global_step: int) -> None:
    """A name without the step is used again, and may be overwritten in place, so that save is copied."""
    place = _link_or_copy if _names_the_step(source, global_step) else shutil.copyfile
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=place)
    else:
        place(source, target)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        shutil.copyfile(source, target)


def _background_writers(trainer: Any) -> list[Any]:
    """AsyncCheckpointIO, which may be wrapped in others."""
    writers, plugin = [], getattr(trainer.strategy, "_checkpoint_io", None)
    while plugin is not None:
        if hasattr(plugin, "_executor"):
            writers.append(plugin)
        plugin = getattr(plugin, "checkpoint_io", None)
    return writers


def _wait_for_writers(trainer: Any) -> None:
    for writer in _background_writers(trainer):
        if writer._executor is not None:
            writer._executor.submit(lambda: None).result()  # it has one thread
        if writer._error:
            raise writer._error

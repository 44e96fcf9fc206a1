"""Connects `Trainer.fit` of `lightning.pytorch` and of `pytorch_lightning` to the job.

A callback reads the steps. Lightning has no hook for choosing a checkpoint, for the moments between two
batches or for leaving out an update, so the methods that do those are wrapped. They are wrapped on their
classes, which keeps a Trainer fit to be pickled.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import launch
from .fit import FollowedFit

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob

_CONNECTORS = "trainer.connectors"

# Lightning's method, and the one of `FollowedFit` that is called in its place while a fit is followed.
_FIT_METHODS = {
    "trainer.trainer.Trainer._run_stage": "run_stage",
    "trainer.trainer.Trainer.save_checkpoint": "save_checkpoint",
    f"{_CONNECTORS}.checkpoint_connector._CheckpointConnector._parse_ckpt_path": "parse_ckpt_path",
    f"{_CONNECTORS}.checkpoint_connector._CheckpointConnector._restore_modules_and_callbacks": "load",
    f"{_CONNECTORS}.data_connector._DataConnector.prepare_data": "prepare_data",
    "loops.fit_loop._FitLoop.run": "run_loop",
    "loops.fit_loop._FitLoop.on_advance_start": "start_epoch",
    "loops.fit_loop._FitLoop.on_advance_end": "end_epoch",
    "loops.training_epoch_loop._TrainingEpochLoop.on_run_start": "start_batches",
    "loops.training_epoch_loop._TrainingEpochLoop.on_advance_end": "end_batch",
    "loops.optimization.automatic._AutomaticOptimization.run": "optimize",
    "loops.fetchers._DataFetcher.__iter__": "iterate",
    "callbacks.model_checkpoint.ModelCheckpoint._save_checkpoint": "save_for_callback",
}

_followed: list[FollowedFit] = []  # the fit that is under way, if any


def install(module: ModuleType, job: TrainerJob) -> None:
    """Wrap all of the methods, or none if one of them is missing."""
    wrappers: dict[str, Callable[..., Any]] = {
        "trainer.trainer.Trainer._fit_impl": functools.partial(_fit, module, job),
        f"{_CONNECTORS}.accelerator_connector._AcceleratorConnector.__init__": launch.place_ranks,
        f"{_CONNECTORS}.signal_connector._SignalConnector.register_signal_handlers": launch.never_requeue,
        "strategies.launchers.multiprocessing._MultiProcessingLauncher.launch": launch.spawn,
        "plugins.environments.SLURMEnvironment.detect": launch.under_own_srun,
    }
    wrappers.update({path: functools.partial(_to_followed, name) for path, name in _FIT_METHODS.items()})
    found = [(*_find(module, path), wrapper) for path, wrapper in wrappers.items()]
    for owner, name, wrapper in found:
        _wrap(owner, name, wrapper)
    launch.note_ranks_per_node()


def _find(package: ModuleType, path: str) -> tuple[type, str]:
    module, class_name, name = path.rsplit(".", 2)
    owner = getattr(importlib.import_module(f"{package.__name__}.{module}"), class_name)
    if name not in vars(owner):
        raise AttributeError(f"this Lightning has no {class_name}.{name}")
    return owner, name


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original method, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner)[name], staticmethod) else wrapped)


def _to_followed(name: str, original: Callable[..., Any], part: Any, /, *arguments: Any, **named: Any) -> Any:
    if _followed and _followed[0].owns(part):
        return getattr(_followed[0], name)(functools.partial(original, part), part, *arguments, **named)
    return original(part, *arguments, **named)


def _fit(
    package: ModuleType, job: TrainerJob, original: Any, trainer: Any, /, *arguments: Any, **named: Any
) -> Any:
    fit = None
    if not job.aside and not _followed:
        with job.guard("follow fit()"):
            if not _is_a_trial(trainer):
                launch.check_ranks(trainer)
                fit = FollowedFit(package, job, trainer)
    if fit is None:
        return original(trainer, *arguments, **named)
    _followed.append(fit)
    try:
        with fit.callback_added():
            return original(trainer, *arguments, **named)
    finally:
        _followed.clear()


def _is_a_trial(trainer: Any) -> bool:
    """`fast_dev_run` and the Tuner's searches call `fit` too, and are not the training."""
    return bool(trainer.fast_dev_run) or any(
        getattr(each, "_early_exit", False) for each in trainer.callbacks
    )

"""Runs inside a torchtitan trainer: reports its steps, resumes it, saves it on order, and skips batches.

torchtitan has no callbacks, and forks of it replace `__init__`, `train` and `train_step`. So each trainer
object is found as it is made, and the methods that its loop calls are wrapped while `train` runs.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .loop import TitanLoop

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob


def install(module: ModuleType, job: TrainerJob) -> None:
    if module.__name__ == "torchtitan.trainer":
        _find_by_class(module.Trainer, job)
    else:
        _find_by_checkpointer(module.CheckpointManager, job)


def _find_by_class(trainer_class: Any, job: TrainerJob) -> None:
    new = trainer_class.__new__

    def new_and_follow(cls: type, *arguments: Any, **keywords: Any) -> Any:
        trainer = new(cls) if new is object.__new__ else new(cls, *arguments, **keywords)
        _follow(trainer, job)
        return trainer

    trainer_class.__new__ = staticmethod(new_and_follow)


def _find_by_checkpointer(manager_class: Any, job: TrainerJob) -> None:
    """Before 0.3 the trainer's class lies in `__main__`. It hands itself over as a state to be saved."""
    initialise = manager_class.__init__

    @functools.wraps(initialise)
    def initialise_and_follow(manager: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(manager, *arguments, **keywords)
        trainer = (keywords.get("states") or {}).get("train_state")
        if hasattr(trainer, "train_step"):
            _follow(trainer, job)

    manager_class.__init__ = initialise_and_follow


def _follow(trainer: Any, job: TrainerJob) -> None:
    with job.guard("follow the trainer"):
        if "train" in vars(trainer):
            return
        train = trainer.train

        @functools.wraps(train)
        def followed_train(*arguments: Any, **keywords: Any) -> Any:
            loop = None
            if not job.aside:
                with job.guard("follow this trainer"):
                    loop = TitanLoop(trainer, job)
            call = functools.partial(train, *arguments, **keywords)
            return loop.train(call) if loop else call()

        trainer.train = followed_train

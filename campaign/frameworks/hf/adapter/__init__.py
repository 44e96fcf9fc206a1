"""The adapter for Hugging Face's Trainer and its subclasses, such as TRL's.

It runs inside the trainer's process, and replaces `Trainer.train` with a version that the job can follow.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .training import FollowedTraining, check_trainer_class

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob


def install(module: ModuleType, job: TrainerJob) -> None:
    check_trainer_class(module.Trainer)
    plain_train, plain_evaluate = module.Trainer.train, module.Trainer.evaluate
    trained: list[tuple[weakref.ref[Any], Callable[[Any], None]]] = []  # the last that has finished, if any
    signature = inspect.signature(plain_train)

    @functools.wraps(plain_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trained.clear()
        call = signature.bind(trainer, *args, **kwargs)
        if call.arguments.get("trial") is not None:
            job.step_aside("a hyperparameter search has no one training to resume")
        named, ignored = map(call.arguments.get, ("resume_from_checkpoint", "ignore_keys_for_eval"))
        with contextlib.ExitStack() as undo:
            training = None
            if not job.aside:
                with job.guard("attach to the Trainer"):
                    training = FollowedTraining(trainer, job, undo, named)
            if training is None:
                undo.close()
                return plain_train(trainer, *args, **kwargs)
            call.arguments["resume_from_checkpoint"] = training.choose_checkpoint(named, ignored)
            try:
                result = plain_train(*call.args, **call.kwargs)
            except BaseException as error:
                training.fail(error)
                raise
            trained.append((weakref.ref(trainer), training.finish()))
            return result

    @functools.wraps(plain_evaluate)
    def evaluate(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """During training, the callback hears of an evaluation."""
        metrics = plain_evaluate(trainer, *args, **kwargs)
        for finished, report in trained:
            if finished() is trainer:
                with job.guard("report an evaluation"):
                    report(metrics or {})
        return metrics

    module.Trainer.train, module.Trainer.evaluate = train, evaluate

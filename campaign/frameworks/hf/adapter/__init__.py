"""The adapter for Hugging Face's Trainer and its subclasses, such as TRL's.

It runs inside the trainer's process, and replaces `Trainer.train` with a version that the job can follow.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .training import FollowedTraining, check_trainer_class

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob


def install(module: ModuleType, job: TrainerJob) -> None:
    check_trainer_class(module.Trainer)
    plain_train = module.Trainer.train
    signature = inspect.signature(plain_train)

    @functools.wraps(plain_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(trainer, *args, **kwargs)
        if call.arguments.get("trial") is not None:
            job.step_aside("a hyperparameter search has no one training to resume")
        with contextlib.ExitStack() as undo:
            training = None
            if not job.aside:
                with job.guard("attach to the Trainer"):
                    training = FollowedTraining(trainer, job, undo)
            if training is None:
                undo.close()
                return plain_train(trainer, *args, **kwargs)
            named = call.arguments.get("resume_from_checkpoint")
            call.arguments["resume_from_checkpoint"] = training.choose_checkpoint(named)
            result = plain_train(*call.args, **call.kwargs)
            training.finish()
            return result

    module.Trainer.train = train

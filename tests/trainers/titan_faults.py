"""Runs torchtitan on the example's model, with a subclass of its trainer that calls `inject.py`."""

import json
import os
from dataclasses import dataclass, fields

import on_cpu  # noqa: F401

# isort: split
import inject
import tiny_llama
from torchtitan.components.checkpointer import BaseCheckpointManager
from torchtitan.components.validator import Validator
from torchtitan.train import main
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine


class PoisonedEngine(TrainingEngine):
    def optim_step(self):
        inject.poison(self.num_completed_steps + 1, self.model_parts[0])
        return super().optim_step()


class FaultedTrainer(Trainer):
    engine_cls = PoisonedEngine

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        pass

    def train_step(self, data_iterator):
        step = self.engine.num_completed_steps + 1
        inject.before_step(step, self.engine.model_parts[0])
        super().train_step(self.traced(data_iterator, step))
        if step == inject.planned("wait_for_save"):
            self.engine.checkpointer.maybe_wait_for_saving()
        if step == inject.planned("odd_metrics"):
            self.metrics_processor.logger.log([0.5], step)

    def traced(self, batches, step):
        for batch in batches:
            if inject.rank() == 0:
                rate = self.engine.optim.lr_schedulers.schedulers[0].get_last_lr()[0]
                inject.trace("batch", step=step, tokens=batch.labels.tolist(), rate=rate)
            yield batch


def faulted():
    """With gradient accumulation and validation. $TITAN holds the steps and the checkpointer's settings."""
    plain, settings = tiny_llama.pretrain(), json.loads(os.environ["TITAN"])
    config = FaultedTrainer.Config(**{field.name: getattr(plain, field.name) for field in fields(plain)})
    config.training.steps = settings["steps"]
    config.training.num_tokens_per_train_step = 2 * tiny_llama.CONTEXT * int(os.environ["WORLD_SIZE"])
    config.validator = Validator.Config(freq=15, steps=1, dataloader=config.dataloader)
    config.metrics.log_freq = 2
    saving = settings["checkpointer"]
    config.checkpointer = saving and type(config.checkpointer)(**saving)
    return config


if __name__ == "__main__":
    if inject.planned("lacks"):
        delattr(BaseCheckpointManager, inject.planned("lacks"))
    main()

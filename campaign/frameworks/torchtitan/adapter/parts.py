"""Finds a trainer's parts, which each release of torchtitan keeps somewhere else."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .patching import replaced, require


class TitanParts:
    """Raises if the trainer lacks one. From 0.4 on an engine holds the model, and before that the trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.has_engine = hasattr(trainer, "engine")
        self.state = trainer.engine if self.has_engine else trainer
        self.config = trainer.job_config if hasattr(trainer, "job_config") else trainer.config
        if getattr(getattr(self.config, "fault_tolerance", None), "enable", False):
            raise RuntimeError("TorchFT runs each replica by itself, and recovers it")
        require(trainer, "train_step", "should_continue_training", "metrics_processor", "dataloader")
        require(self.state, "device", "model_parts", "num_completed_steps" if self.has_engine else "step")
        self.optim = self.state.optim if self.has_engine else trainer
        require(self.optim, "optimizers", "lr_schedulers")
        self.total = int(self.config.training.steps)
        self.leads = torch.distributed.get_rank() == 0
        self.has_loss = getattr(self.state, "pp_has_last_stage", True)
        self.manager: Any = getattr(self.state, "checkpointer", None)  # the script's, even if it is disabled
        self.distributed_utils = importlib.import_module("torchtitan.distributed.utils")

    @property
    def step(self) -> int:
        return int(self.state.num_completed_steps if self.has_engine else self.trainer.step)

    @property
    def running_step(self) -> int:
        """As `train_step` is called. Without an engine, the loop has counted it already."""
        return self.step + 1 if self.has_engine else self.step

    @property
    def stops_before_a_bad_update(self) -> bool:
        """Whether it asserts on the device that the gradient norm is finite, where we can read that first."""
        return self.has_engine and not getattr(self.config.optim, "enable_cuda_graph", False)

    def add_up(self, numbers: list[float]) -> list[float]:
        if torch.distributed.get_world_size() == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.float32, device=self.state.device)
        torch.distributed.all_reduce(tensor)
        return tensor.tolist()

    @contextlib.contextmanager
    def without_update(self) -> Iterator[None]:
        """Inside, `train_step` draws its batches and moves the schedule on, but computes and logs nothing."""
        zero = torch.zeros((), device=self.state.device)

        def give_zero(*arguments: Any, **keywords: Any) -> torch.Tensor:
            return zero

        def only_schedule(*arguments: Any, **keywords: Any) -> torch.Tensor:
            self.optim.lr_schedulers.step()
            return zero

        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(replaced(self.trainer.metrics_processor, should_log=lambda step: False))
            enter(replaced(self.optim.optimizers, step=give_zero))
            if self.has_engine:
                result = SimpleNamespace(loss=zero, loss_metrics=[])
                enter(replaced(self.state, loss=zero, forward_backward=lambda *_, **__: result))
                enter(replaced(self.optim, step=only_schedule))
            else:
                enter(replaced(self.trainer, forward_backward_step=give_zero))
                enter(replaced(self.distributed_utils, clip_grad_norm_=give_zero))
            yield

    def new_manager(self) -> Any:
        """A checkpoint manager for a script that uses none. It starts no thread and no process group."""
        settings = {"folder": os.environ["CAMPAIGN_CHECKPOINTS"], "keep_latest_k": 0}
        if self.manager is None:
            kind = importlib.import_module("torchtitan.components.checkpointer").CheckpointManager
            config = kind.Config(initial_load_model_only=False, **settings)
        else:
            kind, config = type(self.manager), type(self.config.checkpoint)(enable=True, **settings)
        offered = {
            "config": config,
            "checkpoint_config": config,
            "dataloader": self.trainer.dataloader,
            "model_parts": self.state.model_parts,
            "optimizers": self.optim.optimizers,
            "lr_schedulers": self.optim.lr_schedulers,
            "ema": getattr(self.optim, "ema", None),
            "states": {"train_state": self.state},
            "extra_states": {"train_state": self.state, "dataloader": self.trainer.dataloader},
            "sd_adapter": None,
        }
        wanted = inspect.signature(kind).parameters
        return kind(**{name: value for name, value in offered.items() if name in wanted})

    def hf_converter(self) -> Any:
        """What translates a Hugging Face model's weights. None if the model has no such thing."""
        if self.has_engine:
            return self.state.state_dict_adapter
        if hasattr(self.trainer, "train_spec"):
            kind = self.trainer.train_spec.state_dict_adapter
            return kind and kind(self.trainer.model_args, self.config.model.hf_assets_path)
        kind = self.config.model_spec.state_dict_adapter
        return kind and kind(self.trainer.model_config, self.config.hf_assets_path)

"""Follows a script that trains with Accelerate. It runs inside the trainer."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from campaign.node.trainer.job import TrainerJob


def install(module: ModuleType, job: TrainerJob) -> None:
    from .accelerator import AcceleratorAdapter  # late, as jobs import `step_file` and must not load torch

    AcceleratorAdapter(job).wrap(module.Accelerator, module.AcceleratedOptimizer)

"""Long training campaigns as chains of scheduler jobs that recover by themselves."""

# Ranks and agents import this package too, so its names load only when they are used.
from __future__ import annotations

import importlib

TYPE_CHECKING = False  # importing `typing` would slow every restart
if TYPE_CHECKING:
    from typing import Any

    from campaign.artifacts.types import (
        Artifact,
        Dataset,
        DCPCheckpoint,
        Directory,
        File,
        HFCheckpoint,
        Metrics,
    )
    from campaign.base.errors import BadInput, CampaignError
    from campaign.workflow.apps import load_stages, stage_app
    from campaign.workflow.executor import CampaignExecutor
    from campaign.workflow.observer import StageFailed

__all__ = [
    "Artifact",
    "BadInput",
    "CampaignError",
    "CampaignExecutor",
    "DCPCheckpoint",
    "Dataset",
    "Directory",
    "File",
    "HFCheckpoint",
    "Metrics",
    "StageFailed",
    "load_stages",
    "stage_app",
]

_HOMES = {
    "BadInput": "base.errors",
    "CampaignError": "base.errors",
    "CampaignExecutor": "workflow.executor",
    "StageFailed": "workflow.observer",
    "load_stages": "workflow.apps",
    "stage_app": "workflow.apps",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("parsl-campaign")
    if name not in __all__:
        raise AttributeError(f"module 'campaign' has no attribute {name!r}")
    return getattr(importlib.import_module(f"campaign.{_HOMES.get(name, 'artifacts.types')}"), name)

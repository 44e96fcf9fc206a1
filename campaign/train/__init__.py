"""For a trainer: device set-up, a checkpointer, the guard and metrics. Needs the `train` extra."""

from campaign.train.checkpointer import Checkpointer, Save
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable
from campaign.train.guard import Guard
from campaign.train.reporting import report_metrics
from campaign.train.runtime import Runtime, setup

__all__ = [
    "CheckpointFailed",
    "CheckpointMismatch",
    "CheckpointUnreadable",
    "Checkpointer",
    "Guard",
    "Runtime",
    "Save",
    "report_metrics",
    "setup",
]

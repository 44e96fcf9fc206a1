"""What a trainer may import: device set-up, a checkpointer and the guard. Needs the `train` extra."""

from campaign.train.checkpointer import Checkpointer, Save
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable
from campaign.train.guard import Guard
from campaign.train.runtime import Runtime, setup

__all__ = [
    "CheckpointFailed",
    "CheckpointMismatch",
    "CheckpointUnreadable",
    "Checkpointer",
    "Guard",
    "Runtime",
    "Save",
    "setup",
]

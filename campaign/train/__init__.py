"""What a trainer may import: device set-up and a checkpointer. Needs the `train` extra."""

from campaign.train.checkpointer import Checkpointer, Save
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable
from campaign.train.runtime import Runtime, setup

__all__ = [
    "CheckpointFailed",
    "CheckpointMismatch",
    "CheckpointUnreadable",
    "Checkpointer",
    "Runtime",
    "Save",
    "setup",
]

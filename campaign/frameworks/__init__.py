"""What we know of each training framework: its adapter, checkpoint layout and log formats.

Each framework has a folder here. Another package adds one by pointing an entry point of the group
`campaign.frameworks` at a `Framework`. The names below are all that it needs.
"""

from campaign.base.files import exists, files_under, names_in
from campaign.frameworks.protocol import Adapter, CheckpointLayout, Completeness, Framework, StepLine

__all__ = [
    "Adapter",
    "CheckpointLayout",
    "Completeness",
    "Framework",
    "StepLine",
    "exists",
    "files_under",
    "names_in",
]

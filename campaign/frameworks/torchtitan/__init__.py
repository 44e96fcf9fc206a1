"""torchtitan, and other trainers that save with plain `torch.distributed.checkpoint`."""

from pathlib import Path

from campaign.frameworks.protocol import Adapter, Framework
from campaign.frameworks.torchtitan.layout import TorchtitanLayout

FRAMEWORK = Framework(
    TorchtitanLayout(),
    adapter=Adapter(
        path=Path(__file__).with_name("adapter"),
        modules=("torchtitan.trainer", "torchtitan.components.checkpoint"),
        # Importing torchtitan itself asks for the device, after which a process cannot be forked.
        preload=("torch.distributed.checkpoint", "torch.distributed.fsdp"),
        saves_for=r"\btorchtitan\b",
    ),
)

"""PyTorch Lightning."""

from pathlib import Path

from campaign.frameworks.lightning.layout import LightningLayout
from campaign.frameworks.protocol import Adapter, Framework

FRAMEWORK = Framework(
    LightningLayout(),
    adapter=Adapter(
        Path(__file__).with_name("adapter"),
        modules=("lightning.pytorch", "pytorch_lightning"),
        preload=("torch", "torch._dynamo"),  # Lightning itself reads the rank as it is imported
        saves_for=r"(import|from) (pytorch_)?lightning\b(?!\.fabric| import Fabric)",
    ),
)

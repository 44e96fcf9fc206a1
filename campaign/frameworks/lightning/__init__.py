"""PyTorch Lightning."""

from campaign.frameworks.lightning.layout import LightningLayout
from campaign.frameworks.protocol import Framework

FRAMEWORK = Framework(LightningLayout())

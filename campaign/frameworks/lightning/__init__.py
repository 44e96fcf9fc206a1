"""PyTorch Lightning."""

from campaign.frameworks.common import LastFileLayout
from campaign.frameworks.protocol import Framework


class LightningLayout(LastFileLayout):
    """`epoch=0-step=N.ckpt` is one file that appears by rename, or a folder of shards."""

    name_pattern = r"(?:.*[-_])?step=(\d+).*\.ckpt"
    single_file = True
    last_files = (".metadata", "meta.pt")


FRAMEWORK = Framework(LightningLayout())

"""torchtitan, and other trainers that save with plain `torch.distributed.checkpoint`."""

from campaign.frameworks.common import LastFileLayout
from campaign.frameworks.protocol import Framework


class TorchtitanLayout(LastFileLayout):
    """`step-N/` is whole once it holds `.metadata`, which is written after every rank's shard."""

    name_pattern = r"step[-_]?(\d+)"
    last_files = (".metadata",)

    def recognises(self, names: frozenset[str]) -> bool:
        # ezpz writes the same files and meta.json, and is whole only with its marker.
        return ".metadata" in names and "meta.json" not in names


FRAMEWORK = Framework(TorchtitanLayout())

"""Our own checkpointer, ezpz, and any trainer that writes `.complete` last."""

from campaign.artifacts.checksums import COMPLETE
from campaign.frameworks.common import LastFileLayout
from campaign.frameworks.protocol import Framework


class MarkerLayout(LastFileLayout):
    """`step-N/`, or a folder of any name, is whole once it holds the marker."""

    name_pattern = r"step[-_]?(\d+)"
    free_names = True
    last_files = (COMPLETE,)

    def recognises(self, names: frozenset[str]) -> bool:
        return COMPLETE in names


FRAMEWORK = Framework(MarkerLayout())

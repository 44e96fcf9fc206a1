"""OLMo-core."""

from campaign.frameworks.common import LastFileLayout
from campaign.frameworks.protocol import Framework


class OlmoLayout(LastFileLayout):
    """`stepN/` is whole once it holds the three files that OLMo-core itself looks for."""

    name_pattern = r"step(\d+)"
    last_files = ("train/rank0.pt", "model_and_optim/.metadata", ".metadata.json")

    def recognises(self, names: frozenset[str]) -> bool:
        return "model_and_optim" in names or ".metadata.json" in names


FRAMEWORK = Framework(OlmoLayout())

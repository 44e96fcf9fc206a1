"""What the job knows of the toy framework."""

from pathlib import Path

from campaign.frameworks import Adapter, CheckpointLayout, Completeness, Framework, exists


class ToyLayout(CheckpointLayout):
    name_pattern = r"toy-(\d+)"

    def judge(self, path, step, previous):
        return Completeness(path / "END", None if exists(path / "END") else "it has no END")


FRAMEWORK = Framework(
    ToyLayout(),
    adapter=Adapter(
        Path(__file__).with_name("toyframe_adapter.py"), ("toyframe",), preload=("toyframe", "toyframe_extra")
    ),
)

"""The checkpoints and log lines of the trainer in `train.py`."""

from pathlib import Path

from campaign.frameworks import CheckpointLayout, Completeness, Framework, StepLine, exists


class SnapshotLayout(CheckpointLayout):
    """A folder such as `snap_000010` is whole once it holds `DONE`."""

    name_pattern = r"snap_(\d+)"
    artifact_type = "directory"

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        done = path / "DONE"
        return Completeness(done, None if exists(done) else "it has no DONE")


SNAPSHOTS = Framework(
    layout=SnapshotLayout(),
    step_lines=(StepLine("tick ", r"tick (?P<step>\d+)/(?P<total>\d+) cost (?P<loss>[\d.]+)"),),
)

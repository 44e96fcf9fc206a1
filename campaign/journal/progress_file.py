"""The running attempt's latest step and loss. Other nodes also see by it that the head lives."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from campaign.base.disk import FORMAT, discard, from_stored, read_record, scratch_name

LONGEST_INTERVAL_SECONDS = 3  # between two writes


@dataclass(frozen=True)
class ProgressReport:
    attempt: int
    time: float
    slot: int | None = None
    step: int | None = None
    stepped_at: float | None = None  # when that step was logged
    total: int | None = None
    loss: str | None = None  # as text, since JSON has no NaN
    rate: float | None = None  # steps a second
    nodes_heard: int = 0
    trusted_until: int | None = None  # set while the loss guard doubts the steps after this one
    phase: str | None = None  # such as "evaluation", if the trainer reports a pause in training
    metrics: dict[str, float] = field(default_factory=dict)  # the latest that it has reported


def write_progress(path: Path, report: ProgressReport) -> None:
    """Replace the file in as few calls as can be, since a job does so every few seconds."""
    stored = {"format": FORMAT, **asdict(report)}
    stored["link"] = stored.pop("slot")
    scratch = scratch_name(path)
    try:
        with open(scratch, "xb") as file:
            file.write(json.dumps(stored).encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except OSError:
        discard(scratch)
        raise


def read_progress(path: Path, attempt: int | None = None) -> ProgressReport | None:
    """None if there is none, or if it is not of that `attempt`."""
    stored = read_record(path)
    if stored is None or attempt not in (None, stored["attempt"]):
        return None
    return from_stored(ProgressReport, stored, slot=stored.get("link"))

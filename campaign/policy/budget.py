"""When a chain of jobs has become futile."""

from collections.abc import Sequence
from typing import NamedTuple

from campaign.base.durations import format_duration
from campaign.spec.stage import Stage


class NoProgressJob(NamedTuple):
    """A job that ended without progress."""

    hit_walltime: bool
    reason: str


def retry_budget_exceeded(barren: Sequence[NoProgressJob], stage: Stage) -> str | None:
    """Why the chain must stop, given its jobs since the last progress; None if it may go on."""
    timed_out = sum(job.hit_walltime for job in barren)
    if timed_out >= stage.limits.walltimes:
        return (
            f"{timed_out} jobs reached their walltime of {format_duration(stage.walltime)} without a new "
            "checkpoint, so the stage cannot save within one walltime: save sooner or ask for more time."
        )
    if len(barren) >= stage.limits.jobs:
        return f"{len(barren)} jobs in a row ended without progress; the last: {barren[-1].reason}"
    return None


def grace_seconds(stage: Stage) -> float:
    """How long before the deadline the trainer is asked to save and leave."""
    if stage.grace is not None:
        return min(stage.grace, stage.walltime / 2)
    return min(600, max(stage.walltime / 10, min(15, stage.walltime / 4)))

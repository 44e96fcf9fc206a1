"""When a chain of jobs has spent its retry budget without progress, and must stop."""

from collections.abc import Sequence
from typing import NamedTuple

from campaign.base.durations import format_duration
from campaign.spec.stage import Stage


class NoProgressJob(NamedTuple):
    """A job that ended without progress."""

    hit_walltime: bool
    reason: str


def retry_budget_exceeded(jobs: Sequence[NoProgressJob], stage: Stage) -> str | None:
    """Why the chain must stop, given its jobs since the last progress; None if it may go on."""
    timed_out = sum(job.hit_walltime for job in jobs)
    if timed_out >= stage.limits.walltimes:
        return (
            f"{timed_out} jobs reached their walltime of {format_duration(stage.walltime)} without a new "
            "checkpoint, so the stage cannot save within one walltime: save sooner or ask for more time."
        )
    if len(jobs) >= stage.limits.jobs:
        return f"{len(jobs)} jobs in a row ended without progress; the last: {jobs[-1].reason}"
    return None

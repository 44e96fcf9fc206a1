"""When a chain of jobs has reached a retry limit without progress, and must stop."""

from collections.abc import Sequence
from typing import NamedTuple

from campaign.base.durations import format_duration
from campaign.journal.events import JobLeft
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobInfo

FULL_SHARE = 0.9  # of its walltime; a job that the scheduler gave less was cut short


class NoProgressJob(NamedTuple):
    """A job that ended without progress."""

    hit_walltime: bool
    reason: str
    preempted: bool = False
    seconds: float | None = None  # that it had, if it was preempted or its walltime was not the stage's


def no_progress_job(left: JobLeft | None, info: JobInfo, reason: str) -> NoProgressJob:
    """From what the job recorded as it left, if it got to, and what the scheduler says of it."""
    endings = (left.kind if left else None, info.ending)
    seconds = left.seconds if left else None
    if seconds is None and info.started and info.ended and endings[0] in (None, "signalled"):
        seconds = info.ended - info.started
    return NoProgressJob("walltime" in endings, reason, "preempted" in endings, seconds)


def retry_limit_reached(jobs: Sequence[NoProgressJob], stage: Stage) -> str | None:
    """Why the chain must stop, given its jobs since the last progress; None if it may go on.

    A job that the scheduler cut short says nothing against the stage. It has a limit of its own, and
    counts as the part of a walltime that it had, so that no chain spends its allocation on nothing.
    """
    limits, walltime = stage.limits, format_duration(stage.walltime)
    cut_short = [job for job in jobs if _was_cut_short(job, stage)]
    others = [job for job in jobs if not _was_cut_short(job, stage)]
    timed_out = sum(job.hit_walltime for job in others)
    if timed_out >= limits.walltimes:
        return (
            f"{timed_out} jobs reached their walltime of {walltime} without a new "
            "checkpoint, so the stage cannot save within one walltime: save sooner or ask for more time."
        )
    if len(others) >= limits.jobs:
        return f"{len(others)} jobs in a row ended without progress; the last: {others[-1].reason}"
    spent = timed_out * stage.walltime + sum(min(job.seconds or 0, stage.walltime) for job in cut_short)
    if len(cut_short) >= limits.preemptions or spent >= limits.walltimes * stage.walltime:
        return (
            f"The scheduler preempted or shortened {len(cut_short)} jobs, and "
            f"{format_duration(round(spent))} of running brought no new checkpoint: save sooner, or use a "
            "queue where jobs run for longer."
        )
    return None


def _was_cut_short(job: NoProgressJob, stage: Stage) -> bool:
    is_shorter = job.seconds is not None and job.seconds < FULL_SHARE * stage.walltime
    return job.preempted or (job.hit_walltime and is_shorter)

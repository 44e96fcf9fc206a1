"""How many jobs a stage should have waiting in the queue, and when a failed submission is tried again."""

from collections.abc import Sequence

from campaign.spec.requests import may_chain
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobInfo

FIRST_RETRY_SECONDS = 10
LONGEST_RETRY_SECONDS = 600
REPAIR_BACKOFF_AFTER_SECONDS = 300  # of failures; before that, every repair tries


def jobs_wanted(stage: Stage, has_working_job: bool, asking_job: Stage | None) -> int:
    """For a ready stage. `asking_job` is the stage of the job that would submit, or None for a person.

    A working job needs one successor. Only a person queues the stage's `ahead` jobs, which are for sites
    where a job cannot submit.
    """
    if asking_job is not None and not may_chain(asking_job):
        return 0
    ahead = stage.ahead if asking_job is None else 0
    if not has_working_job:
        return 1 + ahead
    return max(ahead, 1) if may_chain(stage) else ahead


def is_too_soon_to_resubmit(failure_times: Sequence[float], now: float) -> bool:
    """`failure_times` are of the latest submissions that failed in a row, newest first."""
    if not failure_times:
        return False
    delay = min(LONGEST_RETRY_SECONDS, FIRST_RETRY_SECONDS << min(len(failure_times) - 1, 10))
    return now - failure_times[0] < delay


def is_too_soon_to_repair(failure_times: Sequence[float], now: float) -> bool:
    """The same for `run --repair`. Its timer spaces the tries already, so only a fast one is slowed down."""
    lasted = failure_times[0] - failure_times[-1] if failure_times else 0
    if lasted < REPAIR_BACKOFF_AFTER_SECONDS:
        return False
    return now - failure_times[0] < min(LONGEST_RETRY_SECONDS, lasted / 10)


def is_worth_replacing(job: JobInfo, is_replacement: bool) -> bool:
    """Whether a stage's next job should give way to a new one, which counts against its limit of jobs.

    One that a limit blocks gets one new try. That then stays, to start when the limit has been raised.
    """
    return job.stuck and not job.held and not (job.blocked and is_replacement)


def turn_order(has_job: bool, last_submitted: float) -> tuple[bool, float]:
    """Sorts stages for a queue that may lack room for all.

    A stage with no job comes before any successor, and among those the one whose last job is the oldest.
    """
    return has_job, last_submitted

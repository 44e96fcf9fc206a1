"""Decides whether a stage needs a person, and says what they should do.

There are three answers. An `Alarm` is listed under `attention` and sent as `stalled`. `Calm.WELL` ends an
alarm. `Calm.UNSURE` is for what should mend itself, or cannot be told now: it neither raises an alarm nor
ends one, so that none is sent twice. `chain/attention.py` gathers the facts.

To add a reason, add its facts to `StageFacts` and a function to `_RULES`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from campaign.base.durations import format_duration
from campaign_providers.jobs import JobInfo

MOMENT_SECONDS = 10  # between a stage becoming ready and its submission
REFUSED_SECONDS = 60  # for which a refusal may last while it is tried again
DEFERRED_SECONDS = 3600  # the same for a full queue, and for a successor whose refusal is known to pass
REPLACEMENT_SECONDS = 300  # within which the scheduler finds that a new job cannot start either
UNANSWERED_SECONDS = 24 * 3600  # longer than a usual maintenance
MOST_DROPPED = 3  # successors in a row
SHORTEST_DEFAULT_SECONDS = 6 * 3600  # without a step in a running job; no default watchdog waits as long
PAUSE_MARGIN = 4  # times the longest pause that is known to be healthy

_REPAIR = "`campaign run FILE --repair`"


@dataclass(frozen=True)
class Alarm:
    reason: str
    announced_as: str | None = None  # the event that has told of it already, such as `failed`


class Calm(Enum):
    WELL = "well"
    UNSURE = "unsure"


Finding = Alarm | Calm


@dataclass(frozen=True)
class Refusals:
    """A stage's latest submissions, which have all failed. The rest describes the last of them."""

    since: float
    count: int
    error: str
    is_final: bool = False  # the scheduler gave no sign that it would pass
    queue_full: bool = False
    only_of_jobs: bool = False  # no login node has tried, and one may be allowed what a compute node is not


@dataclass(frozen=True)
class ProgressFacts:
    """When a stage last got further. It is a step, a checkpoint, or else the stage's first submission."""

    at: float
    limit: float | None = None  # `notify.stalled_after`: None for the default, and zero for never
    running_since: float | None = None  # of the working job, if the stage is known to take steps
    longest_pause: float = 0  # that it has shown, or that its watchdog was told to allow


@dataclass(frozen=True)
class StageFacts:
    """What is known of a stage that has failed or should have a job. Times are epoch seconds."""

    failure: Alarm | None = None
    working: bool = False  # a job of it runs, and has not begun to leave
    waiting: tuple[JobInfo, ...] = ()  # its jobs in the queue, the next first
    unanswered: bool = False  # the scheduler does not say what has become of one of its jobs
    unanswered_since: float | None = None  # if that was seen before, and no job has shown life since
    transferring: bool = False  # an input is on its way, so it needs no job yet
    may_chain: bool = True
    waits_for_budget: bool = False  # that other stages' jobs hold
    refusals: Refusals | None = None
    dropped: int = 0  # its last jobs in a row that left the queue unstarted, and not at our request
    replaced_at: float | None = None  # when its waiting job took the place of one that could never start
    ready_at: float = 0  # when it was declared or continued, or the checkpoint that it reads was committed
    progress: ProgressFacts | None = None
    # The rest is the same for all stages of a campaign.
    repair_expected: bool = False  # a timer or an attached driver will soon queue what is missing
    being_submitted: bool = False  # a process is queueing jobs right now, as a job does when it leaves
    has_jobs: bool = False  # some stage has a job queued or working
    has_retrying_job: bool = False  # some working job may submit
    last_job_left: float = 0


def assess(facts: StageFacts, now: float) -> Finding:
    """The first alarm that a rule raises. Without one, the stage is well only if no rule is unsure."""
    findings = [rule(facts, now) for rule in _RULES]
    alarms = (finding for finding in findings if isinstance(finding, Alarm))
    return next(alarms, Calm.UNSURE if Calm.UNSURE in findings else Calm.WELL)


def _has_failed(facts: StageFacts, now: float) -> Finding:
    return facts.failure or Calm.WELL


def _cannot_start(facts: StageFacts, now: float) -> Finding:
    job = next((job for job in facts.waiting if job.held or job.blocked or job.stuck), None)
    if job is None:
        is_new = facts.replaced_at is not None and now - facts.replaced_at < REPLACEMENT_SECONDS
        return Calm.UNSURE if is_new else Calm.WELL
    subject = f"Its successor, job {job.id}," if facts.working else f"Job {job.id}"
    why = f" ({job.reason})" if job.reason else ""
    if job.held:
        return Alarm(f"{subject} is held{why}. Release it, or end the chain with `campaign stop`.")
    if job.blocked and not job.stuck:
        return Alarm(
            f"{subject} waits behind a limit that waiting will not lift{why}. Have the allocation or the "
            "limit raised, or change the account or the job's size and use `campaign run FILE --update`."
        )
    if job.blocked:
        return Alarm(
            f"{subject} can never start{why}. Have the limit raised, or change the request and use "
            "`campaign run FILE --update`."
        )
    if not facts.working and facts.replaced_at is None and (facts.repair_expected or facts.being_submitted):
        return Calm.UNSURE  # it is about to be replaced, which often helps
    return Alarm(f"{subject} can never start{why}. {_REPAIR} replaces it, once no job of the stage runs.")


def _is_unanswered(facts: StageFacts, now: float) -> Finding:
    if not facts.unanswered:
        return Calm.WELL
    if facts.unanswered_since is None or now - facts.unanswered_since < UNANSWERED_SECONDS:
        return Calm.UNSURE
    return Alarm(
        f"For {format_duration(UNANSWERED_SECONDS)} the scheduler has not said what has become of its job. "
        "See whether the scheduler is down, and whether its commands work on this host."
    )


def _has_no_job(facts: StageFacts, now: float) -> Finding:
    if facts.failure or facts.transferring or facts.working or facts.waiting or facts.waits_for_budget:
        return Calm.WELL
    refusals = facts.refusals
    if facts.unanswered and (not refusals or now - refusals.since < REFUSED_SECONDS):
        return Calm.UNSURE  # a submission that timed out has often made a job
    if refusals is None:
        is_moment = facts.being_submitted or now - facts.ready_at < MOMENT_SECONDS
        if is_moment or facts.repair_expected:
            return Calm.UNSURE
        return Alarm(f"It has no job. {_REPAIR} queues one.")
    is_retried = facts.repair_expected or facts.has_retrying_job or facts.being_submitted
    if not refusals.queue_full:
        if facts.repair_expected and refusals.only_of_jobs:
            return Calm.UNSURE
        if is_retried and not _has_lasted(refusals, REFUSED_SECONDS, now):
            return Calm.UNSURE
    elif facts.has_jobs:
        return Calm.WELL  # it waits its turn
    elif is_retried and now - max(refusals.since, facts.last_job_left) < DEFERRED_SECONDS:
        return Calm.UNSURE
    return Alarm(f"No job could be queued: {_advice(refusals)}")


def _has_no_successor(facts: StageFacts, now: float) -> Finding:
    """Where jobs cannot queue one, having none is routine, and the job tells as it leaves."""
    if not facts.working:
        return Calm.WELL
    if facts.dropped >= MOST_DROPPED and not facts.repair_expected:
        return Alarm(
            f"Its last {facts.dropped} successors left the queue without starting. Find out what removes "
            f"them, and until then run {_REPAIR} on a timer."
        )
    if facts.waiting:
        return Calm.WELL
    if refusals := facts.refusals:
        if refusals.queue_full:
            return Calm.WELL
        if facts.repair_expected and refusals.only_of_jobs:
            return Calm.UNSURE
        if _has_lasted(refusals, REFUSED_SECONDS if refusals.is_final else DEFERRED_SECONDS, now):
            return Alarm(f"It runs, but no successor could be queued: {_advice(refusals)}")
        return Calm.UNSURE
    if not facts.dropped:
        return Calm.WELL
    if facts.may_chain or facts.repair_expected:
        return Calm.UNSURE
    return Alarm(f"Its successor left the queue without starting. {_REPAIR} queues another.")


def _makes_no_progress(facts: StageFacts, now: float) -> Finding:
    """By default only a running job's time counts, since a queue may take weeks and be healthy."""
    progress = facts.progress
    if progress is None or progress.limit == 0:
        return Calm.WELL
    if progress.limit is not None:
        since, limit = progress.at, progress.limit
    elif progress.running_since is not None:
        since = max(progress.at, progress.running_since)
        limit = max(SHORTEST_DEFAULT_SECONDS, PAUSE_MARGIN * progress.longest_pause)
    else:
        return Calm.WELL
    if now - since <= limit:
        return Calm.WELL
    if facts.working:
        look = "Read `campaign logs`"
    elif facts.transferring:
        look = f"See what {_REPAIR} says of its input"
    else:
        look = "See why its job does not start"
    return Alarm(
        f"It has made no progress for more than {format_duration(round(limit))}. {look}, or raise "
        "notify.stalled_after if this is normal."
    )


def _has_lasted(refusals: Refusals, seconds: float, now: float) -> bool:
    return refusals.count > 1 and now - refusals.since >= seconds


def _advice(refusals: Refusals) -> str:
    said = refusals.error.rstrip(".")
    if refusals.queue_full:
        return f"{said}. Run {_REPAIR} once the queue has room; `campaign check FILE --timer` automates that."
    return f"{said}. Mend that if it does not pass; {_REPAIR} on a login node tries again."


_RULES: tuple[Callable[[StageFacts, float], Finding], ...] = (
    _has_failed,
    _cannot_start,
    _is_unanswered,
    _has_no_job,
    _has_no_successor,
    _makes_no_progress,
)

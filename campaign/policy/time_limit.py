"""When a job has to be gone, and why. A scheduler may move that time while the job runs."""

import math
from dataclasses import dataclass, replace

from campaign.base.durations import format_duration
from campaign.policy.attempt_result import InterruptionKind
from campaign.policy.grace import SIGNALLED_SECONDS, grace_seconds, kill_seconds
from campaign.spec.stage import Stage
from campaign_providers.jobs import JobInfo

SAME_SECONDS = 5  # two answers of a scheduler may differ by this much, and mean the same deadline
_PREEMPTED = "The job is being preempted."


@dataclass(frozen=True)
class TimeLimit:
    """A deadline, and what the job says as it leaves for it."""

    deadline: float  # epoch seconds
    kind: InterruptionKind = "walltime"
    reason: str = "The job is reaching its walltime."
    walltime: float | None = None  # the job's length, where that is not the stage's `walltime`
    learnt: float | None = None  # when the job heard of it, if that was not at its start
    is_enforced: bool = False  # the scheduler is ending the job already

    def is_near(self, stage: Stage, now: float) -> bool:
        """Whether the trainer should be asked to save and leave."""
        if self.is_enforced or self.kind == "preempted":
            return True
        return self.deadline - now < grace_seconds(self._as_granted(stage))

    def is_over(self, stage: Stage, now: float) -> bool:
        """Whether a trainer that has not left is to be killed. At short notice it gets to try a save."""
        if self.is_enforced:
            return False  # `GracePeriod` decides, as after any signal
        closing = kill_seconds(self._as_granted(stage))
        if self.learnt is None:
            return self.deadline - now < closing
        closing = min(closing, (self.deadline - self.learnt) / 5)
        return now > max(self.deadline - closing, self.learnt + SIGNALLED_SECONDS)

    def _as_granted(self, stage: Stage) -> Stage:
        return stage if self.walltime is None else stage.model_copy(update={"walltime": self.walltime})


def limit_at_start(began: float, asked: float, deadline: float | None) -> TimeLimit:
    """`asked` is the walltime that the job asked for, and `deadline` the scheduler's word.

    The job keeps to what it asked for, if the difference is only Slurm's rounding up to minutes or the
    time that the job's set-up took.
    """
    if deadline is None:
        return TimeLimit(began + asked)
    shortest, longest = asked - max(60, asked / 10), 60 * math.ceil(asked / 60) + SAME_SECONDS
    if shortest <= deadline - began <= longest:
        return TimeLimit(min(deadline, began + asked))
    return _other_length(began, asked, deadline)


def limit_after(
    limit: TimeLimit, info: JobInfo, *, has_moved: bool, began: float, asked: float, now: float
) -> TimeLimit:
    """What becomes of the limit when the scheduler says `info` of the job.

    `has_moved`: its deadline is not the one that it last gave. Silence changes nothing.
    """
    if info.preempted or info.ending == "preempted":
        if info.state == "running" and info.deadline and has_moved:
            return TimeLimit(info.deadline, "preempted", _PREEMPTED, learnt=now)
        return replace(limit, kind="preempted", reason=_PREEMPTED, is_enforced=True)
    if info.ending == "walltime":
        if now < limit.deadline - SAME_SECONDS:
            limit = _other_length(began, asked, now)
        return replace(limit, is_enforced=True)
    if info.state == "running" and info.deadline and has_moved:
        return replace(_other_length(began, asked, info.deadline), learnt=now)
    return limit


def _other_length(began: float, asked: float, deadline: float) -> TimeLimit:
    length = max(1, round(deadline - began))
    reason = (
        f"The job is reaching its walltime, which the scheduler has set to {format_duration(length)} "
        f"instead of {format_duration(asked)}."
    )
    return TimeLimit(deadline, reason=reason, walltime=length)

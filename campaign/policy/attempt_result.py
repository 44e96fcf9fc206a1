"""Is the stage done, does it have more to do, or did the attempt fail?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.journal.history import AttemptRecord
from campaign.policy.diagnose import NOT_FINISHED
from campaign.policy.recovery import Decision

REFUSAL_PAUSES = (5, 10, 20, 40)  # seconds; then another allocation is tried

_BEYOND_HANDLING = (Cause.DIVERGED, Cause.BAD_HOST, Cause.LONE_RANK, Cause.WALLTIME, Cause.PREEMPTED)


@dataclass(frozen=True)
class AttemptFacts:
    exit_code: int
    diagnosis: Diagnosis
    interruption: tuple[str, str] | None = None  # its kind and its reason
    has_outputs: bool = True  # declared ones
    missing: str | None = None  # what is wrong with the first output that is not in place
    progressed: bool = False
    trains: bool = False  # the stage has logged a step or saved a checkpoint
    job_progressed: bool = False
    scheduler_was_away: bool = False
    refusals: int | None = None  # before this one in a row, if the launcher refused what has run before
    own_exit: bool = False  # the trainer itself gave the exit code, and no process under it crashed


class AttemptResult(NamedTuple):
    diagnosis: Diagnosis
    decision: Decision | None = None  # None leaves it to the recovery policy
    counts: bool = False  # against the budgets, unless it made progress


def _plain(reason: str) -> Diagnosis:
    return Diagnosis("none", Cause.NONE, reason)


def classify_attempt(ending: AttemptFacts) -> AttemptResult:
    code, diagnosis = ending.exit_code, ending.diagnosis
    if code == 0 and ending.own_exit and diagnosis.cause not in _BEYOND_HANDLING:
        diagnosis = _plain("It handled the errors in its log.")
        ending = replace(ending, diagnosis=diagnosis)
    if code == 0 and ending.missing is None and (ending.has_outputs or _may_end_without_outputs(ending)):
        return AttemptResult(_plain("The command finished."), Decision("finish", "every output is in place"))
    if ending.interruption:
        plain, decision = _interrupted(*ending.interruption)
        if (
            diagnosis.cause == Cause.BAD_HOST
        ):  # a scheduler may end the job for the very node that we have lost
            return AttemptResult(diagnosis, replace(decision, exclude=diagnosis.blame))
        return AttemptResult(plain, decision)
    if ending.scheduler_was_away:
        away = Diagnosis("scheduler", Cause.NONE, "The launch failed while the scheduler did not answer.")
        return AttemptResult(away, Decision("relaunch", "the scheduler is back"))
    if ending.refusals is not None and diagnosis.cause == Cause.SOFTWARE:
        return _refused(diagnosis, ending.refusals)
    if code == NOT_FINISHED:
        unfinished = _plain(f"The command exited with {NOT_FINISHED}: not finished.")
        if ending.job_progressed and not ending.progressed:
            return AttemptResult(unfinished, Decision("handover", "it sees no use in the rest of this job"))
        return AttemptResult(unfinished, counts=True)
    if code == 0 and diagnosis.cause == Cause.NONE:
        if ending.progressed:
            return AttemptResult(_plain(f"The command exited with 0 after progress, and {ending.missing}."))
        reason = f"The command exited with 0, but saved no new checkpoint and {ending.missing}."
        return AttemptResult(Diagnosis("software", Cause.SOFTWARE, reason), counts=True)
    return AttemptResult(diagnosis, counts=diagnosis.cause not in (Cause.WALLTIME, Cause.PREEMPTED))


def earlier_refusals(attempts: Sequence[AttemptRecord]) -> int | None:
    """The last attempt started no rank. None if the stage, as it is now, never has: then it may be wrong."""
    *earlier, last = attempts
    if not any(old.revision == last.revision and (old.step is not None or old.progressed) for old in earlier):
        return None
    in_this_job = (old for old in reversed(earlier) if old.link == last.link)
    return len(list(itertools.takewhile(lambda old: old.scope == "scheduler", in_this_job)))


def _refused(diagnosis: Diagnosis, refusals: int) -> AttemptResult:
    """For some seconds after its controller restarts, Slurm refuses a step as if it were too large."""
    said = f'"{diagnosis.quote}"' if diagnosis.quote else diagnosis.reason
    reason = f"The launcher refused what it has started before: {said}"
    refused = Diagnosis("scheduler", Cause.NONE, reason, evidence=diagnosis.evidence)
    if refusals < len(REFUSAL_PAUSES):
        return AttemptResult(
            refused, Decision("relaunch", "that often passes", delay=REFUSAL_PAUSES[refusals])
        )
    return AttemptResult(refused, Decision("handover", "it keeps doing so in this job"))


def _may_end_without_outputs(ending: AttemptFacts) -> bool:
    """Exit 0 is then the only sign. It must not be a trainer that leaves as asked, or hide a crash."""
    if ending.interruption and (ending.trains or ending.interruption[0] != "walltime"):
        return False
    return ending.diagnosis.cause == Cause.NONE


def _interrupted(kind: str, reason: str) -> tuple[Diagnosis, Decision]:
    if kind == "stopped":
        return _plain(reason), Decision("stop", "that was asked for")
    if kind == "rollback":
        return _plain(reason), Decision("rollback", "that was asked for")
    if kind == "updated":
        return _plain(reason), Decision("relaunch", "the new version takes over")
    cause = Cause.WALLTIME if kind == "walltime" else Cause.PREEMPTED
    return Diagnosis("scheduler", cause, reason), Decision("handover", "the successor takes over")

"""Is the stage done, does it have more to do, or did the attempt fail?"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from campaign.policy.diagnosis import Cause, Diagnosis
from campaign.policy.endings import NOT_FINISHED
from campaign.policy.recovery import Decision

_BEYOND_HANDLING = (Cause.DIVERGED, Cause.BAD_HOST, Cause.LONE_RANK, Cause.WALLTIME, Cause.PREEMPTED)


@dataclass(frozen=True)
class Ending:
    exit_code: int
    diagnosis: Diagnosis
    interruption: tuple[str, str] | None = None  # its kind and its reason
    has_outputs: bool = True  # declared ones
    missing: str | None = None  # what is wrong with the first output that is not in place
    progressed: bool = False
    trains: bool = False  # the stage has logged a step or saved a checkpoint
    job_progressed: bool = False
    scheduler_was_away: bool = False
    own_exit: bool = False  # the trainer itself gave the exit code, and no process under it crashed


class Verdict(NamedTuple):
    diagnosis: Diagnosis
    decision: Decision | None = None  # None leaves it to the recovery policy
    counts: bool = False  # against the budgets, unless it made progress


def _plain(reason: str) -> Diagnosis:
    return Diagnosis("none", Cause.NONE, reason)


def judge_ending(ending: Ending) -> Verdict:
    code, diagnosis = ending.exit_code, ending.diagnosis
    if code == 0 and ending.own_exit and diagnosis.cause not in _BEYOND_HANDLING:
        diagnosis = _plain("It handled the errors in its log.")
        ending = replace(ending, diagnosis=diagnosis)
    if code == 0 and ending.missing is None and (ending.has_outputs or _may_end_without_outputs(ending)):
        return Verdict(_plain("The command finished."), Decision("finish", "every output is in place"))
    if ending.interruption:
        plain, decision = _interrupted(*ending.interruption)
        if (
            diagnosis.cause == Cause.BAD_HOST
        ):  # a scheduler may end the job for the very node that we have lost
            return Verdict(diagnosis, replace(decision, exclude=diagnosis.blame))
        return Verdict(plain, decision)
    if ending.scheduler_was_away:
        away = Diagnosis("scheduler", Cause.NONE, "The launch failed while the scheduler did not answer.")
        return Verdict(away, Decision("relaunch", "the scheduler is back"))
    if code == NOT_FINISHED:
        unfinished = _plain(f"The command exited with {NOT_FINISHED}: not finished.")
        if ending.job_progressed and not ending.progressed:
            return Verdict(unfinished, Decision("handover", "it sees no use in the rest of this job"))
        return Verdict(unfinished, counts=True)
    if code == 0 and diagnosis.cause == Cause.NONE:
        if ending.progressed:
            return Verdict(_plain(f"The command exited with 0 after progress, and {ending.missing}."))
        reason = f"The command exited with 0, but saved no new checkpoint and {ending.missing}."
        return Verdict(Diagnosis("software", Cause.SOFTWARE, reason), counts=True)
    return Verdict(diagnosis, counts=diagnosis.cause not in (Cause.WALLTIME, Cause.PREEMPTED))


def _may_end_without_outputs(ending: Ending) -> bool:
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

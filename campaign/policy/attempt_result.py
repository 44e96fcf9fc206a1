"""When a stage is done. Otherwise: does it have more to do, or did the attempt fail?

`classify_attempt` comes after `diagnose.py`, which says why the attempt ended, and before `recovery.py`,
which picks the remedy for a failure.
"""

import itertools
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from campaign.base.diagnosis import IDLE_WATCHDOG, NOT_FINISHED, Cause, Diagnosis
from campaign.journal.history import AttemptRecord
from campaign.policy.mass_failure import fail_together
from campaign.policy.recovery import Decision

InterruptionKind = Literal[
    "walltime",
    "extended",
    "preempted",
    "signalled",
    "stopped",
    "updated",
    "superseded",
    "diverged",
    "rollback",
    "started-over",
]

REFUSAL_PAUSES = (5, 10, 20, 40)  # seconds; then another allocation is tried
MOST_FREE_RETRIES = 10  # after storage outages, in a row and without progress

_FROM_THE_SCHEDULER = (Cause.WALLTIME, Cause.PREEMPTED)
_ABORTS = {128 + number for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)}


@dataclass(frozen=True)
class StepCount:
    """How far the stage has trained."""

    reached: int | None = None  # None if it has never logged a step
    total: int | None = None  # None if that is not known
    stride: int = 1  # between two logged steps

    @property
    def at_total(self) -> bool:
        return self.reached is not None and self.total is not None and self.reached >= self.total

    @property
    def well_short(self) -> bool:
        """By more than sparse logging, or counting from 0, explains."""
        return self.reached is not None and self.total is not None and self.reached + self.stride < self.total


@dataclass(frozen=True)
class AttemptFacts:
    exit_code: int  # the trainer's own, if a wrapper such as `| tee` was seen to hide it
    diagnosis: Diagnosis
    interruption: tuple[InterruptionKind, str] | None = None  # why it was asked to leave, or was ended
    has_outputs: bool = True  # declared ones
    missing: str | None = None  # what is wrong with the first output that is not in place
    outputs_prove_whole: bool = False  # each one's own format shows that nothing of it is missing
    outputs_look_torn: bool = False  # a file of theirs is cut short, or has a temporary name
    steps: StepCount = field(default_factory=StepCount)
    cut_short: bool = False  # the trainer itself has shown that its training did not reach its end
    trains: bool = False  # the stage has logged a step or saved a checkpoint
    saved_on_request: bool = False  # it committed a checkpoint after it was asked to leave
    progressed: bool = False
    job_progressed: bool = False
    scheduler_was_away: bool = False
    refusals: int | None = None  # before this one in a row, if the launcher refused what has run before
    own_exit: bool = False  # the trainer itself gave the exit code, and no process under it crashed
    was_exiting: bool = False  # each rank that failed or hung had finished its script
    more_to_run: bool = False  # the command has a later part, which may not have run
    storage_error: str | None = None  # that the job itself met as the attempt ended
    free_retries: int = 0  # that outages have been granted since the last progress


class AttemptResult(NamedTuple):
    diagnosis: Diagnosis
    decision: Decision | None = None  # None leaves it to the recovery policy
    counts: bool = False  # against the retry limits, unless it made progress
    warning: str | None = None  # about a stage that is done


def classify_attempt(facts: AttemptFacts) -> AttemptResult:
    facts = replace(facts, diagnosis=supported_diagnosis(facts))
    if done := _as_done(facts):
        return done
    code, diagnosis = facts.exit_code, facts.diagnosis
    if facts.interruption:
        return _interrupted(*facts.interruption, diagnosis)
    if facts.scheduler_was_away:
        away = Diagnosis("scheduler", Cause.NONE, "The launch failed while the scheduler did not answer.")
        return AttemptResult(away, Decision("relaunch", "the scheduler is back"))
    if _failed_in_an_outage(facts):
        reason = f"It failed during a storage outage ({facts.storage_error})."
        outage = Diagnosis("storage", Cause.STORAGE, reason, evidence=(diagnosis.reason, *diagnosis.evidence))
        return AttemptResult(outage, Decision("relaunch", "the storage is back"))
    if facts.refusals is not None and diagnosis.cause == Cause.SOFTWARE:
        return _refused(diagnosis, facts.refusals)
    if code == NOT_FINISHED:
        unfinished = _no_fault(f"The command exited with {NOT_FINISHED}: not finished.")
        if facts.job_progressed and not facts.progressed:
            return AttemptResult(unfinished, Decision("handover", "it sees no use in the rest of this job"))
        return AttemptResult(unfinished, counts=True)
    if code == 0 and diagnosis.cause == Cause.NONE:
        if facts.cut_short:
            reason = (
                "The command exited with 0, but its training was cut short by an exception. If the script "
                "means to end so, set `adapter: off`."
            )
            return AttemptResult(Diagnosis("software", Cause.SOFTWARE, reason), counts=True)
        if facts.progressed:
            return AttemptResult(_no_fault(f"The command exited with 0 after progress, and {facts.missing}."))
        reason = f"The command exited with 0, but saved no new checkpoint and {facts.missing}."
        return AttemptResult(Diagnosis("software", Cause.SOFTWARE, reason), counts=True)
    return AttemptResult(diagnosis, counts=diagnosis.cause not in _FROM_THE_SCHEDULER)


def _no_fault(reason: str) -> Diagnosis:
    return Diagnosis("none", Cause.NONE, reason)


def _exited_cleanly(facts: AttemptFacts) -> bool:
    """Whether no process is known to have failed."""
    return facts.exit_code in (0, NOT_FINISHED)


def supported_diagnosis(facts: AttemptFacts) -> Diagnosis:
    """What is left of the diagnosis: when no process failed, a message was handled, or only quoted."""
    diagnosis = facts.diagnosis
    if facts.was_exiting and diagnosis.cause == Cause.LONE_RANK:  # libraries do crash as they shut down
        return replace(diagnosis, scope="software", cause=Cause.SOFTWARE, blame=())
    hid_an_error = facts.cut_short and facts.exit_code == 0 and not facts.interruption
    if not _exited_cleanly(facts) or hid_an_error or diagnosis.cause in _FROM_THE_SCHEDULER:
        return diagnosis
    meant_to_exit = facts.own_exit and diagnosis.cause != Cause.DIVERGED  # trainers do exit with 0 on a NaN
    if meant_to_exit or facts.interruption or facts.exit_code == NOT_FINISHED or facts.steps.at_total:
        return _no_fault("It handled the errors in its log.")
    if diagnosis.cause == Cause.BAD_HOST:  # a wrapper may hide a crash, which is worth a strike and no more
        return replace(diagnosis, cause=Cause.LONE_RANK)
    return diagnosis


def _as_done(facts: AttemptFacts) -> AttemptResult | None:
    """The stage is done if its command reached its end, with every output in place."""
    if facts.missing is not None or facts.cut_short:
        return None
    finish, steps = Decision("finish", "every output is in place"), facts.steps
    if facts.exit_code == 0 and _ran_to_its_end(facts):
        warning = (
            f"It ended by itself at step {steps.reached} of {steps.total}." if steps.well_short else None
        )
        return AttemptResult(_no_fault("The command finished."), finish, warning=warning)
    if _failed_only_on_the_way_out(facts):
        how = "hung" if facts.exit_code == IDLE_WATCHDOG else "crashed"
        reason = f"The command reached its end and wrote its outputs, and then {how} on its way out."
        return AttemptResult(
            replace(_no_fault(reason), evidence=facts.diagnosis.evidence), finish, warning=reason
        )
    return None


def _ran_to_its_end(facts: AttemptFacts) -> bool:
    """For exit code 0, which a trainer also gives when it has saved and exported because it was asked to."""
    if facts.interruption and (facts.steps.reached is not None or facts.saved_on_request):
        return facts.steps.at_total
    if facts.has_outputs:
        return True
    # The exit code is then the only sign. It must not be a command that leaves as asked, or hide a crash.
    if facts.interruption and (facts.trains or facts.interruption[0] not in ("walltime", "extended")):
        return False
    return facts.diagnosis.cause == Cause.NONE


def _failed_only_on_the_way_out(facts: AttemptFacts) -> bool:
    """An abort or a hang after the last step, with proof that the export was over."""
    steps = facts.steps
    if _exited_cleanly(facts) or facts.more_to_run or facts.diagnosis.cause == Cause.DIVERGED:
        return False
    if facts.was_exiting:  # the script has ended, though a thread of it might have been what trained
        by_itself = (
            not facts.interruption and not steps.well_short and (facts.has_outputs or steps.total is not None)
        )
        return (steps.at_total or by_itself) and not facts.outputs_look_torn
    aborted_or_hung = facts.exit_code in (*_ABORTS, IDLE_WATCHDOG)
    return aborted_or_hung and steps.at_total and facts.has_outputs and facts.outputs_prove_whole


def _failed_in_an_outage(facts: AttemptFacts) -> bool:
    """Whatever a trainer says as its files vanish, it costs no host, checkpoint or retry."""
    failed = not _exited_cleanly(facts) or facts.diagnosis.cause != Cause.NONE
    explained = facts.diagnosis.cause in (*_FROM_THE_SCHEDULER, Cause.QUOTA, Cause.DIVERGED)
    return (
        failed
        and not explained
        and facts.storage_error is not None
        and facts.free_retries < MOST_FREE_RETRIES
    )


def free_retries(attempts: Sequence[AttemptRecord]) -> int:
    """How many of the latest attempts failed in an outage without progress."""
    run = itertools.takewhile(lambda old: not old.progressed, reversed(attempts))
    return sum(old.cause == Cause.STORAGE and not old.counts for old in run)


def earlier_refusals(attempts: Sequence[AttemptRecord]) -> int | None:
    """The last attempt started no rank. None if the stage, as it is now, never has: then it may be wrong."""
    *earlier, last = attempts
    if not any(old.revision == last.revision and (old.step is not None or old.progressed) for old in earlier):
        return None
    in_this_job = (old for old in reversed(earlier) if old.slot == last.slot)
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


def _interrupted(kind: InterruptionKind, reason: str, found: Diagnosis) -> AttemptResult:
    diagnosis = _no_fault(reason)
    if kind == "stopped":
        decision = Decision("stop", "that was asked for")
    elif kind == "rollback":
        decision = Decision("rollback", "that was asked for")
    elif kind == "started-over":
        decision = Decision("stop", "it will not start from step 0 unasked")
    elif kind == "updated":
        decision = Decision("relaunch", "the new version takes over")
    elif kind == "extended":
        decision = Decision("relaunch", "the job has more time")
    else:
        diagnosis = Diagnosis("scheduler", Cause.WALLTIME if kind == "walltime" else Cause.PREEMPTED, reason)
        decision = Decision("handover", "the successor takes over")
    if found.cause == Cause.BAD_HOST:  # a scheduler may end the job for the very node that we have lost
        return AttemptResult(
            found, replace(decision, exclude=() if fail_together(found.blame) else found.blame)
        )
    return AttemptResult(diagnosis, decision)

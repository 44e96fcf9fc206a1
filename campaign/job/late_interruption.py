"""Why an attempt really ended, where the ranks were quicker than the job to act on the scheduler's word."""

import signal

from campaign.base import clock
from campaign.base.diagnosis import NOT_FINISHED
from campaign.chain.stage_run import StageRun
from campaign.job.exit_conditions import ExitConditions
from campaign.policy.time_limit import TimeLimit
from campaign.supervisor.attempt import Interruption, Outcome

LATE_SECONDS = 60  # after its deadline, a trainer's exit is no longer put down to that

_LEFT_BY_ITSELF = (0, NOT_FINISHED)
_EXTENDED = Interruption("extended", "The command left for a deadline that has since been put off.")


def interruption_in_hindsight(
    run: StageRun, outcome: Outcome, conditions: ExitConditions, told_deadline: float, may_be_warned: bool
) -> Interruption | None:
    """Asks the scheduler, if the attempt's end may have been its doing.

    `told_deadline` is the one that the command was started with. `may_be_warned`: the nodes have been
    signalled, or could not have said so. A plain crash is relaunched without waiting for an answer.
    """
    known, code = outcome.interruption, outcome.exit_code
    if known and known.kind not in ("walltime", "signalled"):
        return known
    if not (known or may_be_warned or code in (*_LEFT_BY_ITSELF, 128 + signal.SIGTERM)):
        return None
    conditions.ask_scheduler()
    limit, found = conditions.scheduler_limit, conditions.check(run.stage, run.state.commands)
    if limit.kind == "preempted" or limit.is_enforced:
        return Interruption(limit.kind, limit.reason)
    if found:
        return known
    if known:  # it was asked to leave, and the job may stay after all
        return _EXTENDED if code in _LEFT_BY_ITSELF or known.urgent else None
    # A trainer that watches the deadline itself may save, export and exit with 0 well short of its end.
    now = clock.now()
    was_due = TimeLimit(told_deadline).is_near(run.stage, now) and now < told_deadline + LATE_SECONDS
    is_put_off = conditions.deadline > told_deadline + 1
    trains = outcome.progress.step is not None
    return _EXTENDED if code in _LEFT_BY_ITSELF and trains and was_due and is_put_off else None

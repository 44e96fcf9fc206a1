"""Checks of the scheduler, the launcher and the chain of jobs."""

import logging
from collections.abc import Sequence

from campaign.base.durations import format_duration
from campaign.doctor.checks import MOST_LOG_LINES, Check, CheckResult, Examination
from campaign.doctor.stage import STAGE
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.spec.requests import may_chain

log = logging.getLogger(__name__)


def chain_checks(state: State, seen: Examination) -> list[CheckResult]:
    slots = state.slots(STAGE)
    submitted = [slot for slot in slots if slot.job]
    started = [slot for slot in slots if slot.passed_setup]
    in_a_job = [
        _chains(slots, seen),
        _deadline(started),
        _launcher(state, seen),
        _heartbeats(seen),
        _waits_its_turn(state, started),
        _finishes(state, seen),
    ]
    after_submission = [
        _starts(state, started),
        *(check if started else Check(check.name).blocked("no job started") for check in in_a_job),
        _leaves_no_job(slots),
    ]
    return [
        _submits(state, submitted),
        *(
            check if submitted else Check(check.name).blocked("no job was queued")
            for check in after_submission
        ),
    ]


def _submits(state: State, submitted: Sequence[JobSlot]) -> CheckResult:
    check, slots = Check("this machine can submit a job"), state.slots(STAGE)
    if submitted:
        return check.ok()
    return check.failed(
        (slots[-1].error if slots else state.status(STAGE).reason) or "",
        "check the account and the queue; `campaign check` prints the job script",
    )


def _starts(state: State, started: Sequence[JobSlot]) -> CheckResult:
    check = Check("a job starts, and sees the run directory")
    if started:
        waited = (started[0].outcome_record or {})["time"] - started[0].intent["time"]
        return check.ok(f"after {format_duration(max(0, round(waited)))}")
    printed = _scheduler_log(state)
    return check.failed(
        state.status(STAGE).reason or "none had started in time",
        "mend the site's `modules` or `setup`"
        if printed
        else "raise --timeout if the queue is long, or give a --dir that compute nodes see",
        printed,
    )


def _scheduler_log(state: State) -> list[str]:
    """The last lines of the latest job script that printed any."""
    for slot in reversed(state.slots(STAGE)):
        try:
            text = state.run.scheduler_log(STAGE, slot.number).read_text(errors="replace")
        except OSError as error:
            log.debug("Job %d has left no output: %s", slot.number, error)
            continue
        if lines := text.strip().splitlines():
            return lines[-MOST_LOG_LINES:]
    return []


def _chains(slots: Sequence[JobSlot], seen: Examination) -> CheckResult:
    check = Check("a job can queue its successor")
    by_jobs = [slot for slot in slots if slot.intent["claimer"]["link"]]
    if any(slot.job for slot in by_jobs):
        return check.ok()
    refusal = next((slot.error for slot in by_jobs if slot.error), "it queued none")
    return check.failed(
        refusal if may_chain(seen.stage) else "the site forbids it in this queue",
        "use `ahead:`, or `campaign run --repair` from cron",
    )


def _deadline(started: Sequence[JobSlot]) -> CheckResult:
    check = Check("a job can ask for its deadline")
    if any((slot.outcome_record or {}).get("deadline") for slot in started):
        return check.ok()
    return check.failed(
        "it is counted from the job's start instead",
        "put the scheduler's commands on the compute nodes' PATH",
    )


def _last_failure(state: State, seen: Examination) -> tuple[str, Sequence[str]]:
    """Why the last attempt failed, or else why the stage did."""
    for attempt in seen.attempts[-1:]:
        if attempt.scope != "none":
            return attempt.reason, attempt.evidence
    return state.status(STAGE).reason or "it had not finished in time", _scheduler_log(state)


def _launcher(state: State, seen: Examination) -> CheckResult:
    check = Check("the launcher starts ranks")
    for attempt in seen.attempts:
        count = sum(report["attempt"] == attempt.number for report in seen.reports)
        if count == len(attempt.hosts) * seen.stage.ranks_per_node:
            return check.ok(
                f"{count} on {', '.join(attempt.hosts[:4])}{', ...' if attempt.hosts[4:] else ''}"
            )
    reason, lines = _last_failure(state, seen)
    return check.failed(
        reason, "check the site's `launcher`, `launcher_args` and `cpu_bind`, and the stage's Python", lines
    )


def _heartbeats(seen: Examination) -> CheckResult:
    check = Check("heartbeats get through")
    if not seen.attempts:
        return check.blocked("no attempt was launched")
    if unheard := max(attempt.without_heartbeat for attempt in seen.attempts):
        return check.failed(
            f"not from {unheard} of the nodes, so hangs are caught from the log alone",
            "see agents.log in the kept folder: nodes have to reach the job's first node over TCP",
        )
    return check.ok()


def _waits_its_turn(state: State, started: Sequence[JobSlot]) -> CheckResult:
    check = Check("the successor waits its turn")
    if any(left.kind == "yielded" for left in state.history.stage(STAGE).job_exits.values()):
        return check.failed("it started beside the first job", "ask the site whether it honours `afterany`")
    if len(started) > 1:
        return check.ok()
    return check.failed(
        "it did not start after the first job",
        "mend any other failure first; raise --timeout if the queue is long",
        _scheduler_log(state),
    )


def _finishes(state: State, seen: Examination) -> CheckResult:
    check = Check("the successor resumes and commits")
    if state.status(STAGE).state == "done" and "resumed" in seen.reports[-1]:
        return check.ok(f"from step {seen.reports[-1]['resumed']}")
    reason, lines = _last_failure(state, seen)
    return check.failed(reason, "mend any other failure first; then read the last job's output", lines)


def _leaves_no_job(slots: Sequence[JobSlot]) -> CheckResult:
    check = Check("no job is left in the queue")
    if all(slot.ending is not None for slot in slots):
        return check.ok()
    return check.failed("they are being cancelled", "raise --timeout if the queue is long")

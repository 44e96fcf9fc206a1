"""Describes where a campaign stands as plain JSON, from the run directory and then the scheduler."""

import math
from typing import Any

from campaign.base import clock
from campaign.base.disk import Record
from campaign.chain.attention import alarms_in, assess_stages
from campaign.chain.budget import BudgetRoom
from campaign.chain.job_status import JobStates, job_of, query_jobs
from campaign.chain.stalls import report_stalls_as_reader
from campaign.journal.history import AttemptRecord
from campaign.journal.progress_file import ProgressReport, read_progress
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts
from campaign.report.costs import add_costs
from campaign.report.scores import regressions
from campaign.report.sweeps import add_sweeps, choice_warnings
from campaign.report.warnings import campaign_warnings, suspect_stages
from campaign_providers.jobs import JobInfo

SETTLED = ("done", "failed", "stopped")


def _all_slots(state: State) -> list[JobSlot]:
    return [slot for name in state.plans.stages for slot in state.slots(name)]


def current_status(state: State) -> Record:
    return describe(state, ask_scheduler(state))


def ask_and_report(state: State) -> JobStates:
    """`ask_scheduler`, and then send `stalled` for whatever needs a person and has not been told."""
    asked_at = clock.now()
    jobs = ask_scheduler(state)
    report_stalls_as_reader(state, jobs, asked_at)
    return jobs


def ask_scheduler(state: State) -> JobStates:
    """Asks again if a job has queued another meanwhile. Writes nothing."""
    slots: list[JobSlot] = []
    jobs: JobStates = {}
    for _ in range(3):
        state.refresh()
        fresh = _all_slots(state)
        if len(fresh) == len(slots):
            break
        slots = fresh
        jobs = query_jobs(state.run, slots, record_ended=False)
    return jobs


def describe(state: State, jobs: JobStates) -> Record:
    """`jobs` may be a little old: a slot that it lacks is taken to be as the disk says."""
    budget = BudgetRoom(state, jobs)
    stages = {name: _stage(state, version, jobs, budget) for name, version in state.plans.stages.items()}
    for name, checkpoint in suspect_stages(state.snapshot).items():
        stages[name]["suspect"] = checkpoint
    add_sweeps(stages, state)
    stage_states = {state.status(name).state for name in stages if not stages[name].get("passed_over")}
    infos = [job_of(slot, jobs) for slot in _all_slots(state) if slot.outcome in (None, "started")]
    if stage_states == {"done"}:
        overall = "done"
    elif stage_states and not stage_states & {"ready", "waiting", "transferring"}:
        overall = "failed" if "failed" in stage_states else "stopped"
    elif "transferring" in stage_states or any(map(_will_work, infos)):
        overall = "running"
    else:
        overall = "unknown" if any(info.state == "unknown" for info in infos) else "stalled"
    status = {
        "name": state.run.name,
        "dir": str(state.run.path),
        "state": overall,
        "attention": [
            {"stage": name, "reason": alarm.reason}
            for name, alarm in alarms_in(assess_stages(state, jobs)).items()
        ],
        "excluded": sorted(excluded_hosts(state.snapshot, clock.now())),
        "warnings": [*campaign_warnings(state), *choice_warnings(state), *regressions(state)],
        "stages": stages,
    }
    add_costs(status, state, jobs)
    return status


def _will_work(job: JobInfo) -> bool:
    return job.state == "running" or (job.state == "queued" and not (job.stuck or job.blocked))


def _known_total(version: StageVersion, attempts: list[AttemptRecord]) -> int | None:
    """For an attempt that has not named its last step yet. An update of the stage may have moved that."""
    earlier = (each.total for each in reversed(attempts) if each.total and each.revision == version.revision)
    return next(earlier, version.stage.arguments.get("steps") if version.stage.recipe else None)


def _stage(state: State, version: StageVersion, jobs: JobStates, budget: BudgetRoom) -> Record:
    name = version.stage.name
    slots = [(slot, job_of(slot, jobs)) for slot in state.slots(name)]
    attempts = state.history.attempts(version)
    word, reason = state.status(name)
    shown: str = "waiting" if word == "blocked" else word
    if word == "ready":
        shown, reason = _activity(state, name, slots, attempts, budget)
    progress = read_progress(state.run.progress_file(name), attempts[-1].number) if attempts else None
    progress = progress or ProgressReport(attempt=0, time=0)
    generation = state.history.generation(version)
    newest = max(generation.checkpoints, default=None)
    steps = (progress.step, attempts[-1].step if attempts else None, newest)
    step = max((step for step in steps if step is not None), default=None)
    total = progress.total or _known_total(version, attempts)
    rate = progress.rate if shown == "running" else None
    loss = float(progress.loss or "nan")
    ended_slots = {slot.number for slot, info in slots if info.state == "ended"}
    return {
        "state": shown,
        "reason": reason,
        "suspect": None,
        "step": step,
        "total_steps": total,
        "loss": loss if math.isfinite(loss) else None,
        "source": _source(attempts),
        "phase": progress.phase if shown == "running" else None,
        "metrics": progress.metrics,
        "steps_per_s": rate,
        "eta_s": max(0, total - step) / rate if total and step is not None and rate else None,
        "checkpoint": None if newest is None else _checkpoint(state, version, newest),
        "spares": list(attempts[-1].spares) if attempts and shown == "running" else [],
        "outputs": {
            output: str(artifact.path) for output, artifact in state.run.committed_outputs(version).items()
        },
        "jobs": [
            {"id": slot.job or info.id, "state": info.state, "reason": info.reason}
            for slot, info in slots
            if slot.job or info.id
        ],
        "attempts": [describe_attempt(attempt, attempt.slot in ended_slots) for attempt in attempts],
    }


def _source(attempts: list[AttemptRecord]) -> str | None:
    """What tells the steps: the name of an adapter or library, or "log". None while nothing has."""
    for attempt in reversed(attempts):
        if "steps" in attempt.can:
            return attempt.trainer
        if attempt.first_step is not None or attempt.step is not None:
            return "log"
    return None


def _checkpoint(state: State, version: StageVersion, step: int) -> Record:
    generation = state.history.generation(version)
    path = state.run.checkpoint_folder(version) / generation.checkpoints[step]
    return {"step": step, "path": str(path), "age_s": max(0, clock.now() - generation.committed_at[step])}


def _activity(
    state: State,
    name: str,
    slots: list[tuple[JobSlot, JobInfo]],
    attempts: list[AttemptRecord],
    budget: BudgetRoom,
) -> tuple[str, str]:
    """The state and reason of a stage that should have a job."""
    live = [
        (slot, info) for slot, info in slots if info.state != "ended" and slot.outcome in (None, "started")
    ]
    job_exits = state.history.stage(name).job_exits
    working = [slot for slot, _ in live if slot.outcome == "started" and slot.number not in job_exits]
    waiting = [info for slot, info in live if slot.outcome is None]
    error = slots[-1][0].error if slots else None
    if unknown := next((info for _, info in live if info.state == "unknown"), None):
        return "running" if working else "queued", f"The scheduler does not answer: {unknown.reason}"
    if working and not waiting:
        if error:
            return "running", f"Its successor could not be queued, and that is tried again: {error}"
        if not attempts or attempts[-1].slot != working[-1].number:
            return "running", ""  # it has only just started
        if budget.is_taken(name):
            return "running", "The budget leaves no room for a successor."
        return "running", "No successor is queued; `campaign run --repair` queues one where a job may not."
    if working:
        if attempts and attempts[-1].without_heartbeat:
            return "running", "Heartbeats cannot get through, so only the log is watched."
        return "running", ""
    if waiting:
        why = f" ({waiting[0].reason})" if waiting[0].reason else ""
        return (
            "queued",
            f"Job {waiting[0].id or '?'} {'is waiting' if _will_work(waiting[0]) else 'cannot start'}{why}.",
        )
    if budget.is_taken(name):
        return "waiting", "It waits for other jobs to end, since they may use all that is left of the budget."
    if slots and slots[-1][0].met_full_queue:
        return (
            "waiting",
            f"It waits for room in the queue ({error}); jobs and `--repair` try again.",
        )
    why = f" ({error})" if error else ""
    return "waiting", f"No job is queued{why}; `campaign run FILE --repair` queues one."


def describe_attempt(attempt: AttemptRecord, job_has_ended: bool = False) -> dict[str, Any]:
    described = {
        "number": attempt.number,
        "job": attempt.job,
        "hosts": list(attempt.hosts),
        "started": attempt.started,
        "ended": attempt.ended,
        "resumed_from": attempt.resumed_from,
        "step": attempt.step,
        "scope": attempt.scope,
        "blame": list(attempt.blame),
        "reason": attempt.reason or "It is running.",
        "action": attempt.action,
    }
    if attempt.ended is None and job_has_ended:
        return described | {
            "scope": "scheduler",
            "reason": f"Job {attempt.job} ended under it.",
            "action": "handover",
        }
    return described

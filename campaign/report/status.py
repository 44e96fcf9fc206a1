"""Where a campaign stands: the disk's word first, then the scheduler's. The result is plain JSON."""

import math
import time
from typing import Any

from campaign.base.disk import Record, read_record
from campaign.chain.job_status import JobStates, query_jobs
from campaign.journal.history import AttemptRecord
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts, judge_hosts
from campaign.report.scores import regressions
from campaign.report.warnings import restart_warnings, rollback_warnings, suspect_stages
from campaign_providers.jobs import JobInfo

SETTLED = ("done", "failed", "stopped")


def _all_links(state: State) -> list[JobSlot]:
    return [link for name in state.declared for link in state.links(name)]


def current_status(state: State) -> Record:
    return describe(state, ask_scheduler(state))


def ask_scheduler(state: State) -> JobStates:
    """Asks again if a job has queued another meanwhile. Writes nothing."""
    links: list[JobSlot] = []
    jobs: JobStates = {}
    for _ in range(3):
        state.refresh()
        if len(fresh := _all_links(state)) == len(links):
            break
        links = fresh
        jobs = query_jobs(state.run, links, settle=False)
    return jobs


def describe(state: State, jobs: JobStates) -> Record:
    """`jobs` may be a little old: a link that it lacks is taken to be as the disk says."""
    stages = {name: _stage(state, declared, jobs) for name, declared in state.declared.items()}
    for name, checkpoint in suspect_stages(state).items():
        stages[name]["suspect"] = checkpoint
    standings = {state.standing(name).state for name in state.declared}
    infos = [_info(state, link, jobs) for link in _all_links(state) if link.fate in (None, "started")]
    if standings == {"done"}:
        overall = "done"
    elif standings and not standings & {"ready", "waiting", "transferring"}:
        overall = "failed" if "failed" in standings else "stopped"
    elif "transferring" in standings or any(info.state in ("queued", "running") for info in infos):
        overall = "running"
    else:
        overall = "unknown" if any(info.state == "unknown" for info in infos) else "stalled"
    return {
        "name": state.run.name,
        "dir": str(state.run.path),
        "state": overall,
        "excluded": sorted(excluded_hosts(judge_hosts(state.history, state.orders, time.time()))),
        "warnings": [*restart_warnings(state), *rollback_warnings(state), *regressions(state)],
        "stages": stages,
    }


def _info(state: State, link: JobSlot, jobs: JobStates) -> JobInfo:
    known = jobs.get((link.stage, link.number))
    if link.ending is not None:
        return JobInfo(link.job or "", "ended", **link.ending)
    if known is None or (known.state == "queued" and link.fate == "started"):
        return JobInfo(link.job or "", "running" if link.fate == "started" else "queued")
    return known


def _stage(state: State, declared: StageVersion, jobs: JobStates) -> Record:
    name = declared.stage.name
    links = [(link, _info(state, link, jobs)) for link in state.links(name)]
    attempts = state.attempts(declared)
    word, reason = state.standing(name)
    shown: str = "waiting" if word == "blocked" else word
    if word == "ready":
        shown, reason = _activity(state, name, links, attempts)
    pulse = read_record(state.run.pulse(name)) or {}
    pulse = pulse if attempts and pulse.get("attempt") == attempts[-1].number else {}
    generation = state.generation(declared)
    newest = max(generation.checkpoints, default=None)
    steps = (pulse.get("step"), attempts[-1].step if attempts else None, newest)
    step = max((step for step in steps if step is not None), default=None)
    total = pulse.get("total") or (declared.stage.arguments.get("steps") if declared.stage.recipe else None)
    rate = pulse.get("rate") if shown == "running" else None
    loss = float(pulse.get("loss") or "nan")
    ended_links = {link.number for link, info in links if info.state == "ended"}
    return {
        "state": shown,
        "reason": reason,
        "suspect": None,
        "step": step,
        "total_steps": total,
        "loss": loss if math.isfinite(loss) else None,
        "steps_per_s": rate,
        "eta_s": max(0, total - step) / rate if total and step is not None and rate else None,
        "checkpoint": None if newest is None else _checkpoint(state, declared, newest),
        "spares": list(attempts[-1].spares) if attempts and shown == "running" else [],
        "outputs": {output: str(artifact.path) for output, artifact in state.outputs(name).items()},
        "jobs": [
            {"id": link.job or info.id, "state": info.state, "reason": info.reason}
            for link, info in links
            if link.job or info.id
        ],
        "attempts": [describe_attempt(attempt, attempt.link in ended_links) for attempt in attempts],
    }


def _checkpoint(state: State, declared: StageVersion, step: int) -> Record:
    generation = state.generation(declared)
    path = state.checkpoint_folder(declared) / generation.checkpoints[step]
    return {"step": step, "path": str(path), "age_s": max(0, time.time() - generation.committed_at[step])}


def _activity(
    state: State, name: str, links: list[tuple[JobSlot, JobInfo]], attempts: list[AttemptRecord]
) -> tuple[str, str]:
    """The state and reason of a stage that should have a job."""
    live = [(link, info) for link, info in links if info.state != "ended" and link.fate in (None, "started")]
    departures = state.history.stages[name].departures
    working = [link for link, _ in live if link.fate == "started" and link.number not in departures]
    waiting = [info for link, info in live if link.fate is None]
    error = links[-1][0].error if links else None
    if unknown := next((info for _, info in live if info.state == "unknown"), None):
        return "running" if working else "queued", f"The scheduler does not answer: {unknown.reason}"
    if working and not waiting:
        if error:
            return "running", f"Its successor could not be queued, and that is tried again: {error}"
        if not attempts or attempts[-1].link != working[-1].number:
            return "running", ""  # it has only just started
        return "running", "No successor is queued; `campaign run --repair` queues one where a job may not."
    if working:
        return "running", "Heartbeats cannot get through, so only the log is watched." * bool(
            attempts and attempts[-1].unheard
        )
    if waiting:
        why = f" ({waiting[0].reason})" if waiting[0].reason else ""
        return (
            "queued",
            f"Job {waiting[0].id or '?'} {'cannot start' if waiting[0].stuck else 'is waiting'}{why}.",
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

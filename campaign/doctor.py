"""Tries a site with a real chain of two jobs, and says which of its parts worked."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from campaign.base.disk import Record, discard
from campaign.chain import control
from campaign.chain.job_status import query_jobs
from campaign.chain.reconcile import reconcile
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan, require_startable
from campaign.spec.load import load_plan
from campaign.spec.requests import may_chain
from campaign.spec.stage import Plan
from campaign_providers.clients import scheduler_of_this_machine

STAGE = "doctor"

# The first job saves and asks for more, until it is handed over. The second finishes.
_TEST_PROGRAM = """
import os, pathlib, sys
saved = pathlib.Path(os.environ["CAMPAIGN_CHECKPOINTS"], "step-1")
print("rank", os.environ["RANK"], "runs on", os.environ["CAMPAIGN_HOST"])
if os.environ["RANK"] == "0" and not os.environ["CAMPAIGN_RESUME"]:
    saved.mkdir()
    (saved / "job").write_text(os.environ["CAMPAIGN_JOB"])
    (saved / ".complete").touch()
if not os.environ["CAMPAIGN_RESUME"] or (saved / "job").read_text() == os.environ["CAMPAIGN_JOB"]:
    sys.exit(75)
pathlib.Path(os.environ["CAMPAIGN_OUTPUT_PROOF"]).touch()
"""


def _plan(
    folder: Path,
    file: Path | None,
    site: str | None,
    profile: str | None,
    overrides: Sequence[str],
    nodes: int,
) -> Plan:
    """A one-stage plan that runs the test program, on the site of `file` if that is given."""
    stage = {
        "command": [sys.executable, "-c", _TEST_PROGRAM],
        "outputs": {"proof": "file"},
        "nodes": nodes,
        "walltime": "10m",
    }
    chosen = (
        str(Path(site).resolve()) if site and Path(site).is_file() else site or scheduler_of_this_machine()
    )
    own = folder / "doctor.yaml"
    own.write_text(
        json.dumps(
            {"name": STAGE, "site": "local" if file else chosen, "source": [], "stages": {STAGE: stage}}
        )
    )
    plan = load_plan(own, None, () if file else overrides)
    if file is None:
        return plan
    theirs = next(iter(load_plan(file, profile, overrides).stages.values())).site
    changes = {"site": theirs, "queue": theirs.queue, "ranks_per_node": theirs.ranks_per_node}
    return plan.model_copy(update={"stages": {STAGE: plan.stages[STAGE].model_copy(update=changes)}})


def examine(
    file: Path | None,
    site: str | None,
    profile: str | None,
    overrides: Sequence[str],
    nodes: int,
    timeout: float,
    parent: Path,
    say: Callable[[str], None],
) -> Record:
    """Run the two jobs and return each check's result. The folder is kept only if a check fails."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-doctor-", dir=parent)).resolve()
    try:
        plan = _plan(folder, file, site, profile, overrides, nodes)
        require_startable(plan.stages.values())
    except BaseException:
        shutil.rmtree(folder)
        raise
    state = State(RunDir.create(folder / "run", STAGE))
    declare(state, propose_plan(plan, folder / "doctor.yaml", state.run.path), update=False)
    site_name = plan.stages[STAGE].site.name
    say(f"Trying {site_name} with two short jobs.")
    try:
        _wait(state, time.monotonic() + timeout)
        checks = _checks(state)
    finally:
        if any(job.state != "ended" for job in query_jobs(state.run, state.slots(STAGE)).values()):
            control.stop(state, None, now=True)
            control.clear_queue(state, None, cancel_running=True)
    healthy = all(check["ok"] for check in checks)
    if healthy:
        discard(folder)
    else:
        say(f"For the jobs' output: campaign logs {STAGE} --dir {state.run.path}")
    return {"site": site_name, "ok": healthy, "checks": checks}


def _wait(state: State, give_up: float) -> None:
    """Wait for the chain to end. It queues a job only when none is left, to see what jobs can do alone."""
    pause = 0.2
    while time.monotonic() < give_up:
        jobs = query_jobs(state.run, state.slots(STAGE))
        if all(job.state == "ended" for job in jobs.values()) and not reconcile(state).submitted:
            state.refresh()
            if all(slot.ending is not None for slot in state.slots(STAGE)):
                return
        pause = min(1.2 * pause, 15)
        time.sleep(pause)


def _checks(state: State) -> list[Record]:
    """Each check's `ok` is None if an earlier failure kept it from being tried."""
    state.refresh()
    version, slots = state.plans.stages[STAGE], state.slots(STAGE)
    attempts, (word, reason) = state.history.attempts(version), state.status(STAGE)
    started = [slot for slot in slots if slot.outcome == "started"]
    by_jobs = [slot for slot in slots if slot.intent["claimer"]["link"]]
    chained = any(slot.job for slot in by_jobs)
    refusal = next((slot.error for slot in by_jobs if slot.error), None)
    if not may_chain(version.stage):
        refusal = "the site forbids it in this queue"
    job_exits = state.history.stage(STAGE).job_exits
    failure = next((attempt.reason for attempt in attempts if attempt.scope != "none"), reason)
    checks = [
        (
            "this machine can submit a job",
            any(slot.job for slot in slots),
            slots[-1].error if slots else reason,
        ),
        ("a job starts, and sees the run directory", bool(started), reason or "none had started in time"),
        (
            "a job can queue its successor",
            chained,
            f"{refusal}; use `ahead:`, or `campaign run --repair` from cron",
        ),
        (
            "a job can ask for its deadline",
            any((slot.outcome_record or {}).get("deadline") for slot in started),
            "it is counted from the job's start instead",
        ),
        ("the launcher starts ranks", any(attempt.progressed for attempt in attempts), failure),
        (
            "heartbeats get through",
            bool(attempts) and not any(attempt.without_heartbeat for attempt in attempts),
            "hangs are caught from the log alone",
        ),
        (
            "the successor waits its turn",
            len(started) > 1 and all(left.kind != "yielded" for left in job_exits.values()),
            "it did not start after the first job",
        ),
        ("the successor resumes and commits", word == "done", failure or "it had not finished in time"),
        (
            "no job is left in the queue",
            all(slot.ending is not None for slot in slots),
            "they are being cancelled",
        ),
    ]
    # The second check and the last need a submitted job, and those between them a job that started.
    submitted = any(slot.job for slot in slots)
    tried = [True, submitted, *(bool(started) for _ in checks[2:-1]), submitted]
    return [
        {
            "name": name,
            "ok": bool(ok) if reached else None,
            "detail": "" if ok or not reached else detail or "",
        }
        for (name, ok, detail), reached in zip(checks, tried, strict=True)
    ]

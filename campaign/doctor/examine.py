"""Runs the doctor's campaign to its end, and leaves no job behind."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from campaign.base.disk import Record, discard
from campaign.base.job_log import NOTE_PREFIX
from campaign.chain import control
from campaign.chain.job_status import query_jobs
from campaign.chain.reconcile import reconcile
from campaign.doctor.chain_checks import chain_checks
from campaign.doctor.checks import Examination
from campaign.doctor.device_checks import device_checks
from campaign.doctor.environment_checks import environment_checks
from campaign.doctor.recovery_checks import recovery_checks
from campaign.doctor.reports import LOG_MARK, read_reports
from campaign.doctor.stage import OWN_FILE, STAGE, DoctorOptions, DoctorPlan, doctor_plan
from campaign.doctor.verdict import make_verdict
from campaign.journal.commands import append_command
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan, require_startable
from campaign.spec.stage import Plan

LONGEST_QUERY_PAUSE = 15
TICK = 0.5

_NOT_TELLING = re.compile(r"(\[rank\d+\]: ?)?(\s\s|\s*$|Traceback |step: )")


def examine(options: DoctorOptions, timeout: float, parent: Path, say: Callable[[str], None]) -> Record:
    """Run the two jobs and return the verdict. The folder is kept only if a check fails."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-doctor-", dir=parent)).resolve()
    try:
        planned = doctor_plan(folder, options)
        require_startable([planned.stage])
    except BaseException:
        shutil.rmtree(folder)
        raise
    state = State(RunDir.create(folder / "run", STAGE))
    _declare(state, planned.plan, update=False)
    size = "one node" if planned.stage.nodes == 1 else f"{planned.stage.nodes} nodes"
    say(f"Trying {planned.stage.site.name} with two short jobs on {size}.")
    try:
        _follow(state, planned, time.monotonic() + timeout)
        state.refresh()
        seen = Examination(
            planned.stage,
            state.history.stage(STAGE).attempts,
            read_reports(planned.reports),
            planned.virtual_environment,
            options.min_bandwidth,
            _last_output(state),
        )
        checks = [*chain_checks(state, seen), *environment_checks(seen), *device_checks(seen)]
        verdict = make_verdict(seen, [*checks, *recovery_checks(seen)])
    finally:
        if any(job.state != "ended" for job in query_jobs(state.run, state.slots(STAGE)).values()):
            control.stop(state, None, now=True)
            control.clear_queue(state, None, cancel_running=True)
    if verdict["ok"]:
        discard(folder)
    else:
        say(f"For the jobs' output: campaign logs {STAGE} --dir {state.run.path}")
    return verdict


def _declare(state: State, plan: Plan, update: bool) -> None:
    declare(state, propose_plan(plan, plan.folder / OWN_FILE, state.run.path), update=update)


def _follow(state: State, planned: DoctorPlan, give_up: float) -> None:
    """Wait for the chain to end, and update the stage when its ranks wait for that."""
    pause, next_query, is_updated = TICK, 0.0, False
    while time.monotonic() < give_up:
        if not is_updated and _waits_for_update(planned):
            append_command(state.run.commands, "clear", None)  # a host with strikes would not be swapped in
            _declare(state, planned.updated(), update=True)
            is_updated, pause, next_query = True, TICK, 0
        if time.monotonic() >= next_query:
            if _has_ended(state):
                return
            pause = min(1.2 * pause, LONGEST_QUERY_PAUSE)
            next_query = time.monotonic() + pause
        time.sleep(TICK)


def _waits_for_update(planned: DoctorPlan) -> bool:
    latest = read_reports(planned.reports, rank=0)[-1:]
    return any(report["phase"] == "wait" and "saved" in report for report in latest)


def _has_ended(state: State) -> bool:
    """It queues a job only when none is left, to see what jobs can do alone."""
    state.refresh()
    jobs = query_jobs(state.run, state.slots(STAGE))
    if any(job.state != "ended" for job in jobs.values()) or reconcile(state).submitted:
        return False
    state.refresh()
    return all(slot.ending is not None for slot in state.slots(STAGE))


def _last_output(state: State) -> dict[int, list[str]]:
    """What each attempt's ranks printed after their last mark, without the frames of tracebacks."""
    output: dict[int, list[str]] = {}
    for path in (state.run.log(STAGE, slot.number) for slot in state.slots(STAGE)):
        lines: list[str] = []
        for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
            if mark := re.match(rf"{LOG_MARK}(\d+) ", line):
                lines = output[int(mark[1])] = []
            elif not line.startswith(NOTE_PREFIX) and not _NOT_TELLING.match(line) and line not in lines:
                lines.append(line)
    return output

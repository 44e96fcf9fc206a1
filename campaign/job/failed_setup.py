"""Run by a job script whose set-up has failed, so that the chain does not end with nobody told.

The job counts against the stage's retry limit, and another is queued. A failure that is `final`, as when the
set-up ended at a module whose version has gone from the site, fails the stage at once.
"""

import logging
import os
import sys
from pathlib import Path

from campaign.base import clock
from campaign.base.job_log import JobLog, logging_to
from campaign.chain.job_status import scheduler_of
from campaign.chain.notify import announce
from campaign.chain.reconcile import is_outdated, reconcile
from campaign.chain.stage_run import StageRun
from campaign.chain.stalls import report_stalls
from campaign.job.setup_undo import export_undo
from campaign.journal.events import JobLeft, StageFailure
from campaign.journal.layout import RunDir
from campaign.journal.state import State

_TAIL_BYTES = 1000

log = logging.getLogger("campaign.job.failed_setup")  # `__name__` is `__main__`


def main(run_dir: str, stage: str, number: str, final: str) -> None:
    run = RunDir(Path(run_dir))
    with logging_to(JobLog(run.log(stage, int(number)))):
        try:
            _report(run, stage, int(number), final == "final")
        except Exception as error:
            log.error("The job's set-up failed, and the job cannot record that.", exc_info=error)


def _report(run: RunDir, stage: str, number: int, final: bool) -> None:
    state = State(run, writer=f"{stage}-{number}")
    slot = state.own_slot(stage, number)
    version = state.version_in(slot.intent["revision"], stage)
    os.environ.update(version.stage.site.env)  # the scheduler's clients may need them
    export_undo(run, version)
    said = _last_line(run.scheduler_log(stage, number))
    scheduler = scheduler_of(run, slot)
    allocation = scheduler.allocation()
    if allocation is None or not slot.set_outcome(
        "started",
        job=allocation.job,
        order=state.commands.last,
        time=clock.now(),
        deadline=allocation.deadline,
        hosts=allocation.hosts,
        allocated=scheduler.status([allocation.job])[allocation.job].started,
        setup_failed=True,
    ):
        return
    reason = f'Job {allocation.job} ended in its set-up with "{said}".'
    log.error("Leaving. %s", reason)
    is_wanted = not is_outdated(state, slot) and state.status(stage).state == "ready"
    if final and is_wanted:
        announce(state, version, StageFailure(reason=reason))
    left = JobLeft(kind="unfinished" if is_wanted else "updated", reason=reason)
    StageRun(state, version, number, allocation.job).record(left)
    result = reconcile(state, own=slot)
    report_stalls(state, result.jobs, result.asked_at, slot, leaving=True)


def _last_line(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        log.debug("Cannot read %s: %s", path, error)
        return ""


if __name__ == "__main__":
    main(*sys.argv[1:])

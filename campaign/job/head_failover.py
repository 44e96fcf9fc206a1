"""Run by another node of a job whose supervisor is silent, so that the job does not idle until walltime."""

import argparse
import logging
from pathlib import Path

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.job_log import JobLog, logging_to
from campaign.base.storage import LONGEST_OUTAGE_SECONDS, OutageWaiter, retrying, waiting_with
from campaign.chain.job_status import query_jobs
from campaign.chain.reconcile import reconcile
from campaign.chain.stage_run import StageRun
from campaign.chain.stalls import report_stalls
from campaign.chain.submit import cancel
from campaign.chain.takeover import close_open_attempt, release_successor
from campaign.journal.events import HostIncident, JobLeft
from campaign.journal.layout import RunDir
from campaign.journal.progress_file import LONGEST_INTERVAL_SECONDS, read_progress
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts

log = logging.getLogger(__name__)


def _supervisor_hears_others(directory: RunDir, stage: str) -> bool:
    """Whether it still writes its progress, and hears other nodes. Then it is this node that is cut off."""
    before = read_progress(directory.progress_file(stage))
    clock.sleep(LONGEST_INTERVAL_SECONDS + 1.5)
    after = read_progress(directory.progress_file(stage))
    return after is not None and after != before and after.nodes_heard > 1


def fail_over(directory: RunDir, stage: str, number: int, reporter: str, lost_head: str | None) -> None:
    """End the job and release its successor. `lost_head` is None if only the supervisor has stalled.

    Only a node that the scheduler answers may act: of two sides of a cut, that leaves one.
    """
    state = State(directory, writer=f"{stage}-{number}-rescue")
    slot = next(slot for slot in state.slots(stage) if slot.number == number)
    if (
        _supervisor_hears_others(directory, stage)
        or query_jobs(directory, [slot])[stage, number].state != "running"
    ):
        return
    state.refresh()
    if reporter in excluded_hosts(state.snapshot, clock.now()):
        return
    run = StageRun(state, state.version_in(slot.intent["revision"], stage), number, slot.job)
    why = Diagnosis("software", Cause.INTERNAL, "The supervisor has stalled.")
    if lost_head:
        why = Diagnosis(
            "hardware", Cause.BAD_HOST, f"The head node {lost_head} stopped answering.", (lost_head,)
        )
    with logging_to(retrying(JobLog)(directory.log(stage, number))):
        log.warning("%s %s ends the job and releases its successor.", why.reason, reporter)
        if lost_head:
            slot.record_lost_hosts([lost_head])
            lasts = run.stage.exclude_for
            evidence = (f"{reporter} heard neither the supervisor nor the agent on {lost_head}",)
            until = clock.now() + lasts if lasts else None
            run.record(
                HostIncident(
                    host=lost_head, verdict="exclude", reason=why.reason, evidence=evidence, until=until
                )
            )
        close_open_attempt(state, stage, why)
        run.record(JobLeft(kind="short", reason=why.reason))
        result = reconcile(state, [stage], own=slot)
        report_stalls(state, result.jobs, result.asked_at, slot, leaving=True)
        release_successor(state, slot)
        cancel(directory, slot)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("stage")
    parser.add_argument("slot", type=int)
    parser.add_argument("--witness", dest="reporter", required=True)
    parser.add_argument("--lost")
    given = parser.parse_args()
    with waiting_with(OutageWaiter(lambda waited, _: waited < LONGEST_OUTAGE_SECONDS)):
        fail_over(RunDir(given.run), given.stage, given.slot, given.reporter, given.lost)

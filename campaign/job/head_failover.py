"""Run by another node of a job whose supervisor is silent, so that it does not idle until walltime."""

import argparse
import logging
import time
from pathlib import Path

from campaign.base.disk import Record, read_record
from campaign.base.job_log import JobLog, logging_to
from campaign.chain.job_status import query_jobs
from campaign.chain.notify import announce
from campaign.chain.reconcile import reconcile
from campaign.chain.submit import cancel
from campaign.chain.takeover import close_open_attempt, release_successor
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts, judge_hosts

PULSE_SECONDS = 4


def _supervisor_hears_others(run: RunDir, stage: str) -> bool:
    """Then it is the witness that has been cut off."""
    before: Record = read_record(run.pulse(stage)) or {}
    time.sleep(PULSE_SECONDS)
    after = read_record(run.pulse(stage)) or {}
    return after != before and after.get("nodes_heard", 0) > 1


def rescue(run: RunDir, stage: str, number: int, witness: str, lost: str | None) -> None:
    """Only a node that the scheduler answers may act: of two sides of a cut, that leaves one."""
    state = State(run, writer=f"{stage}-{number}-rescue")
    link = state.links(stage)[number - 1]
    if _supervisor_hears_others(run, stage) or query_jobs(run, [link])[stage, number].state != "running":
        return
    state.refresh()
    if witness in excluded_hosts(judge_hosts(state.history, state.orders, time.time())):
        return
    declared = state.declared_in(link.intent["revision"], stage)
    reason = f"The head node {lost} stopped answering." if lost else "The supervisor has stalled."
    with logging_to(JobLog(run.log(stage, number))):
        logging.getLogger("campaign").info(f"{reason} {witness} ends the job and releases its successor.")
    if lost:
        lasts = declared.stage.exclude_for
        evidence = [f"{witness} heard neither the supervisor nor the agent on {lost}"]
        details = {"reason": reason, "evidence": evidence, "until": lasts and time.time() + lasts}
        announce(state, declared, "host", host=lost, verdict="exclude", link=number, job=link.job, **details)
    close_open_attempt(state, stage, None, lost)
    state.record("job-left", declared, link=number, kind="short", reason=reason)
    reconcile(state, [stage], own=link)
    release_successor(state, link)
    cancel(run, link)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("stage")
    parser.add_argument("link", type=int)
    parser.add_argument("--witness", required=True)
    parser.add_argument("--lost")
    given = parser.parse_args()
    rescue(RunDir(given.run), given.stage, given.link, given.witness, given.lost)

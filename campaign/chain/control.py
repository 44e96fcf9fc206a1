"""Stopping a campaign, and letting it go on."""

import time
from collections.abc import Iterable, Sequence

from campaign.chain.job_status import query_jobs
from campaign.chain.submit import cancel, update_exclusions, withdraw
from campaign.journal.commands import append_command
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts, judge_hosts
from campaign_providers.jobs import JobInfo


def _links_of(state: State, stages: Sequence[str] | None) -> list[JobSlot]:
    names = [
        name
        for name in state.last_generations
        if stages is None or {name, name.partition("@")[0]} & {*stages}
    ]
    return [link for name in names for link in state.links(name)]


def stop(state: State, stages: Sequence[str] | None, now: bool) -> list[tuple[JobSlot, JobInfo]]:
    """Record the wish first: whatever happens next, every job that starts or runs will see it."""
    append_command(state.run.orders, "stop", None if stages is None else list(stages), now=now)
    state.refresh()
    return clear_queue(state, stages, cancel_running=False)


def clear_queue(
    state: State, stages: Sequence[str] | None, cancel_running: bool
) -> list[tuple[JobSlot, JobInfo]]:
    """Remove the successors, and then perhaps the running jobs, of stages that are stopped.

    Returns the links whose jobs were still there.
    """
    state.refresh()
    links = [link for link in _links_of(state, stages) if state.orders.stop(link.stage)]
    jobs = query_jobs(state.run, links)
    live = [link for link in links if jobs[link.stage, link.number].state != "ended"]
    running = [link for link in reversed(live) if not withdraw(state.run, link)]
    for link in running if cancel_running else ():
        cancel(state.run, link)
    return [(link, jobs[link.stage, link.number]) for link in live]


def resume(
    state: State, stages: Iterable[str], updated: Sequence[str] = (), last_order: int | None = None
) -> list[str]:
    """Lift stops and failures, and give those stages and the updated ones fresh budgets.

    A stop that came after `last_order`, when the caller started, is the later word and stays.
    """
    state.refresh()
    unfinished = [name for name in stages if state.standing(name).state != "done"]
    if last_order is not None:
        later = {name for name in (*unfinished, *updated) if state.orders.number("stop", name) > last_order}
        unfinished, updated = ([n for n in names if n not in later] for names in (unfinished, updated))
    halted = [name for name in unfinished if state.failure(name) or state.orders.stop(name)]
    if names := list(dict.fromkeys([*halted, *updated])):
        append_command(state.run.orders, "continue", names)
        state.refresh()
    return halted


def apply_exclusions(state: State) -> None:
    """Pass a change of the excluded hosts on to the jobs that wait in the queue."""
    state.refresh()
    excluded = excluded_hosts(judge_hosts(state.history, state.orders, time.time()))
    for link in _links_of(state, list(state.declared)):
        if link.fate is None and link.ending is None:
            update_exclusions(state, link, excluded)

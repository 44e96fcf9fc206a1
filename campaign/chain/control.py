"""Stopping a campaign, and letting it go on."""

from collections.abc import Iterable, Sequence

from campaign.base import clock
from campaign.base.errors import CampaignError
from campaign.base.storage import optional
from campaign.chain.job_status import query_jobs
from campaign.chain.reconcile import reconcile
from campaign.chain.submit import cancel, update_exclusions, withdraw
from campaign.chain.teams import other_user, require_access, warn_of_other_python
from campaign.journal.commands import append_command, covering_names
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts
from campaign_providers.jobs import JobInfo


def _slots_of(state: State, stages: Sequence[str] | None) -> list[JobSlot]:
    names = [
        name
        for name in state.plans.last_generations or state.run.stage_names()
        if stages is None or covering_names(name) & {*stages}
    ]
    return [slot for name in names for slot in state.slots(name)]


def stop(state: State, stages: Sequence[str] | None, now: bool) -> list[tuple[JobSlot, JobInfo]]:
    """Record the wish first: whatever happens next, every job that starts or runs will see it."""
    try:
        append_command(state.run.commands, "stop", None if stages is None else list(stages), now=now)
    except PermissionError:
        orders = state.run.commands.folder
        raise CampaignError(
            f"you cannot stop {state.run.name}, because you may not write to {orders}: "
            f"{other_user(orders) or 'you'} can open it to the group with chmod g+w"
        ) from None
    state.refresh()
    live = clear_queue(state, stages, cancel_running=False)
    if any(name in state.plans.stages and state.is_dropped(name) for name in stages or ()):
        with optional("queue the stages that waited for these variants"):  # no job may be left to do it
            reconcile(state, patient=True)
    return live


def clear_queue(
    state: State, stages: Sequence[str] | None, cancel_running: bool
) -> list[tuple[JobSlot, JobInfo]]:
    """Remove the successors, and then perhaps the running jobs, of stages that are stopped.

    Returns the slots whose jobs were still there.
    """
    state.refresh()
    slots = [slot for slot in _slots_of(state, stages) if state.commands.stop(slot.stage)]
    jobs = query_jobs(state.run, slots)
    live = [slot for slot in slots if jobs[slot.stage, slot.number].state != "ended"]
    running = [slot for slot in reversed(live) if not withdraw(state.run, slot)]
    for slot in running if cancel_running else ():
        cancel(state.run, slot)
    return [(slot, jobs[slot.stage, slot.number]) for slot in live]


def will_leave_soon(live: Iterable[tuple[JobSlot, JobInfo]]) -> bool:
    """Whether any is worth waiting for. A teammate's job that has not started stays until its turn comes."""
    return any(slot.outcome == "started" or not other_user(slot.folder) for slot, _ in live)


def resume(
    state: State, stages: Iterable[str], updated: Sequence[str] = (), last_command: int | None = None
) -> list[str]:
    """Lift stops and failures, and give those stages and the updated ones fresh retry limits.

    A stop that came after `last_command`, when the caller started, is the later word and stays.
    """
    state.refresh()
    unfinished = [name for name in stages if state.status(name).state != "done"]
    if last_command is not None:
        later = {
            name for name in (*unfinished, *updated) if state.commands.number("stop", name) > last_command
        }
        unfinished, updated = ([n for n in names if n not in later] for names in (unfinished, updated))
    halted = [name for name in unfinished if state.snapshot.failure(name) or state.commands.stop(name)]
    if names := list(dict.fromkeys([*halted, *updated])):
        require_access(state)
        warn_of_other_python(state)
        append_command(state.run.commands, "continue", names)
        state.refresh()
    return halted


def apply_exclusions(state: State) -> None:
    """Pass a change of the excluded hosts on to the jobs that wait in the queue."""
    state.refresh()
    excluded = excluded_hosts(state.snapshot, clock.now())
    for slot in _slots_of(state, list(state.plans.stages)):
        if slot.outcome is None and slot.ending is None:
            update_exclusions(state, slot, excluded, revise=True)

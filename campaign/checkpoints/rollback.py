"""Carrying out a rollback, and ordering one by hand. `policy/rollback.py` decides how far the guard's go."""

import logging
from collections.abc import Callable

from campaign.base.errors import BadInput
from campaign.chain.job_status import query_jobs
from campaign.chain.stage_run import StageRun
from campaign.chain.takeover import holder_of
from campaign.checkpoints.held_copies import withdraw_copy
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.linked_saves import deleted_by_script
from campaign.checkpoints.overwritten import Copies, is_overwritten
from campaign.checkpoints.pointers import point_at, point_at_nothing, replace_aliases
from campaign.checkpoints.set_aside import set_aside
from campaign.checkpoints.stage_scan import StageScanner
from campaign.journal.commands import append_command, current_user
from campaign.journal.events import RollbackCompleted, RollbackOrdered
from campaign.journal.lease import Lease, Superseded, newest_lease

log = logging.getLogger(__name__)


def carry_out_rollback(run: StageRun, lease: Lease, say: Callable[[str], None] = log.info) -> None:
    """Move every checkpoint after the recorded step aside. A kill leaves the rest to the next job."""
    run.state.refresh()
    generation = run.generation
    if (to_step := generation.pending_rollback) is None:
        return
    why = f"of the rollback to step {to_step}"
    scanner, later = StageScanner(run), list[FoundCheckpoint]()
    # Once a whole series has gone, a copy of its best checkpoint would take its place.
    found = scanner.everything()
    while too_new := [checkpoint for checkpoint in found if checkpoint.step > to_step]:
        for checkpoint in reversed(too_new):
            lease.check()
            place = set_aside(run, checkpoint.step, checkpoint.path, why, companions=checkpoint.companions)
            say(f"Set {checkpoint.path.name} aside, in {place}.")
        later, found = later + too_new, scanner.everything()
    kept = [checkpoint for checkpoint in found if not checkpoint.flaw]
    lease.check()
    replace_aliases(
        run, [*found, *later], kept[-1] if kept else None, "it may be from after the rollback", say
    )
    for newest in (each for each in kept if each.step == kept[-1].step):  # a trainer may keep two series
        point_at(newest)
    for removed in later if not kept else ():
        point_at_nothing(removed)
    if is_overwritten(run):
        Copies(run).put_back(lease, kept[-1].step if kept else None, why)
    for step in generation.rollbacks[-1].steps:
        withdraw_copy(run, step)
    run.record(RollbackCompleted(count=len(generation.rollbacks)))


def order_rollback(run: StageRun, step: int) -> int | None:
    """Returns the step of the checkpoint that the stage will resume from, or None for the start."""
    name, checkpoints = run.name, run.generation.checkpoints.keys() - set(deleted_by_script(run))
    if run.state.status(name).state == "done":
        raise BadInput(
            f"{name} is done, and its outputs are never overwritten: branch from the checkpoint with "
            f"`campaign branch {name}@{step}`, or run it afresh with `campaign run FILE --rerun {name}`"
        )
    resume = max((old for old in checkpoints if old <= step), default=None)
    if resume is None and step > 0:
        have = ", ".join(map(str, sorted(checkpoints)[:8])) or "none"
        raise BadInput(
            f"{name} has no checkpoint at or before step {step} (it has {have}); --to 0 starts it afresh"
        )
    run.record(
        RollbackOrdered(
            step=max([step, *checkpoints]),
            trusted=step,
            to_step=step,
            reason=f"Rolled back by {current_user()}.",
            by=current_user(),
            origin_step=None,
            host=None,
            replay=False,
            skip=None,
        )
    )
    append_command(run.dir.commands, "rollback", [name])  # jobs watch the commands, and not the journal
    return resume


def roll_back_if_idle(run: StageRun, say: Callable[[str], None]) -> None:
    """Where a job holds the stage, that is left to the job."""
    last = newest_lease(run.dir.leases(run.name))
    released = last.released
    if not released:
        holder = holder_of(run.state, run.name, last)
        if not holder or query_jobs(run.dir, [holder])[run.name, holder.number].state != "ended":
            return
    try:
        lease = last.take_next(last.slot, last.holder["job"] if last.number else None)
        carry_out_rollback(run, lease, say)
    except Superseded:
        log.debug("A job has taken %s, and will carry out the rollback.", run.name)
        return
    if released:
        lease.release()

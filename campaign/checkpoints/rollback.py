"""Carrying out a rollback, and ordering one by hand. `policy/rollback.py` decides how far the guard's go."""

import logging
import os
from collections.abc import Callable

from campaign.base.disk import copy, rename, scratch_name
from campaign.base.errors import BadInput
from campaign.base.files import is_folder
from campaign.base.storage import retrying
from campaign.chain.job_status import query_jobs
from campaign.chain.stage_run import StageRun
from campaign.chain.takeover import holder_of
from campaign.checkpoints import layouts
from campaign.checkpoints.held_copies import withdraw_copy
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.retention import set_aside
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
    found = layouts.scan(run.checkpoint_folder, run.stage.checkpoints.layout)
    later = [checkpoint for checkpoint in found if checkpoint.step > to_step]
    for checkpoint in reversed(later):
        lease.check()
        place = set_aside(run, checkpoint.step, checkpoint.path, f"of the rollback to step {to_step}")
        say(f"Set {checkpoint.path.name} aside, in {place}.")
    kept = [checkpoint for checkpoint in found if checkpoint.step <= to_step and not checkpoint.flaw]
    lease.check()
    _replace_aliases(run, found, kept[-1] if kept else None, say)
    if kept:
        layouts.point_at(kept[-1])
    elif later:
        layouts.point_at_nothing(later[0])
    for step in generation.rollbacks[-1].steps:
        withdraw_copy(run, step)
    run.record(RollbackCompleted(count=len(generation.rollbacks)))


def _replace_aliases(
    run: StageRun, found: list[FoundCheckpoint], good: FoundCheckpoint | None, say: Callable[[str], None]
) -> None:
    """A trainer that resumes from `last.ckpt` would load the diverged weights again."""
    for neighbour in {checkpoint.path.parent: checkpoint for checkpoint in found}.values():
        for alias in layouts.aliases(neighbour):
            was_link, was_folder = retrying(alias.is_symlink)(), is_folder(alias)
            place = set_aside(run, found[-1].step, alias, "it may be from after the rollback")
            say(f"Set {alias.name} aside, in {place}.")
            if good and was_link:
                retrying(alias.symlink_to)(os.path.relpath(good.path, alias.parent))
            elif good and was_folder == is_folder(good.path):  # a copy, since the trainer will overwrite it
                scratch = scratch_name(alias)
                copy(good.path, scratch)
                rename(scratch, alias)


def order_rollback(run: StageRun, step: int) -> int | None:
    """Returns the step of the checkpoint that the stage will resume from, or None for the start."""
    name, checkpoints = run.name, run.generation.checkpoints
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

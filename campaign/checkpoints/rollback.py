"""Carrying out a rollback, and ordering one by hand."""

import contextlib
import os
import shutil
from collections.abc import Callable

from campaign.base.disk import scratch_name
from campaign.base.errors import BadInput
from campaign.chain.job_status import query_jobs
from campaign.chain.notify import announce
from campaign.checkpoints import layouts
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.retention import set_aside
from campaign.journal.commands import append_command, current_user
from campaign.journal.lease import Lease, Superseded, newest_lease
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State


def carry_out_rollback(
    state: State, declared: StageVersion, lease: Lease, note: Callable[[str], None]
) -> None:
    """Move every checkpoint after the recorded step aside. A kill leaves the rest to the next job."""
    state.refresh()
    generation, stage = state.generation(declared), declared.stage
    if (to_step := generation.pending_rollback) is None:
        return
    seen = len(generation.rollbacks)
    found = layouts.scan(state.checkpoint_folder(declared), stage.checkpoints.layout)
    later = [checkpoint for checkpoint in found if checkpoint.step > to_step]
    for checkpoint in reversed(later):
        lease.check()
        place = set_aside(
            state, declared, checkpoint.step, checkpoint.path, f"of the rollback to step {to_step}"
        )
        note(f"Set {checkpoint.path.name} aside, in {place}.")
    kept = [checkpoint for checkpoint in found if checkpoint.step <= to_step and not checkpoint.flaw]
    lease.check()
    _replace_aliases(state, declared, found, kept[-1] if kept else None, note)
    if kept:
        layouts.point_at(kept[-1])
    elif later:
        layouts.point_at_nothing(later[0])
    for step in generation.rollbacks[-1]["steps"]:  # a stage that has not started waits for the new one
        held = state.run.held_checkpoint(stage.name, declared.generation, step)
        if held.exists() and not any(state.attempts(reader) for reader in state.readers_of(stage.name, step)):
            os.rename(held, scratch_name(held))
    state.record("rolled-back", declared, count=seen)


def _replace_aliases(
    state: State,
    declared: StageVersion,
    found: list[FoundCheckpoint],
    good: FoundCheckpoint | None,
    note: Callable[[str], None],
) -> None:
    """A trainer that resumes from `last.ckpt` would take the poison in again."""
    for neighbour in {checkpoint.path.parent: checkpoint for checkpoint in found}.values():
        for alias in layouts.aliases(neighbour):
            was_link, was_folder = alias.is_symlink(), alias.is_dir()
            place = set_aside(state, declared, found[-1].step, alias, "it may be from after the rollback")
            note(f"Set {alias.name} aside, in {place}.")
            if good and was_link:
                alias.symlink_to(os.path.relpath(good.path, alias.parent))
            elif good and was_folder == good.path.is_dir():  # a copy, since the trainer will overwrite it
                scratch = scratch_name(alias)
                (shutil.copytree if was_folder else shutil.copy2)(good.path, scratch)
                os.rename(scratch, alias)


def order_rollback(state: State, name: str, step: int) -> int | None:
    """Returns the step of the checkpoint that the stage will resume from, or None for the start."""
    declared = state.declaration(name)
    generation = state.generation(declared)
    if state.standing(name).state == "done":
        raise BadInput(
            f"{name} is done, and its outputs are never overwritten: branch from the checkpoint with "
            f"`campaign branch {name}@{step}`, or run it afresh with `campaign run FILE --rerun {name}`"
        )
    resume = max((old for old in generation.checkpoints if old <= step), default=None)
    if resume is None and step > 0:
        have = ", ".join(map(str, sorted(generation.checkpoints)[:8])) or "none"
        raise BadInput(
            f"{name} has no checkpoint at or before step {step} (it has {have}); --to 0 starts it afresh"
        )
    reached = max([step, *generation.checkpoints])
    details = {"trusted": step, "origin_step": None, "host": None, "replay": False, "skip": None}
    reason = f"Rolled back by {current_user()}."
    announce(
        state, declared, "rollback", step=reached, to_step=step, reason=reason, by=current_user(), **details
    )
    append_command(state.run.orders, "rollback", [name])  # jobs watch the orders, and not the journal
    return resume


def roll_back_if_idle(state: State, name: str, note: Callable[[str], None]) -> None:
    """Where a job holds the stage, that is left to the job."""
    last = newest_lease(state.run.leases(name))
    released = last.released
    if not released:
        holder = state.links(name)[last.holder["link"] - 1 :][:1]
        if not holder or query_jobs(state.run, holder)[name, holder[0].number].state != "ended":
            return
    with contextlib.suppress(Superseded):
        lease = last.succeed(last.holder if last.number else {"link": 0, "job": None})
        carry_out_rollback(state, state.declared[name], lease, note)
        if released:
            lease.release()

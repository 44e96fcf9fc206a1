"""What to do about a divergence: how far to go back, and whether the data or a host is at fault."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from campaign.journal.events import RollbackOrdered


@dataclass(frozen=True)
class Divergence:
    """Where a run went wrong."""

    step: int  # at which it was certain
    to_step: int  # the last step that is trusted
    reason: str
    origin_step: int | None = None  # where a rank first saw a value that is not finite
    host: str | None = None  # of that rank, if it was on one host alone
    is_rise: bool = False  # the only sign is that the loss rose, and it stayed finite
    suspects: tuple[int, int] | None = None  # the first and last step to skip first, if fewer than all


@dataclass(frozen=True)
class RollbackPlan:
    """How far to go back, and what to do differently."""

    to_step: int | None  # None leaves every checkpoint where it is
    reason: str
    give_up: bool = False
    replay: bool = False  # deterministically, and with each host on another's share of the batches
    skip: tuple[int, int] | None = None  # the first and last step whose batches are left out
    exclude: str | None = None


@dataclass(frozen=True)
class DivergenceSigns:
    """What is known of a divergence once the ranks are gone, the best source first."""

    probe: Divergence | None = None  # our checkpointer's probe refused to save
    guard: Divergence | None = None  # the loss guard saw it in the log
    trainer: str | None = None  # the reason, if the trainer stopped on it by itself
    last_step: int = 0  # that was logged
    trusted_until: int | None = None  # set if the guard doubted the steps after this one
    origin_step: int | None = None  # where a rank first saw a value that is not finite
    origin_hosts: Collection[str] = ()  # of those ranks
    nodes: int = 1
    not_finite_since: int | None = None  # of the values that the trainer reports for every step
    has_norms: bool = False  # the step before that had a finite gradient norm


def locate_divergence(signs: DivergenceSigns) -> Divergence | None:
    """Where the run diverged, and the last step to trust. None if it did not."""
    origin, hosts, until = signs.origin_step, signs.origin_hosts, signs.trusted_until
    if signs.probe:
        found = (
            signs.probe if until is None else replace(signs.probe, to_step=min(signs.probe.to_step, until))
        )
        if origin != found.step:
            origin, hosts = None, ()
    elif signs.guard:
        found = signs.guard
    elif signs.trainer is not None:
        found = Divergence(
            origin or signs.last_step + 1, signs.last_step if until is None else until, signs.trainer
        )
    else:
        return None
    to_step = min(found.to_step, origin - 1) if origin else found.to_step
    host = next(iter(hosts)) if len(hosts) == 1 and signs.nodes > 1 else None
    found = replace(
        found, to_step=to_step, origin_step=origin, host=host, is_rise=found.is_rise and not origin
    )
    if signs.not_finite_since == to_step + 1:
        # A step's loss is taken before its update, so only a finite norm clears the step before.
        return replace(found, suspects=(to_step + 1 if signs.has_norms else max(1, to_step), to_step + 1))
    return found


def _at_the_same_place(found: Divergence, earlier: Sequence[RollbackOrdered]) -> list[RollbackOrdered]:
    """The latest rollbacks that the run has not got clear of."""
    repeats: list[RollbackOrdered] = []
    reached = found.to_step
    for old in reversed(earlier):
        if old.by or reached >= 2 * old.step - old.trusted:
            break
        repeats.insert(0, old)
        reached = old.trusted
    return repeats


def plan_rollback(
    found: Divergence,
    earlier: Sequence[RollbackOrdered],
    checkpoints: Sequence[int],
    most: int,
    can_replay: bool,
    can_skip: bool = False,
    skips_left: int = sys.maxsize,
) -> RollbackPlan:
    """Decide on a divergence. `earlier` are the stage's rollbacks since a person last continued it."""
    plan = _plan(found, earlier, checkpoints, most, can_replay, can_skip)
    if plan.skip is None or (count := plan.skip[1] - plan.skip[0] + 1) <= skips_left:
        return plan
    if not can_skip and not can_replay:
        return replace(plan, skip=None)
    reason = f"it came back, and `guard.max_skipped` does not allow leaving out {count} more steps"
    return RollbackPlan(found.to_step, reason, give_up=True)


def _plan(
    found: Divergence,
    earlier: Sequence[RollbackOrdered],
    checkpoints: Sequence[int],
    most: int,
    can_replay: bool,
    can_skip: bool,
) -> RollbackPlan:
    if found.is_rise and not any(0 < step <= found.to_step for step in checkpoints):
        reason = (
            "no checkpoint is from before the rise: `campaign run` goes on from the newest one, "
            "and `campaign rollback STAGE --to 0` starts afresh"
        )
        return RollbackPlan(None, reason, give_up=True)
    repeats = _at_the_same_place(found, earlier)
    if len(repeats) >= most:
        return RollbackPlan(
            found.to_step, f"it diverged {len(repeats) + 1} times near step {found.step}", give_up=True
        )
    if not repeats:
        return RollbackPlan(found.to_step, "the checkpoints after that are poisoned", replay=can_replay)
    last = repeats[-1]
    if not can_replay:
        return _without_replay(found, last, checkpoints, can_skip)
    if found.host and found.host == last.host and last.replay:
        return RollbackPlan(
            found.to_step, f"it came back on {found.host} with other data", exclude=found.host
        )
    if found.origin_step is not None and found.origin_step != last.origin_step and not last.skip:
        return RollbackPlan(found.to_step, "it came back at another step", replay=True)
    exact = found.origin_step if not last.skip else None
    first, end = (exact, exact) if exact else (min(found.to_step, last.trusted) + 1, found.step)
    reason = f"it came back in the replay, so the batches of steps {first} to {end} are skipped"
    return RollbackPlan(min(found.to_step, first - 1), reason, skip=(first, end))


def _without_replay(
    found: Divergence, last: RollbackOrdered, checkpoints: Sequence[int], can_skip: bool
) -> RollbackPlan:
    """It has come back. A trainer that has not said that it skips is offered the steps all the same."""
    # A step's loss is taken before its update, so the last good step, and its checkpoint, can be bad.
    window = (max(1, min(found.to_step, last.trusted)), found.step)
    first, end = skip = found.suspects if found.suspects and not last.skip else window
    if can_skip:
        if found.to_step > last.step:
            return RollbackPlan(found.to_step, "it came back at a later step, and is tried once more")
        reason = f"it came back, so the batches of steps {first} to {end} are skipped"
        return RollbackPlan(min(found.to_step, first - 1), reason, skip=skip)
    good = sorted(step for step in checkpoints if step <= found.to_step)
    if len(good) > 1 and good[-1] == found.to_step:
        return RollbackPlan(
            good[-2], f"it came back right after the checkpoint of step {good[-1]}", skip=skip
        )
    return RollbackPlan(found.to_step, "it came back, and is tried once more", skip=skip)

"""What to do about a divergence: how far to go back, and whether the data or a host is at fault."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from campaign.journal.events import RollbackOrdered


@dataclass(frozen=True)
class Divergence:
    step: int  # at which it was certain
    to_step: int  # the last step that is trusted
    reason: str
    origin_step: int | None = None  # where a rank first saw a value that is not finite
    host: str | None = None  # of that rank, if it was on one host alone


@dataclass(frozen=True)
class RollbackPlan:
    to_step: int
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
    return replace(found, to_step=to_step, origin_step=origin, host=host)


def _at_the_same_place(fall: Divergence, earlier: Sequence[RollbackOrdered]) -> list[RollbackOrdered]:
    """The latest rollbacks that the run has not got clear of."""
    run: list[RollbackOrdered] = []
    reached = fall.to_step
    for old in reversed(earlier):
        if old.by or reached >= 2 * old.step - old.trusted:
            break
        run.insert(0, old)
        reached = old.trusted
    return run


def remedy(
    fall: Divergence,
    earlier: Sequence[RollbackOrdered],
    checkpoints: Sequence[int],
    most: int,
    can_replay: bool,
) -> RollbackPlan:
    """`earlier` are the stage's rollbacks since a person last continued it."""
    run = _at_the_same_place(fall, earlier)
    if len(run) >= most:
        return RollbackPlan(
            fall.to_step, f"it diverged {len(run) + 1} times near step {fall.step}", give_up=True
        )
    if not run:
        return RollbackPlan(fall.to_step, "the checkpoints after that are poisoned", replay=can_replay)
    last = run[-1]
    if not can_replay:
        # A step's loss is taken before its update, so the checkpoint of the last good step can be bad.
        good = sorted(step for step in checkpoints if step <= fall.to_step)
        if len(good) > 1 and good[-1] == fall.to_step:
            return RollbackPlan(good[-2], f"it came back right after the checkpoint of step {good[-1]}")
        return RollbackPlan(fall.to_step, "it came back, and is tried once more")
    if fall.host and fall.host == last.host and last.replay:
        return RollbackPlan(fall.to_step, f"it came back on {fall.host} with other data", exclude=fall.host)
    if fall.origin_step is not None and fall.origin_step != last.origin_step and not last.skip:
        return RollbackPlan(fall.to_step, "it came back at another step", replay=True)
    exact = fall.origin_step if not last.skip else None
    first, end = (exact, exact) if exact else (min(fall.to_step, last.trusted) + 1, fall.step)
    reason = f"it came back in the replay, so the batches of steps {first} to {end} are skipped"
    return RollbackPlan(min(fall.to_step, first - 1), reason, skip=(first, end))

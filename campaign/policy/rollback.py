"""What to do about a divergence: how far to go back, and whether the data or a host is at fault."""

from collections.abc import Sequence
from dataclasses import dataclass

from campaign.journal.event_log import Event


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


def _at_the_same_place(fall: Divergence, earlier: Sequence[Event]) -> list[Event]:
    """The latest rollbacks that the run has not got clear of."""
    run: list[Event] = []
    reached = fall.to_step
    for old in reversed(earlier):
        if old.get("by") or reached >= 2 * old["step"] - old["trusted"]:
            break
        run.insert(0, old)
        reached = old["trusted"]
    return run


def remedy(
    fall: Divergence, earlier: Sequence[Event], checkpoints: Sequence[int], most: int, can_replay: bool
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
    if fall.host and fall.host == last["host"] and last["replay"]:
        return RollbackPlan(fall.to_step, f"it came back on {fall.host} with other data", exclude=fall.host)
    if fall.origin_step is not None and fall.origin_step != last["origin_step"] and not last["skip"]:
        return RollbackPlan(fall.to_step, "it came back at another step", replay=True)
    exact = fall.origin_step if not last["skip"] else None
    first, end = (exact, exact) if exact else (min(fall.to_step, last["trusted"]) + 1, fall.step)
    reason = f"it came back in the replay, so the batches of steps {first} to {end} are skipped"
    return RollbackPlan(min(fall.to_step, first - 1), reason, skip=(first, end))

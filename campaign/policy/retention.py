"""Which checkpoints may be deleted."""

from collections.abc import Collection

ROLLBACK_STEPS = 400  # how long a divergence may take to show


def expendable(
    steps: Collection[int], keep: int | None, keep_every: int | None, needed: Collection[int]
) -> list[int]:
    """Without `keep`, none. The newest stays, and so does one that is old enough to roll back to."""
    ordered = sorted(steps)
    if keep is None or not ordered:
        return []
    # The first checkpoint of each stretch of steps stays until a later such one is old enough.
    firsts = sorted({step // ROLLBACK_STEPS: step for step in reversed(ordered)}.values())
    anchor = max((step for step in firsts if step <= ordered[-1] - ROLLBACK_STEPS), default=ordered[0])
    kept = {*ordered[-max(keep, 1) :], *needed, *(step for step in firsts if step >= anchor)}
    return [step for step in ordered if step not in kept and not (keep_every and step % keep_every == 0)]

"""Which checkpoints may be deleted. Jobs and `campaign artifacts prune` both ask `deletable`."""

from collections.abc import Collection
from dataclasses import dataclass

ROLLBACK_STEPS = 400  # how long a divergence may take to show


@dataclass(frozen=True)
class RetentionFacts:
    steps: Collection[int]  # of the committed checkpoints in the newest one's series
    keep: int | None
    keep_every: int | None = None
    needed: Collection[int] = ()  # pinned, read by another stage, or being resumed from
    not_ours: Collection[int] = ()  # adopted, guessed, or in a folder that another stage has claimed since
    in_doubt: bool = False  # the guard doubts the latest steps, or a rollback is under way
    newest_is_whole: bool = True


def deletable(facts: RetentionFacts) -> list[int]:
    """Only what this stage wrote, that nobody needs, with a newer one verified and no doubt open.

    Without `keep`, none. Besides the newest `keep`, one stays that is old enough to roll back to.
    """
    ordered = sorted(facts.steps)
    if facts.keep is None or not ordered or facts.in_doubt or not facts.newest_is_whole:
        return []
    # The first checkpoint of each stretch of steps stays until a later such one is old enough.
    firsts = sorted({step // ROLLBACK_STEPS: step for step in reversed(ordered)}.values())
    anchor = max((step for step in firsts if step <= ordered[-1] - ROLLBACK_STEPS), default=ordered[0])
    kept = {*ordered[-max(facts.keep, 1) :], *facts.needed, *facts.not_ours}
    kept.update(step for step in firsts if step >= anchor)
    if facts.keep_every:
        kept.update(step for step in ordered if step % facts.keep_every == 0)
    return [step for step in ordered if step not in kept]

"""Whether a new checkpoint or snapshot is progress, which resets the retry limits."""

from collections.abc import Collection, Sequence

from campaign.journal.events import CheckpointCommitted
from campaign.journal.history import AttemptRecord

ENOUGH_STEPS = 100
ENOUGH_SECONDS = 600  # of training; a slow start or the wait for a hang does not count


def is_progress(
    attempt: AttemptRecord, commit: CheckpointCommitted, steps: Collection[int], on_failure: Collection[int]
) -> bool:
    """`steps` are all that have been committed, and `on_failure` those of them that survivors saved.

    Saves on failure, or the mirror, would carry a stage that dies every few steps for ever. So an attempt has
    to get far by itself, or as far as from one periodic checkpoint to the next.
    """
    start = attempt.resumed_from or 0
    if attempt.progressed or not (commit.on_failure or start in on_failure or attempt.from_mirror):
        return True
    if commit.step - start >= ENOUGH_STEPS or commit.trained_for >= ENOUGH_SECONDS:
        return True
    periodic = [step for step in steps if step not in on_failure]
    reached = min((step for step in periodic if start < step <= commit.step), default=None)
    before = max((step for step in periodic if step <= start), default=0)
    return reached is not None and commit.step - start >= reached - before


def snapshot_is_progress(earlier: Sequence[AttemptRecord], step: int) -> bool:
    """Whether the last of these attempts got far, now that the next has resumed from its snapshot of `step`.

    Only steps past all earlier resumes of its job count, since a job may go back to its checkpoint.
    """
    last = earlier[-1]
    gain = step - max(old.resumed_from or 0 for old in earlier if old.slot == last.slot)
    return gain >= ENOUGH_STEPS or (gain > 0 and last.trained_for >= ENOUGH_SECONDS)

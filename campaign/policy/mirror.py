"""Whether the next attempt may resume from the snapshots in the nodes' memory."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from campaign.base.diagnosis import Cause
from campaign.journal.history import AttemptRecord


@dataclass(frozen=True)
class MirrorFacts:
    """`attempts` are those of the generation. The rest is about the last of them, or about the next."""

    attempts: Sequence[AttemptRecord]
    revision: int  # that the next one runs
    nodes: int  # on which it runs
    rolled_back: bool = False  # during or after the last one
    replays: bool = False
    doubted: bool = False  # by the guard, when the last one ended
    was_offered: bool = False  # the last one was allowed to resume from a snapshot
    suspects: Collection[str] = ()  # of wrong results


def mirror_refusal(facts: MirrorFacts) -> str | None:
    """Why not, in words that follow "because". After a refusal, all earlier snapshots are dropped."""
    *earlier, last = facts.attempts
    if facts.rolled_back or last.cause == Cause.DIVERGED:
        return "the stage was rolled back"
    if facts.replays:
        return "steps are being replayed"
    if facts.doubted:
        return "the guard doubted the last steps"
    if suspects := sorted(set(last.hosts).intersection(facts.suspects)):
        return f"{suspects[0]} is suspected of wrong results"
    if last.revision != facts.revision:
        return "the stage was updated"
    if len(last.hosts) != facts.nodes:
        return f"the stage now runs on {facts.nodes} of {len(last.hosts)} nodes"
    step_before = (earlier[-1].step or 0) if earlier else 0
    went_further = last.progressed or (last.step or 0) > step_before
    in_software = last.cause in (Cause.SOFTWARE, Cause.UNEXPLAINED, Cause.BAD_CHECKPOINT)
    in_the_load = last.cause == Cause.LONE_RANK and not has_loaded(last)
    if facts.was_offered and not went_further and (in_software or in_the_load):
        return f"attempt {last.number} got no further with it"
    return None


def may_exhaust_memory(attempts: Sequence[AttemptRecord], slot: int | None) -> bool:
    """Whether, in this job, an attempt with a mirror has died no later than the one before it.

    A trainer whose evaluation needs the memory that the snapshots hold would die there every time.
    """
    causes = (Cause.LONE_RANK, Cause.SOFTWARE, Cause.UNEXPLAINED)
    return any(
        all(each.slot == slot and "mirror" in each.can and each.cause in causes for each in (first, second))
        and (second.step or 0) <= (first.step or 0)
        and second.step is not None
        for first, second in itertools.pairwise(attempts)
    )


def has_loaded(attempt: AttemptRecord) -> bool:
    """`Checkpointer` says that it can save once it has resumed."""
    return "save" in attempt.can

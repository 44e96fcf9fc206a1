"""Which checkpoint an attempt resumes from, and whether it may start from step 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from campaign.journal.curves import Point
from campaign.journal.history import Generation

STEPS_COMPARED = 3  # of an attempt's first logged losses, to tell whether it has started over


class SavedStep(NamedTuple):
    """Something in the checkpoint folder that the trainer saved."""

    step: int
    name: str  # its path in the folder
    committed: bool


@dataclass(frozen=True)
class ResumeChoice:
    resume: SavedStep | None = None  # None is step 0
    set_aside: Sequence[tuple[SavedStep, str]] = ()  # newer ones that the trainer must not find, and why
    refusal: str | None = None  # why the stage can neither resume nor start from step 0


def choose_checkpoint(
    saves: Sequence[SavedStep],
    flaw_of: Callable[[SavedStep], str | None],
    generation: Generation,
    has_run: bool,
    left_to_trainer: bool = False,
) -> ResumeChoice:
    """The newest committed checkpoint that is still whole. `saves` are oldest first.

    `flaw_of` gives proof that a save is bad. It may be slow, so it is asked about as few as can be. Step 0
    needs that the stage never saved. If no checkpoint will do, a person has to look, and nothing is moved.
    Nor is anything if the saves are `left_to_trainer`: we cannot read them, and it may resume by itself.
    """
    rejected = []
    for save in reversed(saves):
        if flaw := flaw_of(save):
            rejected.append((save, flaw))
        elif save.committed:
            return ResumeChoice(save, rejected)
    if generation.highest is None:
        if left_to_trainer:
            return ResumeChoice()
        # A lone one may be a first save that was cut short, unless it was there before any attempt.
        torn_first_save = (
            len(saves) == 1 and has_run and (generation.only_strays or not generation.unrecognised)
        )
        if not rejected or torn_first_save:
            return ResumeChoice(None, rejected)
        save, flaw = rejected[0]
        return ResumeChoice(refusal=f"No checkpoint can be trusted ({save.name}: {flaw})")
    losses = {step: loss.reason for step, loss in generation.lost.items()}
    losses |= {save.step: flaw for save, flaw in rejected}
    step = max(losses, default=generation.highest)
    why = losses.get(step, "it is no longer where it was saved")
    return ResumeChoice(refusal=f"No checkpoint is left to resume from (step {step}: {why})")


def starts_over(earlier: Sequence[Point], first: Sequence[Point]) -> bool:
    """Whether an attempt whose `first` losses these are trains from step 0, as an `earlier` one did.

    Low steps alone do not show that. A counter may start again with each epoch, or with each launch, and the
    loss then stays where it was.
    """
    steps = [point.step or 0 for point in earlier]
    if any(later < step for step, later in pairwise(steps)):
        return False
    now, initial, last = (point.loss or 0 for point in (first[0], earlier[0], earlier[-1]))
    at_the_start = abs(now - initial) <= abs(now - last)
    return at_the_start and (first[-1].step or 0) <= sorted(set(steps))[: len(first)][-1] < steps[-1]

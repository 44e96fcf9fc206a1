"""What to tell the user in the first minutes: whether a trainer is followed, and starts where it should.

Each check gives a warning, an empty text if all is well, or None if it cannot tell yet.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from campaign.journal.history import AttemptRecord, Generation

NO_STEPS_SECONDS = 180
NO_STEPS_BESIDE_SAVES_SECONDS = 30
NO_SAVES_SECONDS = 300  # of training
ANNOUNCED_SAVE_SECONDS = 30  # for a save that the trainer has spoken of to show in the folder
NO_SAVE_ON_FAILURE_SECONDS = 10  # of training, since a step in the log may come before the trainer's word
FIRST_LOSSES = 5
TRAININGS = "trainings"
REWARD = "reward"
# These still matter once the stage is done.
LASTING_TOPICS = (
    "branch",
    "resume",
    "shared folder",
    TRAININGS,
    REWARD,
    "metrics",
    "dropped metrics",
    "tensorboard",
    "wandb",
)


@dataclass(frozen=True)
class StartFacts:
    """What is known of the running attempt. Times are seconds ago."""

    age: float
    first_step: int | None = None
    step: int | None = None
    resumed_at: int | None = None  # as the trainer itself has said
    names_epochs: bool = False
    will_report: bool = False  # the trainer has said that it reports its steps
    can_save: bool = False
    training_for: float = 0
    sees_saves: bool = False
    save_announced: float | None = None
    answers_on_failure: bool = False  # the trainer has said that it saves on failure, or why it does not


def check_steps(facts: StartFacts, earlier: Sequence[AttemptRecord], resumed: bool = False) -> str | None:
    """Saves show that it trains, unless it has `resumed` from them."""
    if facts.step is not None or facts.will_report or any(old.step is not None for old in earlier):
        return ""
    if facts.age < (NO_STEPS_BESIDE_SAVES_SECONDS if facts.sees_saves and not resumed else NO_STEPS_SECONDS):
        return None
    return (
        "No steps are seen so far. If it trains, its loss is not guarded and a hang may take 30 minutes to "
        "catch: have it print lines such as `step 10 loss 2.5`."
    )


def check_saves(facts: StartFacts, generation: Generation, folder: str) -> str | None:
    if generation.highest is not None:
        return ""
    remedy = "Say where and how it saves with `checkpoints.path`, `pattern` and `marker`."
    if generation.unrecognised:
        return f"Its saves are not recognised: {generation.unrecognised}. {remedy}"
    announced = facts.save_announced is not None and facts.save_announced >= ANNOUNCED_SAVE_SECONDS
    if facts.sees_saves or facts.can_save or not (announced or facts.training_for >= NO_SAVES_SECONDS):
        return None
    seen = "Its saves are not recognised: it speaks of one, and none is" if announced else "No save is yet"
    return f"{seen} seen in {folder}, so it cannot be resumed or rolled back from here. {remedy}"


def check_on_failure(facts: StartFacts, has_ended: bool) -> str | None:
    """For a stage that has asked for it."""
    if facts.answers_on_failure:
        return ""
    if facts.step is None or not (has_ended or facts.training_for >= NO_SAVE_ON_FAILURE_SECONDS):
        return None
    return (
        "`checkpoints.on_failure` has no effect, so a failure goes back to the last checkpoint. It needs "
        "`Checkpointer` or a recipe under DDP or HSDP, or Hugging Face's Trainer under DDP with its adapter."
    )


def _usual_first_step(earlier: Sequence[AttemptRecord]) -> int | None:
    """The first step that the stage logs when it starts from nothing."""
    return earlier[0].first_step if earlier and earlier[0].resumed_from is None else None


def check_resume(
    facts: StartFacts, attempt: AttemptRecord, earlier: Sequence[AttemptRecord], rolled_back_to: int | None
) -> str | None:
    """`rolled_back_to` is set in the attempt that follows a rollback."""
    told, at = attempt.resumed_from, facts.resumed_at
    reached = max((old.step or 0 for old in earlier), default=0)
    where = f"step {at}"
    if at is None:
        if facts.first_step is None or facts.names_epochs:
            return None
        usual, where = _usual_first_step(earlier), f"a step near {facts.first_step}"
        if facts.first_step <= (1 if usual is None else usual) and (told or reached) >= max(
            2, facts.first_step
        ):
            at, where = 0, "step 0"
        elif rolled_back_to is None or usual is None or facts.first_step <= rolled_back_to + usual + 1:
            return ""  # a log tells no more, as it may count in other units than the checkpoints
        else:
            at = facts.first_step
    number = attempt.number
    if rolled_back_to is not None and at > max(rolled_back_to, told or 0):
        return f"It was not rolled back: attempt {number} went on from {where}, which it found by itself."
    if told is not None and at < told:
        return f"Attempt {number} did not resume from the checkpoint of step {told}, but from {where}."
    if told is None and at == 0 and reached and rolled_back_to is None:
        return (
            f"It started again from step 0 in attempt {number}, after it had reached step {reached}: "
            "it had no checkpoint to resume from."
        )
    return ""


def resumes_by_itself(attempt: AttemptRecord, earlier: Sequence[AttemptRecord]) -> bool:
    """Whether it has begun further on than ever, although it was given no newer checkpoint."""
    firsts = [old.first_step for old in earlier if old.first_step is not None]
    if attempt.first_step is None or not firsts or attempt.resumed_from != earlier[-1].resumed_from:
        return False
    # A bar is drawn by the clock, so its first step varies a little.
    return attempt.first_step > max(*firsts, (attempt.resumed_from or 0) + 2)


def saves_are_unseen(generation: Generation, attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the trainer would resume from a save that no rollback can reach."""
    if generation.highest is not None or not attempts or "resume" in attempts[-1].can:
        return False
    usual = _usual_first_step(attempts)
    last = attempts[-1]
    went_on = usual is not None and last.resumed_from is None and (last.first_step or 0) > usual + 2
    return went_on or bool(generation.unrecognised)


def check_branch(losses: Sequence[float], parent: str, began_at: float, ended_at: float) -> str | None:
    """`began_at` and `ended_at` are the parent's loss at its own start, and where this stage took it up."""
    if len(losses) < FIRST_LOSSES:
        return None
    first = statistics.median(losses[:FIRST_LOSSES])
    if not (0 < 1.25 * ended_at < first and first > (began_at + ended_at) / 2):
        return ""
    return (
        f"It starts far above its parent's loss: at {first:.3g}, where {parent} had {ended_at:.3g}. Unless "
        "its data is very different, it has not loaded that checkpoint."
    )

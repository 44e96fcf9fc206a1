"""How long a command gets to save and leave, once it has been asked to."""

from dataclasses import dataclass

from campaign.policy.watchdog import MAX_TIMEOUT_SECONDS
from campaign.spec.stage import Stage, closing_seconds

SIGNALLED_SECONDS = 20  # schedulers kill soon after they warn
UNRESPONSIVE_SECONDS = 15  # for a command that has shown no sign of being a trainer
SHORTEST_FOR_A_TRAINER = 60
MOVED_ON_SECONDS = 3  # after the checkpoint that it was asked for
STALLED_SAVE_SECONDS = 30  # without growth, once the grace period is over


def grace_seconds(stage: Stage) -> float:
    """How long before the deadline the trainer is asked to save and leave."""
    if stage.grace is None:
        return min(600, max(stage.walltime / 10, min(15, stage.walltime / 4)))
    if not stage.grace_fits:  # `check` refuses it, but an earlier release took it
        return stage.walltime / 2
    return stage.grace + closing_seconds(stage.grace)


def kill_seconds(stage: Stage) -> float:
    """How long before the deadline a trainer that has not left is killed."""
    is_in_full = stage.grace is not None and stage.grace_fits
    return closing_seconds((stage.grace or 0) if is_in_full else grace_seconds(stage))


@dataclass(frozen=True)
class CommandActivity:
    """What the command is seen to do."""

    commits: int = 0  # of checkpoints, so far in this attempt
    newest_checkpoint: int | None = None
    step: int | None = None  # the last one logged
    saving: bool = False
    save_grew_at: float | None = None
    is_trainer: bool = False  # it has said so


class GracePeriod:
    """Begins when the command is asked to leave, and says when it is to be killed instead."""

    def __init__(self, stage: Stage, now: float, commits: int) -> None:
        self._stage, self._asked_at, self._commits_before = stage, now, commits
        self._signalled_at: float | None = None
        self._step_after_signal: int | None = None  # once it has had time to end the step that it was in
        self._saved_at: float | None = None
        self._overdue: tuple[float, CommandActivity] | None = None  # since when, and what it did then

    def expired(self, now: float, seen: CommandActivity, signalled: bool, for_walltime: bool) -> str | None:
        """Why its time is over, if it is."""
        if signalled:
            return "the scheduler is about to kill it" if self._has_outstayed_signal(now, seen) else None
        if for_walltime:
            return None  # it may use all the time until the deadline
        if self._has_saved_and_trains_on(now, seen):
            return "it has saved, and trains on"
        if now - self._asked_at > self._length(seen) and not self._is_finishing_a_save(now, seen):
            return "its grace period is over"
        return None

    def _has_outstayed_signal(self, now: float, seen: CommandActivity) -> bool:
        """A `grace` that was asked for holds here too, unless the command shows that it trains on."""
        if self._signalled_at is None:
            self._signalled_at = now
        waited = now - self._signalled_at
        if waited <= SIGNALLED_SECONDS / 2:
            self._step_after_signal = seen.step
        trains_on = seen.step != self._step_after_signal and not seen.saving
        return waited > max(SIGNALLED_SECONDS, 0 if trains_on else self._stage.grace or 0)

    def _length(self, seen: CommandActivity) -> float:
        if self._stage.grace is not None:
            return self._stage.grace
        trains = seen.newest_checkpoint is not None or seen.saving or seen.step is not None or seen.is_trainer
        return max(grace_seconds(self._stage), SHORTEST_FOR_A_TRAINER) if trains else UNRESPONSIVE_SECONDS

    def _has_saved_and_trains_on(self, now: float, seen: CommandActivity) -> bool:
        saves = seen.commits - self._commits_before
        if not saves:
            return False
        if self._saved_at is None:
            self._saved_at = now
        trains_on = saves > 1 or (seen.step or 0) > (seen.newest_checkpoint or 0)
        return trains_on and not seen.saving and now - self._saved_at > MOVED_ON_SECONDS

    def _is_finishing_a_save(self, now: float, seen: CommandActivity) -> bool:
        """No deadline presses, so one save that still grows may end. A command that trains on may not."""
        self._overdue = self._overdue or (now, seen)
        since, then = self._overdue
        if seen.step != then.step and (seen.commits > then.commits or not seen.saving):
            return False
        grows = seen.save_grew_at is not None and now - seen.save_grew_at < STALLED_SAVE_SECONDS
        return grows and now - since < MAX_TIMEOUT_SECONDS

"""Losses and gradient norms that are not finite: skipped steps, or poison."""

from dataclasses import dataclass

from campaign.spec.stage import GuardSettings

_NORM_ALLOWANCE = 5  # a loss scale that starts too high takes dozens of skipped steps to settle
_FORGIVEN = 1 / 3  # of a bad reading, by each good one: a quarter of the readings may be bad


@dataclass
class Streak:
    """Bad readings in a row."""

    trusted: int  # the step before them
    first: int
    readings: int = 0

    def outlasts(self, step: int, allowance: int) -> bool:
        steps = step - self.first + 1
        # Where a log is sparse, two readings could be two unrelated skips.
        needed = 2 if steps > 10 * allowance else 3
        return steps > allowance and (self.readings >= needed or not allowance)


@dataclass
class Overflows:
    """Counts values that are not finite, and decides when they are more than a loss scaler's skips."""

    loss: Streak | None = None
    norm: Streak | None = None
    spell: Streak | None = None  # bad losses with good ones between them
    debt: float = 0.0  # bad losses in the spell, less what good ones have made up for

    def add(self, step: int, previous: int, bad_loss: bool | None, bad_norm: bool | None) -> None:
        """None stands for a value that the reading did not have."""
        if bad_norm is not None:
            self.norm = _extended(self.norm, step, previous) if bad_norm else None
        if bad_loss:
            self.loss = _extended(self.loss, step, previous)
            self.spell = _extended(self.spell, step, previous)
            self.debt += 1
        elif bad_loss is not None and self.spell:
            self.loss = None
            self.debt = max(0.0, self.debt - _FORGIVEN)
            if self.debt < _FORGIVEN / 2:
                self.spell = None

    @property
    def trusted_until(self) -> int | None:
        spell = self.spell if self.debt >= 3 else None
        return min((streak.trusted for streak in (self.loss, self.norm, spell) if streak), default=None)

    def fault(self, step: int, settings: GuardSettings) -> str | None:
        if self.loss and self.loss.outlasts(step, settings.skips):
            return f"The loss has been NaN or infinite since step {self.loss.first}."
        if self.norm and self.norm.outlasts(step, _NORM_ALLOWANCE * settings.skips):
            return f"The gradient norm has been NaN or infinite since step {self.norm.first}."
        if self.spell and self.debt > settings.skips and self.spell.outlasts(step, settings.patience):
            times = self.spell.readings
            return f"The loss has been NaN or infinite {times} times since step {self.spell.first}."
        return None

    def fault_at_end(self) -> str | None:
        if self.loss:
            return f"The loss was NaN or infinite from step {self.loss.first} to the end."
        if self.norm and self.norm.readings >= 3:
            return f"The gradient norm was NaN or infinite from step {self.norm.first} to the end."
        return None

    def rewind(self, step: int) -> None:
        self.loss, self.norm, self.spell = (
            streak if streak and streak.first <= step else None
            for streak in (self.loss, self.norm, self.spell)
        )
        if not self.spell:
            self.debt = 0.0


def _extended(streak: Streak | None, step: int, previous: int) -> Streak:
    streak = streak or Streak(previous, step)
    streak.readings += 1
    return streak

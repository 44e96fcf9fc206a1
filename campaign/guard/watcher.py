"""Follows one loss, and says when to warn, to ride a spike out, or to roll back."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from campaign.guard.acceptance import (
    LONGEST_CLIMB,
    RolledBackRise,
    has_levelled_off,
    is_moderate,
    upper_level,
)
from campaign.guard.baseline import find_rise, follow_former_level
from campaign.guard.collapse import find_collapse
from campaign.guard.memory import GuardMemory, StepValues
from campaign.guard.rise import Rise
from campaign.guard.trend import Trend
from campaign.guard.verdict import GuardVerdict
from campaign.spec.stage import GuardSettings

_Value = TypeVar("_Value", float, bool)

_LARGEST = 1e30  # keeps sums finite
_RESTART = 3  # rising steps below the newest, after which they are a new start and not a slow rank


class LossGuard:
    """Judges one loss, step by step. After a rollback verdict it is silent until `rewind` or `accept`."""

    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._memory = GuardMemory()

    def observe(self, step: int, loss: float | None, grad_norm: float | None = None) -> GuardVerdict | None:
        memory = self._memory
        if (
            not self._settings.enabled
            or memory.rolled_back_to is not None
            or (loss is None and grad_norm is None)
        ):
            return None
        values = _step_values(step, loss, grad_norm)
        if memory.newest is None:
            if memory.judged is not None and step <= memory.judged:  # it resumed earlier than was said
                self.rewind(step - 1)
        elif step < memory.newest:
            if not self._has_restarted(step):
                return None
            self.rewind(step - 1)
        memory.behind = []
        # Several ranks may print each step. It waits for as many lines as the last had, and the worst counts.
        verdict = None
        if step != memory.newest:
            verdict = self._judge_held()
            memory.newest, memory.expected, memory.lines = step, memory.lines or memory.expected, 0
        memory.lines += 1
        if memory.lines == 1 or memory.held or values.bad_loss or values.bad_norm:
            memory.held = _worst(memory.held, values) if memory.held else values
        if memory.lines == memory.expected and not verdict:
            return self._judge_held()
        return verdict

    def observe_reward(self, step: int, reward: float) -> None:
        if abs(reward) < _LARGEST and self._memory.rolled_back_to is None:
            self._memory.rewards.add(step, reward, self._settings.patience)

    def finish(self, complete: bool = True) -> GuardVerdict | None:
        """The trainer has exited. Unless its work is `complete`, a rise is left for the next attempt."""
        memory, patience = self._memory, self._settings.patience
        if memory.rolled_back_to is not None:
            return None
        verdict = self._judge_held()
        if memory.rolled_back_to is not None or memory.judged is None:
            return verdict
        memory.history.flush(patience)
        step, points = memory.judged, memory.history.points
        if reason := memory.overflows.fault_at_end() if complete or memory.overflows.loss else None:
            return self._roll_back(step, reason)
        if not complete:
            return verdict
        if memory.collapse and memory.collapse.has_lasted(points, 0):
            return self._roll_back(step, memory.collapse.reason)
        if memory.rise and (reason := memory.rise.fault_at_end(memory.history, patience)):
            return self._judge_rise(step, memory.rise, reason, may_wait=False)
        if memory.rise and memory.rise.returned:
            reason = (
                f"The loss rose again after step {memory.rise.since}, and had not levelled off by the end."
            )
            return self._judge_rise(step, memory.rise, reason, may_wait=False)
        if memory.overflows.norm or memory.collapse or (memory.rise and memory.rise.is_high(points[-1])):
            reason = (
                f"The run ended too soon to tell whether the upset after step {self.trusted_until} heals."
            )
            verdict = GuardVerdict(step, "warn", None, reason)
        memory.overflows.norm = memory.collapse = memory.rise = None
        return verdict

    @property
    def trusted_until(self) -> int | None:
        """The last step trusted while an excursion is unresolved; None when all is well."""
        memory = self._memory
        if memory.rolled_back_to is not None:
            return memory.rolled_back_to
        steps = [memory.overflows.trusted_until]
        if memory.held and (memory.held.bad_loss or memory.held.bad_norm):
            steps.append(self._before(memory.held.step))
        if memory.collapse:
            steps.append(memory.collapse.trusted)
        if memory.rise:
            steps.append(memory.rise.trusted(memory.history.points, self._settings.patience))
        return min((step for step in steps if step is not None), default=None)

    @property
    def step(self) -> int:
        """The last step judged."""
        return self._memory.judged or 0

    def accept(self) -> None:
        """Go on with the rise for which a rollback was asked, and judge later steps against its level."""
        memory = self._memory
        if memory.accepted_from is None and memory.last_rolled_back:
            memory.accepted_from = memory.last_rolled_back.base
        memory.move_baseline(self._settings.patience)

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, from which the trainer resumes."""
        self._memory.rewind(step)

    def snapshot(self) -> dict[str, Any]:
        return self._memory.to_json()

    @classmethod
    def restore(cls, settings: GuardSettings, snapshot: Mapping[str, Any] | None) -> "LossGuard":
        """A snapshot that is missing, damaged or of another version gives a guard that starts afresh."""
        guard = cls(settings)
        guard._memory = GuardMemory.from_json(snapshot)
        return guard

    def _has_restarted(self, step: int) -> bool:
        behind = self._memory.behind
        if behind and step < behind[-1]:
            behind.clear()
        if step not in behind:
            behind.append(step)
        return len(behind) >= _RESTART

    def _before(self, step: int) -> int:
        judged = self._memory.judged
        return 0 if judged is None else max(0, min(judged, step - 1))

    def _judge_held(self) -> GuardVerdict | None:
        ready, self._memory.held = self._memory.held, None
        return self._judge(ready) if ready else None

    def _judge(self, values: StepValues) -> GuardVerdict | None:
        memory, step = self._memory, values.step
        memory.overflows.add(step, self._before(step), values.bad_loss, values.bad_norm)
        memory.judged = step
        skipped = values.bad_loss or values.bad_norm
        if skipped and (reason := memory.overflows.fault(step, self._settings)):
            return self._roll_back(step, reason)
        verdict = None if values.loss is None else self._judge_loss(step, values.loss, values.norm or 0.0)
        if verdict or not skipped:
            return verdict
        what = "loss" if values.bad_loss else "gradient norm"
        return self._ride(step, f"The {what} is NaN or infinite, which may be a skipped step.")

    def _judge_loss(self, step: int, loss: float, norm: float) -> GuardVerdict | None:
        memory, settings = self._memory, self._settings
        memory.kind.add(loss)
        policy = settings.kind == "policy" or (settings.kind == "auto" and memory.kind.hovers)
        if not memory.history.add(step, abs(loss) if policy else loss, norm, settings.patience):
            return None
        if policy or not settings.collapse:
            memory.collapse = None
        elif verdict := self._follow_collapse(step):
            return verdict
        if memory.collapse:
            return None
        if verdict := self._follow_rise(step, policy):
            return verdict
        if not memory.trend.add(memory.history, settings.patience):
            return None
        return (None if policy else self._follow_drift()) or memory.trend.high_gradients()

    def _follow_drift(self) -> GuardVerdict | None:
        memory, trend = self._memory, self._memory.trend
        best, loss = trend.best, trend.stretches[-1].loss
        if best is None:
            return None
        if memory.accepted_from is not None and loss < (1 - self._settings.rise) * trend.stretches[0].loss:
            memory.accepted_from = None
        drift = trend.drift(self._settings, memory.kind.negligible, memory.floor)
        if drift and memory.rewards.excuses(best.step, loss / (abs(best.loss) or 1)):
            memory.trend = Trend()
            return None
        if drift and drift.action == "rollback":
            memory.rolled_back_to = drift.to_step
            return replace(drift, rise="moderate" if is_moderate(loss, best.loss) else "severe")
        return drift

    def _follow_collapse(self, step: int) -> GuardVerdict | None:
        memory, patience = self._memory, self._settings.patience
        points = memory.history.points
        if memory.collapse is None:
            memory.collapse = find_collapse(points, step - (memory.history.first_step or 0), patience)
        elif not memory.collapse.holds(points[-1].loss):
            memory.collapse = None
        elif memory.collapse.has_lasted(points, patience / 4):
            return self._roll_back(step, memory.collapse.reason)
        return None

    def _follow_rise(self, step: int, policy: bool) -> GuardVerdict | None:
        memory, settings = self._memory, self._settings
        points = memory.history.points
        if memory.rise is None:
            memory.former_level = follow_former_level(memory.former_level, memory.history, settings)
            memory.rise = find_rise(memory.history, settings, policy, memory.kind.negligible, memory.floor)
        if (rise := memory.rise) is None:
            return None
        if rise.returned and not rise.is_calm(points):
            reason = f"The loss rose again from {rise.base:.4g} after step {rise.since}, and kept climbing."
            return self._judge_rise(step, rise, reason, step - rise.since < LONGEST_CLIMB * settings.patience)
        if fault := rise.fault(points, settings.patience):
            return self._judge_rise(step, rise, fault, may_wait=True)
        if rise.is_over(points, settings.patience):
            memory.rise = None
        elif rise.is_high(points[-1]) and not rise.announced:
            rise.announced = True
            change = f"from {rise.base:.4g} to {points[-1].loss:.4g}"
            return self._ride(step, f"The loss rose {change}, and is given time to heal.")
        return None

    def _judge_rise(self, step: int, rise: Rise, reason: str, may_wait: bool) -> GuardVerdict | None:
        """A lasting rise is rolled back, unless the reward excuses it or a rollback did not cure it."""
        memory, patience = self._memory, self._settings.patience
        points = memory.history.points
        loss = rise.base + rise.level(points, patience)
        change = f"from {rise.base:.4g} to {loss:.4g} after step {rise.since}"
        if memory.rewards.excuses(rise.since, loss / (max(abs(rise.base), rise.margin) or 1)):
            memory.move_baseline(patience)
            return GuardVerdict(step, "ride", None, f"The loss rose {change}, but the reward holds up.")
        # Accepted rises add up, so that a slow divergence is not accepted piece by piece.
        base = rise.base if memory.accepted_from is None else memory.accepted_from
        moderate = is_moderate(upper_level(rise, points, patience), base)
        earlier = memory.last_rolled_back
        rise.returned |= earlier is not None and earlier.has_returned(rise, points, patience)
        if rise.returned and moderate and has_levelled_off(rise, points, patience):
            self.accept()
            reason = (
                f"The loss rose {change} just as it did before the rollback, so training goes on with it."
            )
            return GuardVerdict(step, "warn", None, reason, accepted=True)
        if rise.returned and moderate and may_wait:
            return None
        memory.last_rolled_back, rise.returned = RolledBackRise(rise.since, rise.base, loss), False
        return replace(self._roll_back(step, reason), rise="moderate" if moderate else "severe")

    def _ride(self, step: int, reason: str) -> GuardVerdict | None:
        """At most one in each stretch of `patience` steps."""
        memory = self._memory
        if memory.ridden is not None and step - memory.ridden < self._settings.patience:
            return None
        memory.ridden = step
        return GuardVerdict(step, "ride", None, reason)

    def _roll_back(self, step: int, reason: str) -> GuardVerdict:
        trusted = self.trusted_until
        self._memory.rolled_back_to = self._before(step) if trusted is None else trusted
        return GuardVerdict(step, "rollback", self._memory.rolled_back_to, reason)


def _step_values(step: int, loss: float | None, norm: float | None) -> StepValues:
    bad_norm = None if norm is None else not math.isfinite(norm)
    # Hugging Face's Trainer logs a NaN loss as 0, and only the gradient norm gives it away.
    bad_loss = None if loss is None else not math.isfinite(loss) or (loss == 0 and bool(bad_norm))
    return StepValues(
        step,
        None if loss is None or bad_loss else max(-_LARGEST, min(loss, _LARGEST)),
        None if norm is None or bad_norm else min(abs(norm), _LARGEST),
        bad_loss,
        bad_norm,
    )


def _worst(one: StepValues, other: StepValues) -> StepValues:
    """The highest values, which also passes over the 0 or -1 that a pipeline's early stages print."""
    bad_loss = _higher(one.bad_loss, other.bad_loss)
    loss = None if bad_loss else _higher(one.loss, other.loss)
    return StepValues(
        one.step, loss, _higher(one.norm, other.norm), bad_loss, _higher(one.bad_norm, other.bad_norm)
    )


def _higher(one: _Value | None, other: _Value | None) -> _Value | None:
    return other if one is None else one if other is None else max(one, other)

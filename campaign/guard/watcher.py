"""Follows one stage's losses, and says when to warn, to ride a spike out, or to roll back."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from campaign.guard.baseline import find_rise, follow_ledge
from campaign.guard.collapse import find_collapse
from campaign.guard.memory import Memory, Sample
from campaign.guard.verdict import Verdict
from campaign.spec.stage import GuardSettings

__all__ = ["LossGuard", "Verdict"]

_Value = TypeVar("_Value", float, bool)

_LARGEST = 1e30  # keeps sums finite
_RESTART = 3  # rising steps below the newest, after which they are a new start and not a slow rank


class LossGuard:
    """After a rollback verdict it says nothing more until it is rewound."""

    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._memory = Memory()

    def observe(self, step: int, loss: float | None, grad_norm: float | None = None) -> Verdict | None:
        memory = self._memory
        if not self._settings.enabled or memory.fallen_to is not None or (loss is None and grad_norm is None):
            return None
        sample = _sample(step, loss, grad_norm)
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
        if memory.lines == 1 or memory.held or sample.bad_loss or sample.bad_norm:
            memory.held = _worst(memory.held, sample) if memory.held else sample
        if memory.lines == memory.expected and not verdict:
            return self._judge_held()
        return verdict

    def finish(self, complete: bool = True) -> Verdict | None:
        """The trainer has exited. Unless its work is `complete`, a rise is left for the next attempt."""
        memory, patience = self._memory, self._settings.patience
        if memory.fallen_to is not None:
            return None
        verdict = self._judge_held()
        if memory.fallen_to is not None or memory.judged is None:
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
            return self._roll_back(step, reason)
        if memory.overflows.norm or memory.collapse or (memory.rise and memory.rise.is_high(points[-1])):
            reason = (
                f"The run ended too soon to tell whether the upset after step {self.trusted_until} heals."
            )
            verdict = Verdict(step, "warn", None, reason)
        memory.overflows.norm = memory.collapse = memory.rise = None
        return verdict

    @property
    def trusted_until(self) -> int | None:
        """The last step trusted while an excursion is unresolved; None when all is well."""
        memory = self._memory
        if memory.fallen_to is not None:
            return memory.fallen_to
        steps = [memory.overflows.trusted_until]
        if memory.held and (memory.held.bad_loss or memory.held.bad_norm):
            steps.append(self._before(memory.held.step))
        if memory.collapse:
            steps.append(memory.collapse.trusted)
        if memory.rise:
            steps.append(memory.rise.trusted(memory.history.points, self._settings.patience))
        return min((step for step in steps if step is not None), default=None)

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, from which the trainer resumes."""
        self._memory.rewind(step)

    def snapshot(self) -> dict[str, Any]:
        return self._memory.to_json()

    @classmethod
    def restore(cls, settings: GuardSettings, snapshot: Mapping[str, Any] | None) -> "LossGuard":
        """A snapshot that is missing, damaged or of another version gives a guard that starts afresh."""
        guard = cls(settings)
        guard._memory = Memory.from_json(snapshot)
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

    def _judge_held(self) -> Verdict | None:
        ready, self._memory.held = self._memory.held, None
        return self._judge(ready) if ready else None

    def _judge(self, sample: Sample) -> Verdict | None:
        memory, step = self._memory, sample.step
        memory.overflows.add(step, self._before(step), sample.bad_loss, sample.bad_norm)
        memory.judged = step
        skipped = sample.bad_loss or sample.bad_norm
        if skipped and (reason := memory.overflows.fault(step, self._settings)):
            return self._roll_back(step, reason)
        verdict = None if sample.loss is None else self._judge_loss(step, sample.loss, sample.norm or 0.0)
        if verdict or not skipped:
            return verdict
        what = "loss" if sample.bad_loss else "gradient norm"
        return self._ride(step, f"The {what} is NaN or infinite, which may be a skipped step.")

    def _judge_loss(self, step: int, loss: float, norm: float) -> Verdict | None:
        memory, settings = self._memory, self._settings
        memory.character.add(loss)
        policy = settings.kind == "policy" or (settings.kind == "auto" and memory.character.hovers)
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
        drift = None if policy else memory.trend.drift(settings, memory.character.negligible, memory.floor)
        if drift and drift.action == "rollback":
            memory.fallen_to = drift.to_step
        return drift or memory.trend.loud_gradients()

    def _follow_collapse(self, step: int) -> Verdict | None:
        memory, patience = self._memory, self._settings.patience
        points = memory.history.points
        if memory.collapse is None:
            memory.collapse = find_collapse(points, step - (memory.history.first_step or 0), patience)
        elif not memory.collapse.holds(points[-1].loss):
            memory.collapse = None
        elif memory.collapse.has_lasted(points, patience / 4):
            return self._roll_back(step, memory.collapse.reason)
        return None

    def _follow_rise(self, step: int, policy: bool) -> Verdict | None:
        memory, settings = self._memory, self._settings
        points = memory.history.points
        if memory.rise is None:
            memory.ledge = follow_ledge(memory.ledge, memory.history, settings)
            memory.rise = find_rise(
                memory.history, settings, policy, memory.character.negligible, memory.floor
            )
        if (rise := memory.rise) is None:
            return None
        if reason := rise.fault(points, settings.patience):
            return self._roll_back(step, reason)
        if rise.is_over(points, settings.patience):
            memory.rise = None
        elif rise.is_high(points[-1]) and not rise.announced:
            rise.announced = True
            change = f"from {rise.base:.4g} to {points[-1].loss:.4g}"
            return self._ride(step, f"The loss rose {change}, and is given time to heal.")
        return None

    def _ride(self, step: int, reason: str) -> Verdict | None:
        """At most one in each stretch of `patience` steps."""
        memory = self._memory
        if memory.ridden is not None and step - memory.ridden < self._settings.patience:
            return None
        memory.ridden = step
        return Verdict(step, "ride", None, reason)

    def _roll_back(self, step: int, reason: str) -> Verdict:
        trusted = self.trusted_until
        self._memory.fallen_to = self._before(step) if trusted is None else trusted
        return Verdict(step, "rollback", self._memory.fallen_to, reason)


def _sample(step: int, loss: float | None, norm: float | None) -> Sample:
    bad_norm = None if norm is None else not math.isfinite(norm)
    # Hugging Face's Trainer logs a NaN loss as 0, and only the gradient norm gives it away.
    bad_loss = None if loss is None else not math.isfinite(loss) or (loss == 0 and bool(bad_norm))
    return Sample(
        step,
        None if loss is None or bad_loss else max(-_LARGEST, min(loss, _LARGEST)),
        None if norm is None or bad_norm else min(abs(norm), _LARGEST),
        bad_loss,
        bad_norm,
    )


def _worst(one: Sample, other: Sample) -> Sample:
    """The highest values, which also passes over the 0 or -1 that a pipeline's early stages print."""
    bad_loss = _higher(one.bad_loss, other.bad_loss)
    loss = None if bad_loss else _higher(one.loss, other.loss)
    return Sample(
        one.step, loss, _higher(one.norm, other.norm), bad_loss, _higher(one.bad_norm, other.bad_norm)
    )


def _higher(one: _Value | None, other: _Value | None) -> _Value | None:
    return other if one is None else one if other is None else max(one, other)

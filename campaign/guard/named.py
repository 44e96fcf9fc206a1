"""Keeps the losses of one log apart by name, such as a policy's and a critic's. Each has its own guard."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from campaign.guard.verdict import GuardVerdict
from campaign.guard.watcher import LossGuard
from campaign.spec.stage import GuardSettings

_VERSION = 2  # version 1 is the memory of a single guard
_MOST_NAMES = 8  # any further ones share the guard that has no name
_SILENT_READINGS = 20  # of other names, after which a name may have stopped
_SILENT_PATIENCES = 3


class NamedLosses:
    """After a rollback verdict on any of its losses it says nothing more until it is rewound."""

    def __init__(self, settings: GuardSettings, snapshot: Mapping[str, Any] | None = None) -> None:
        self._settings = settings
        self._guards: dict[str, LossGuard] = {}
        self._inherited: LossGuard | None = None  # of version 1; it goes to the first name that is logged
        stored = snapshot or {}
        if stored.get("version") == _VERSION and isinstance(stored.get("losses"), dict):
            self._guards = {
                name: LossGuard.restore(settings, memory) for name, memory in stored["losses"].items()
            }
        elif stored:
            self._inherited = LossGuard.restore(settings, stored)
        self._diverged: LossGuard | None = None
        self._readings = 0
        self._heard = dict.fromkeys(self._guards, 0)  # the count of readings at each name's last one
        self._step = 0

    def snapshot(self) -> dict[str, Any]:
        if self._inherited:
            return self._inherited.snapshot()
        return {"version": _VERSION, "losses": {name: each.snapshot() for name, each in self._guards.items()}}

    def observe(
        self,
        step: int,
        loss: float | None,
        grad_norm: float | None = None,
        reward: float | None = None,
        name: str = "",
    ) -> GuardVerdict | None:
        if self._diverged:
            return None
        verdict = None
        if loss is not None or grad_norm is not None:
            name = self._guarded_as(name, step, loss)
            self._readings += 1
            self._heard[name], self._step = self._readings, step
            verdict = self._named(name, self._guards[name].observe(step, loss, grad_norm))
        if reward is not None:  # it may stand on any line, and speaks for the whole run
            for guard in self._guards.values():
                guard.observe_reward(step, reward)
        return verdict

    def _guarded_as(self, name: str, step: int, loss: float | None) -> str:
        """The name of the guard that takes a reading, which is made if need be."""
        if name in self._guards:
            return name
        if self._guards and (loss is None or not math.isfinite(loss)):
            # Trainers word such a line differently, and a new guard would not know the last good step.
            return max(self._heard, key=self._heard.__getitem__)
        if len(self._guards) >= _MOST_NAMES:
            name = ""
        if name not in self._guards:
            guard = self._inherited or LossGuard(self._settings)
            if guard is not self._inherited:
                guard.rewind(min(self._step, step - 1))
            self._guards[name], self._inherited = guard, None
        return name

    def _named(self, name: str, verdict: GuardVerdict | None) -> GuardVerdict | None:
        if verdict and verdict.action == "rollback":
            self._diverged = self._guards[name]
        if verdict and name and len(self._guards) > 1:
            return replace(verdict, reason=f"{verdict.reason} It is the loss logged as '{name}'.")
        return verdict

    def _current(self) -> dict[str, LossGuard]:
        """The guards of the losses that are still logged. A doubt on one that has stopped would never end."""
        span = _SILENT_PATIENCES * self._settings.patience
        return {
            name: guard
            for name, guard in self._guards.items()
            if self._readings - self._heard[name] < _SILENT_READINGS or abs(self._step - guard.step) <= span
        }

    def finish(self, complete: bool = True) -> GuardVerdict | None:
        """As `LossGuard.finish`. A rollback goes before any other verdict."""
        said = None
        for name, guard in self._current().items():
            if self._diverged:
                break
            said = self._named(name, guard.finish(complete)) or said
        return said

    @property
    def trusted_until(self) -> int | None:
        """The last step trusted while any loss is in doubt; None when all is well."""
        guards = [self._inherited] if self._inherited else self._current().values()
        steps = [guard.trusted_until for guard in guards]
        return min((step for step in steps if step is not None), default=None)

    def accept(self) -> None:
        """Go on with the rise for which a rollback was asked."""
        if self._diverged:
            self._diverged.accept()
        self._diverged = None

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, from which the trainer resumes."""
        for guard in filter(None, (self._inherited, *self._guards.values())):
            guard.rewind(step)
        self._diverged, self._step = None, step

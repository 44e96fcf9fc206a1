"""Faults and harmless upsets to lay over a loss curve, and healthy curves of many kinds. All are seeded."""

import math
import random
from collections.abc import Callable, Iterable

from campaign.guard.verdict import GuardVerdict
from campaign.guard.watcher import LossGuard
from campaign.spec.stage import GuardSettings

Shape = Callable[[float, int], float]  # the loss, from the healthy one and the steps since the onset
Curve = list[tuple[int, float]]


def _spike(height: float, length: int) -> Shape:
    return lambda loss, t: loss + height * min(1, (t + 1) / 8) * math.exp(-5 * t / length)


FAULTS: dict[str, Shape] = {
    "NaN": lambda loss, t: math.nan,
    "infinity": lambda loss, t: math.inf,
    "NaN on most steps": lambda loss, t: loss if random.Random(t).random() < 0.3 else math.nan,
    "jump of 15%": lambda loss, t: 1.15 * loss,
    "jump of 0.5": lambda loss, t: loss + 0.5,
    "jump of 1": lambda loss, t: loss + 1,
    "jump to 11": lambda loss, t: 11 + loss / 100,
    "spike that half heals": lambda loss, t: loss + 1 + 4 * math.exp(-t / 60),
    "ramp of 0.001 a step": lambda loss, t: loss + 0.001 * t,
    "ramp of 0.003 a step": lambda loss, t: loss + 0.003 * t,
    "ramp of 0.02 a step": lambda loss, t: loss + min(0.02 * t, 8),
    "quadratic climb": lambda loss, t: loss + (t / 250) ** 2,
    "exponential": lambda loss, t: loss * math.exp(t / 300),
    "blow-up to NaN": lambda loss, t: loss + 0.01 * math.exp(t / 20) if t < 180 else math.nan,
    "oscillation": lambda loss, t: loss + 1 - math.cos(t / 11),
    "growing oscillation": lambda loss, t: loss + t / 100 * abs(math.sin(t / 7)),
    "spikes that never heal": lambda loss, t: loss + 3 * math.exp(-(t % 73) / 30),
    "collapse to zero": lambda loss, t: 0.0,
    "collapse to 1%": lambda loss, t: loss / 100,
    "slide to zero": lambda loss, t: loss * math.exp(-t / 30),
}

UPSETS: dict[str, Shape] = {
    "one huge step": lambda loss, t: 1e4 if t == 0 else loss,
    "one NaN": lambda loss, t: math.nan if t == 0 else loss,
    "five NaNs": lambda loss, t: math.nan if t < 5 else loss,
    "a NaN every 97 steps": lambda loss, t: loss if t % 97 else math.nan,
    "one zero": lambda loss, t: 0.0 if t == 0 else loss,
    "spike of 70 steps": _spike(7, 70),
    "spike of 300 steps": _spike(5, 300),
    "plateau of 150 steps": lambda loss, t: loss + 3 * (t < 150),
    "two spikes": lambda loss, t: _spike(4, 70)(loss, t if t < 150 else t - 150),
    "easy data for 80 steps": lambda loss, t: loss * (0.7 if t < 80 else 1),
    "easy data for 600 steps": lambda loss, t: loss * (0.8 if t < 600 else 1),
    "step down": lambda loss, t: 0.6 * loss,
    "step up of 3%": lambda loss, t: 1.03 * loss,
}


def _decay(step: int) -> float:
    return 1 + 2 / (1 + step / 100)


def _wander(rng: random.Random) -> Callable[[int], float]:
    offset = 0.0

    def loss(step: int) -> float:
        nonlocal offset
        offset = 0.95 * offset + rng.gauss(0, 0.03)
        return _decay(step) + offset

    return loss


HEALTHY: dict[str, Callable[[random.Random], Callable[[int], float]]] = {
    "pretraining": lambda rng: lambda s: 2.3 + 8 / (1 + s / 200) + rng.gauss(0, 0.025),
    "small-batch SFT": lambda rng: lambda s: _decay(s) * rng.lognormvariate(0, 0.4),
    "heavy tails": lambda rng: lambda s: 0.3 * _decay(s) * rng.lognormvariate(0, 1),
    "epoch drops": lambda rng: (
        lambda s: 0.6 ** (s // 700) * (1 + (s > 700) * (s % 700) / 5000) * rng.gauss(1.5, 0.1)
    ),
    "sorted by length": lambda rng: lambda s: _decay(s) * (0.7 + s % 47 / 80) + rng.gauss(0, 0.05),
    "correlated noise": _wander,
    "warm-up of a trained model": lambda rng: lambda s: 2 + s / 300 * math.exp(-s / 300) + rng.gauss(0, 0.02),
    "memorising": lambda rng: lambda s: round(2 * math.exp(-s / 150) * rng.lognormvariate(0, 0.8), 4),
    "falling below zero": lambda rng: lambda s: 2 * _decay(s) - 3 + rng.gauss(0, 0.05),
    "GRPO": lambda rng: lambda s: rng.gauss(0, 0.03) * (1 + s / 1000) * (rng.random() < 0.7),
    "GRPO, KL term only": lambda rng: lambda s: round(min(s / 2e4, 0.08) * rng.lognormvariate(0, 0.5), 4),
    "1/step": lambda rng: lambda s: 1 / s,
    "constant": lambda rng: lambda s: 1.0,
    "straight to zero": lambda rng: lambda s: max(0.0, 2 - s / 400),
    "rounding to zero": lambda rng: lambda s: round(5 * 0.9**s, 4),
}


def healthy(name: str, steps: int, seed: int = 0) -> Curve:
    loss = HEALTHY[name](random.Random(seed))
    return [(step, loss(step)) for step in range(1, steps + 1)]


def overlay(curve: Curve, shape: Shape, onset: int) -> Curve:
    return [(step, shape(loss, step - onset) if step >= onset else loss) for step, loss in curve]


def verdicts(
    curve: Iterable[tuple[int, float]], every: int = 1, guard: LossGuard | None = None
) -> list[GuardVerdict]:
    """What the guard says when every `every`th step is logged."""
    guard = guard or LossGuard(GuardSettings())
    said = [guard.observe(step, loss) for step, loss in curve if step % every == 0]
    return [verdict for verdict in (*said, guard.finish()) if verdict]


def rollback(said: Iterable[GuardVerdict]) -> GuardVerdict | None:
    return next((verdict for verdict in said if verdict.action == "rollback"), None)


def in_time(verdict: GuardVerdict | None, onset: int) -> bool:
    """Within 400 steps, and to a step from 500 before the onset to 20 after it."""
    if verdict is None or verdict.to_step is None:
        return False
    return onset <= verdict.step <= onset + 400 and onset - 500 <= verdict.to_step <= onset + 20

"""Where the loss should be, and how far above that it has to go to have risen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from campaign.guard.history import (
    LossHistory,
    LossPoint,
    after,
    median_loss,
    noise,
    rebound,
    until,
    unusual_norm,
)
from campaign.guard.rise import HORIZON, Rise
from campaign.spec.stage import GuardSettings

_WARM_UP = 3  # times the margin, for a rise from the very start, which a learning rate's warm-up can cause
_POLICY_MARGIN = 0.5
_FORMER_LEVEL_LIFE = 10  # in patiences
_FORMER_LEVEL_HEIGHT = 0.5  # the most that it excuses, as a share of the loss


@dataclass
class FormerLevel:
    """A level from which the loss stepped down, as at an epoch's end or on easy data.

    Going back up to it is no divergence.
    """

    step: int
    loss: float


def follow_former_level(
    former: FormerLevel | None, history: LossHistory, settings: GuardSettings
) -> FormerLevel | None:
    """The former level as of the newest point: a new one if the loss has just stepped down."""
    points, patience = history.points, settings.patience
    now = points[-1].step
    if former and now - former.step > _FORMER_LEVEL_LIFE * patience:
        former = None
    # The first descent is no step down.
    if len(points) < 8 or now - (history.first_step or 0) < 2.5 * patience:
        return former
    edge = after(points, now - patience / 2, 4)[0]
    earlier = after(until(points, edge.step), edge.step - patience, 4)[0]
    level = min(edge.level, earlier.level)
    expected = level - 2 * max(0.0, earlier.level - edge.level)
    drop = expected - median_loss(after(points, now - patience / 4, 3))
    if drop <= settings.rise / 2 * abs(level) or drop <= 2 * noise(points):
        return former
    same_drop = former and now - former.step < 3 * patience and former.loss > level
    return former if same_drop else FormerLevel(now, level)


def find_rise(
    history: LossHistory, settings: GuardSettings, policy: bool, negligible: float, floor: float
) -> Rise | None:
    """The rise that the newest point shows, if any. `floor` is a level that the loss may return to."""
    points, patience = history.points, settings.patience
    if len(points) < 4:
        return None
    now, past = points[-1], points[:-1]
    base, decline = _baseline(past, patience)
    if floor > base:
        base, decline = min(floor, base + _FORMER_LEVEL_HEIGHT * abs(base)), 0.0
    margin = max(10 * abs(base), _POLICY_MARGIN) if policy else settings.rise * abs(base)
    if now.loss - base <= max(0.2 * margin, negligible / 2):
        return None
    sigma = noise(past)
    since = next((p.step for p in reversed(past) if p.loss <= base + min(sigma, margin / 4)), past[0].step)
    calm = until(past, since)
    age = since - (history.first_step or 0)
    if not policy and age < patience / 2:
        margin *= _WARM_UP
    elif not policy:  # a loss that was falling should have gone on falling, so less height means as much
        margin -= min(0.6 * margin, max(0.0, decline - 2 * sigma))
    evidence = len(after(points, now.step - patience, 3))
    margin = max(margin, negligible, settings.sigmas * sigma * max(0.6, 2 / math.sqrt(evidence)))
    shown = max(now.loss - base, 2 * (min(now.loss, median_loss(points[-5:])) - base))
    if shown <= margin or shown <= (margin := max(margin, 0.35 * settings.sigmas * rebound(calm))):
        return None
    loud = unusual_norm(calm)
    return Rise(since, base, margin, loud if math.isfinite(loud) else None, age)


def _baseline(past: Sequence[LossPoint], patience: int) -> tuple[float, float]:
    """The lowest recent level, since a slow climb drags the latest along, and the decline that led to it."""
    full = past[min(4, len(past) - 1) :]  # the first levels rest on too few points
    lowest = min(after(full, past[-1].step - HORIZON * patience, 5), key=lambda point: point.level)
    before = until(past, lowest.step)
    earlier = after(before, lowest.step - patience - 1, 3)[0]
    decline = max(0.0, earlier.level - lowest.level)
    # A median lags a falling curve, so the latest points count as far as the trend explains them.
    latest = median_loss(after(before, lowest.step - patience / 8))
    return min(lowest.level, max(latest, lowest.level - decline)), decline

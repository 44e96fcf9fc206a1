"""All that the guard remembers, and its stored form."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any, TypeVar

from campaign.base.disk import from_stored
from campaign.guard.acceptance import RolledBackRise
from campaign.guard.baseline import FormerLevel
from campaign.guard.collapse import Collapse
from campaign.guard.history import LossHistory, LossPoint
from campaign.guard.loss_kind import LossKind
from campaign.guard.overflow import Overflows, Streak
from campaign.guard.reward import RewardHistory
from campaign.guard.rise import Rise
from campaign.guard.trend import Stretch, Trend

log = logging.getLogger(__name__)

T = TypeVar("T")

_VERSION = 1
_STORED_AS = {"kind": "character", "former_level": "ledge", "rolled_back_to": "fallen_to"}


@dataclass(frozen=True)
class StepValues:
    """One step's finite values. A flag is None where the log gave no such value."""

    step: int
    loss: float | None
    norm: float | None
    bad_loss: bool | None
    bad_norm: bool | None


@dataclass
class GuardMemory:
    """The state of one `LossGuard`."""

    history: LossHistory = field(default_factory=LossHistory)
    trend: Trend = field(default_factory=Trend)
    kind: LossKind = field(default_factory=LossKind)
    overflows: Overflows = field(default_factory=Overflows)
    former_level: FormerLevel | None = None
    rise: Rise | None = None
    collapse: Collapse | None = None
    rewards: RewardHistory = field(default_factory=RewardHistory)
    last_rolled_back: RolledBackRise | None = None  # outlives the rewind that follows it
    accepted_from: float | None = None  # the loss before the rises that were accepted, until it falls again

    newest: int | None = None  # the highest step seen
    judged: int | None = None  # the highest step judged
    lines: int = 0  # that have printed it
    expected: int = 0  # lines that the step before it had
    held: StepValues | None = None  # the newest step, while more of its lines may come
    behind: list[int] = field(default_factory=list)  # steps below `newest`, seen in a row
    ridden: int | None = None  # the step of the last ride verdict
    rolled_back_to: int | None = None  # where the rollback verdict went to

    @property
    def floor(self) -> float:
        return self.former_level.loss if self.former_level else -math.inf

    def rewind(self, step: int) -> None:
        self.trend.rewind(step)
        self.history.rewind(step, self.trend.as_points())
        self.overflows.rewind(step)
        self.rewards.rewind(step)
        if self.last_rolled_back and self.rolled_back_to is not None:
            self.last_rolled_back = replace(self.last_rolled_back, resumed_from=step)
        points = self.history.points
        if self.rise and (not points or points[-1].step <= self.rise.since):
            self.rise = None
        if self.collapse and step < self.collapse.first:
            self.collapse = None
        if self.former_level and step < self.former_level.step:
            self.former_level = None
        if self.ridden is not None and self.ridden > step:
            self.ridden = None
        self.newest, self.lines, self.judged = None, 0, step
        self.held, self.behind, self.rolled_back_to = None, [], None

    def move_baseline(self, patience: int) -> None:
        """Take the present level of the loss for its normal one."""
        recent = self.history.points[-1].step - patience / 2
        self.history.start_anew(max(recent, self.rise.since) if self.rise else recent)
        self.trend = Trend()
        self.rise = self.former_level = self.last_rolled_back = self.rolled_back_to = None

    def to_json(self) -> dict[str, Any]:
        fields = {_STORED_AS.get(name, name): value for name, value in _rounded(self).items()}
        return {"version": _VERSION, **fields}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "GuardMemory":
        try:
            fields = dict(stored or {})
            for name, key in _STORED_AS.items():
                fields[name] = fields.pop(key)
            if fields.pop("version") != _VERSION:
                return cls()
            history, trend, overflows = fields["history"], fields["trend"], fields["overflows"]
            streaks = {name: _optional(Streak, overflows[name]) for name in ("loss", "norm", "spell")}
            points = [LossPoint(*point) for point in history["points"]]
            stretches = [Stretch(*stretch) for stretch in trend["stretches"]]
            best = trend["best"] and Stretch(*trend["best"])
            fields.update(
                history=from_stored(LossHistory, history, points=points),
                trend=from_stored(Trend, trend, stretches=stretches, best=best),
                kind=from_stored(LossKind, fields["kind"]),
                rewards=from_stored(RewardHistory, fields.get("rewards", {})),
                last_rolled_back=_optional(RolledBackRise, fields.get("last_rolled_back")),
                overflows=from_stored(Overflows, overflows, **streaks),
                former_level=_optional(FormerLevel, fields["former_level"]),
                rise=_optional(Rise, fields["rise"]),
                collapse=_optional(Collapse, fields["collapse"]),
                held=_optional(StepValues, fields["held"]),
            )
            memory = from_stored(cls, fields)
            _check_numbers(asdict(memory))
            return memory
        except (KeyError, TypeError, ValueError) as error:
            log.debug(f"The guard starts afresh, as its stored memory cannot be read: {error!r}")
            return cls()


def _optional(kind: type[T], stored: Mapping[str, Any] | None) -> T | None:
    return from_stored(kind, stored) if stored else None


def _rounded(value: Any) -> Any:
    """As plain data. Every relaunch waits for this, so it avoids the deep copies of `asdict`."""
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, (list, tuple)):
        return [_rounded(item) for item in value]
    if is_dataclass(value):
        return {name: _rounded(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


def _check_numbers(value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif value is not None and not math.isfinite(value):
        raise ValueError(value)

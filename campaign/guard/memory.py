"""All that the guard remembers, and its stored form."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from campaign.guard.baseline import Ledge
from campaign.guard.character import Character
from campaign.guard.collapse import Collapse
from campaign.guard.history import History, Point
from campaign.guard.overflow import Overflows, Streak
from campaign.guard.rise import Rise
from campaign.guard.trend import Stretch, Trend

_VERSION = 1


@dataclass(frozen=True)
class Sample:
    """One step's finite values. A flag is None where the log gave no such value."""

    step: int
    loss: float | None
    norm: float | None
    bad_loss: bool | None
    bad_norm: bool | None


@dataclass
class Memory:
    history: History = field(default_factory=History)
    trend: Trend = field(default_factory=Trend)
    character: Character = field(default_factory=Character)
    overflows: Overflows = field(default_factory=Overflows)
    ledge: Ledge | None = None
    rise: Rise | None = None
    collapse: Collapse | None = None

    newest: int | None = None  # the highest step seen
    judged: int | None = None  # the highest step judged
    lines: int = 0  # that have printed it
    expected: int = 0  # lines that the step before it had
    held: Sample | None = None  # the newest step, while more of its lines may come
    behind: list[int] = field(default_factory=list)  # steps below `newest`, seen in a row
    ridden: int | None = None  # the step of the last ride verdict
    fallen_to: int | None = None  # where the rollback verdict went to

    @property
    def floor(self) -> float:
        return self.ledge.loss if self.ledge else -math.inf

    def rewind(self, step: int) -> None:
        self.trend.rewind(step)
        self.history.rewind(step, self.trend.as_points())
        self.overflows.rewind(step)
        points = self.history.points
        if self.rise and (not points or points[-1].step <= self.rise.since):
            self.rise = None
        if self.collapse and step < self.collapse.first:
            self.collapse = None
        if self.ledge and step < self.ledge.step:
            self.ledge = None
        if self.ridden is not None and self.ridden > step:
            self.ridden = None
        self.newest, self.lines, self.judged = None, 0, step
        self.held, self.behind, self.fallen_to = None, [], None

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **_rounded(asdict(self))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "Memory":
        try:
            fields = dict(stored or {})
            if fields.pop("version") != _VERSION:
                return cls()
            _check_numbers(fields)
            history, trend, overflows = fields["history"], fields["trend"], fields["overflows"]
            streaks = {
                name: overflows[name] and Streak(**overflows[name]) for name in ("loss", "norm", "spell")
            }
            stretches = [Stretch(*stretch) for stretch in trend["stretches"]]
            best = trend["best"] and Stretch(*trend["best"])
            fields.update(
                history=History(**history | {"points": [Point(*point) for point in history["points"]]}),
                trend=Trend(**trend | {"stretches": stretches, "best": best}),
                character=Character(**fields["character"]),
                overflows=Overflows(**overflows | streaks),
                ledge=fields["ledge"] and Ledge(**fields["ledge"]),
                rise=fields["rise"] and Rise(**fields["rise"]),
                collapse=fields["collapse"] and Collapse(**fields["collapse"]),
                held=fields["held"] and Sample(**fields["held"]),
            )
            return cls(**fields)
        except (KeyError, TypeError, ValueError):
            return cls()


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _check_numbers(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif value is not None and not math.isfinite(value):
        raise ValueError(value)

"""Scales, ticks and incident marks, which the timeline and the charts share. Places are in percent."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base.disk import Record
from campaign.report.page import words

MOST_TICKS = 6
LARGEST = 1e300  # so that differences stay finite

_DAY = 86400
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_TIME_LAYOUTS = ((60, "%H:%M:%S"), (21600, "%H:%M"), (_DAY, "%a %H:%M"), (math.inf, "%b %d"))
_STEP_UNITS = ((1e5, 1e6, "M"), (1e3, 1e3, "k"), (0, 1, ""))  # from so many steps between ticks


class Tick(NamedTuple):
    place: float
    label: str


class Pin(NamedTuple):
    """A marker for one or more incidents."""

    kind: str
    place: float
    incidents: int
    title: str


@dataclass(frozen=True)
class Scale:
    """Maps values to positions along one axis, and picks round values for its ticks."""

    low: float
    high: float
    logarithmic: bool = False

    def place(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        low, high, value = (math.log10(x) if self.logarithmic else x for x in (self.low, self.high, value))
        return round(100 * (value - low) / (high - low), 2) if high > low else 50

    def ticks(self, whole: bool = False) -> list[Tick]:
        if self.logarithmic:
            first, last = math.floor(math.log10(self.low)), math.floor(math.log10(self.high))
            powers = range(first, last + 1, (last - first) // MOST_TICKS + 1)
            values = [m * 10.0**power for power in powers for m in ((1, 3) if len(powers) < 5 else (1,))]
            return [Tick(self.place(v), f"{v:g}") for v in values if self.low <= v <= self.high]
        rough = max((self.high - self.low) / MOST_TICKS, 1 if whole else 1e-300)
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(m * decade for m in (1, 2, 5, 10, 20) if m * decade >= rough)
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [Tick(self.place(v), _steps(v, step) if whole else f"{v:.6g}") for v in values]

    def time_ticks(self) -> list[Tick]:
        rough = (self.high - self.low) / MOST_TICKS
        step = next((step for step in _TIME_STEPS if step >= rough), math.ceil(rough / _DAY) * _DAY)
        layout = next(layout for below, layout in _TIME_LAYOUTS if step < below)
        zone = time.localtime(self.low).tm_gmtoff
        numbers = range(math.ceil((self.low + zone) / step), math.floor((self.high + zone) / step) + 1)
        return [Tick(self.place(n * step - zone), words.clock(n * step - zone, layout)) for n in numbers]


def _steps(value: float, step: float) -> str:
    unit, suffix = next((unit, suffix) for least, unit, suffix in _STEP_UNITS if step >= least)
    return f"{value / unit:,.10g}{suffix}" if value else "0"


def pins(incidents: Iterable[tuple[float, Record]]) -> list[Pin]:
    """Incidents of one kind that would be drawn on top of each other share a pin."""
    groups: defaultdict[tuple[str, int], list[tuple[float, Record]]] = defaultdict(list)
    for place, incident in incidents:
        groups[incident["kind"], round(place)].append((place, incident))
    return [
        Pin(kind, group[0][0], len(group), "\n".join(_title(incident) for _, incident in group[-5:]))
        for (kind, _), group in groups.items()
    ]


def _title(incident: Record) -> str:
    step = "" if incident["step"] is None else f" at step {incident['step']:,}"
    back = "" if incident.get("to_step") is None else f", trusted to step {incident['to_step']:,}"
    return words.shorten(f"{incident['kind'].capitalize()}{step}{back}: {incident['reason']}", 300)

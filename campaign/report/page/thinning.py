"""Loss curves cut down to what a screen can show, with every spike and NaN still in them."""

import math
from collections.abc import Iterator, Mapping, Sequence

from campaign.base.disk import Record
from campaign.journal.curves import Point

COLUMNS = 500

Reading = tuple[int, float]


def thin_curves(curves: Mapping[int, Sequence[Point]], starts: Mapping[int, int]) -> dict[int, Record]:
    """By attempt: the lowest and highest loss of each column, and a step for each column with a NaN."""
    readings = {number: list(_readings(points, starts[number])) for number, points in curves.items()}
    steps = [step for curve in readings.values() for step, _ in curve]
    first = min(steps, default=0)
    width = (max(steps, default=0) - first) // COLUMNS + 1
    return {number: _thin(curve, first, width) for number, curve in readings.items()}


def _readings(points: Sequence[Point], start: int) -> Iterator[Reading]:
    """A loss without a step goes with the last step logged; if none ever is, the lines are counted."""
    step, stride = start, 1 if all(point.step is None for point in points) else 0
    for point in points:
        step = step + stride if point.step is None else point.step
        if point.loss is not None:
            yield step, point.loss


def _thin(curve: Sequence[Reading], first: int, width: int) -> Record:
    lowest: dict[int, Reading] = {}
    highest: dict[int, Reading] = {}
    broken: dict[int, int] = {}
    ends: list[Reading] = []
    for reading in curve:
        step, loss = reading
        column = (step - first) // width
        if not math.isfinite(loss):
            broken.setdefault(column, step)
            continue
        ends = [*ends[:1], reading]  # the first and the last
        if column not in lowest or loss < lowest[column][1]:
            lowest[column] = reading
        if column not in highest or loss > highest[column][1]:
            highest[column] = reading
    points = sorted({*ends, *lowest.values(), *highest.values()})
    return {"logged": len(curve), "points": points, "not_finite": sorted(broken.values())}

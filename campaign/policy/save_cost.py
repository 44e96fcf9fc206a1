"""What a save costs a trainer that does not say."""

import bisect
import itertools
import statistics
from collections.abc import Collection, Sequence

from campaign.journal.curves import Point


def infer_save_cost(points: Sequence[Point], saved_steps: Collection[int]) -> float | None:
    """How much longer the log paused where a checkpoint was written than its steps took elsewhere."""
    firsts = {point.step: point.time for point in reversed(points) if point.step is not None}
    saved = sorted(saved_steps)
    plain, saving = [], []
    for (step, began), (later, ended) in itertools.pairwise(sorted(firsts.items())):
        # A save comes before or after its step's line, so either gap beside it may hold it.
        nearby = saved[bisect.bisect_left(saved, step) : bisect.bisect_right(saved, later)]
        if nearby:
            saving.append((nearby[0], later - step, ended - began))
        else:
            plain.append((ended - began) / (later - step))
    if not plain or not saving:
        return None
    pace, costs = statistics.median(plain), dict[int, float]()
    for step, count, seconds in saving:
        costs[step] = max(costs.get(step, 0), seconds - count * pace)
    return statistics.median(costs.values())

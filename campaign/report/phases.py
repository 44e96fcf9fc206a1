"""What an attempt was doing at each moment, told from the times of its steps and checkpoints."""

import bisect
import itertools
import math
import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from campaign.report.step_times import StepTime, StepTimes

Part = Literal["useful", "redone", "starting", "hung", "saving", "spare"]
Phases = Iterator[tuple[float, Part]]  # when each ends, and what it was

NEIGHBOURS = 10  # gaps on either side that tell the pace at a place
RISING_SHARE = 0.9  # of a log's steps have to count up for it to be believed
OVERDUE = 3  # times the longest gap so far, after which a running attempt is taken to hang


@dataclass(frozen=True)
class AttemptTimes:
    """When an attempt ran, logged steps and saved. One that `left` ended cleanly with more to do."""

    number: int
    started: float
    ended: float  # or when it was last seen
    nodes: int
    ending: Literal["finished", "left", "failed", "running"]
    generation: int = 1
    resumed_from: int | None = None
    logged: Sequence[StepTime] = ()
    committed: Sequence[StepTime] = ()  # its checkpoints
    save_stall: float = 0  # as the trainer reported it
    expects_steps: bool = False
    resumable: int | None = None  # the newest checkpoint that its generation trusts today


class Pace(NamedTuple):
    """An attempt's usual timing."""

    pace: float  # seconds a step
    stride: float  # steps between two points
    startup: float  # seconds before the first step


def phases_of_generation(attempts: Iterable[AttemptTimes]) -> list["AttemptPhases"]:
    """The phases of one generation's attempts, oldest first.

    An attempt that is too short to show its own timing is given the median of the others'.
    """
    timelines = [AttemptPhases(attempt) for attempt in attempts]
    shown = [timeline.timing for timeline in timelines if timeline.timing]
    usual = Pace(*map(statistics.median, zip(*shown, strict=True))) if shown else None
    expects_steps = any(timeline.attempt.logged or timeline.attempt.expects_steps for timeline in timelines)
    for timeline in timelines:
        timeline.timing, timeline.expects_steps = timeline.timing or usual, expects_steps
    last = timelines[-1]
    goes_on = last.attempt.ending in ("finished", "running")
    by_itself = last.base if last.attempt.resumed_from is None else 0
    kept = math.inf if goes_on else last.attempt.resumable or by_itself
    for timeline in reversed(timelines):
        timeline.kept = kept
        if timeline.points or timeline.attempt.resumed_from is not None:
            kept = min(kept, timeline.base)
    return timelines


def _rising(points: Iterable[tuple[float, float]], attempt: AttemptTimes) -> StepTimes:
    """Each new highest step, at a time inside the attempt, even if the clock was set back meanwhile."""
    rising, latest, highest = StepTimes(), attempt.started, -math.inf
    for time, step in points:
        if step > highest:
            highest = step
            if time > latest:
                latest = time if time < attempt.ended else max(latest, attempt.ended)
            rising.times.append(latest)
            rising.steps.append(step)
    return rising


def _is_rising(points: StepTimes, attempt: AttemptTimes) -> bool:
    """Whether `_rising` would change nothing, as for most logs. This is far quicker, and makes no copy."""
    times, steps = points.times, points.steps
    return (
        attempt.started <= times[0]
        and times[-1] <= attempt.ended
        and all(map(operator.lt, steps, itertools.islice(steps, 1, None)))
        and all(map(operator.le, times, itertools.islice(times, 1, None)))
    )


def _plausible(steps: Iterable[float], base: float) -> Iterator[bool]:
    """For each step, whether it may be one of a count that has not started over."""
    highest = -math.inf
    for step in steps:
        if step > highest:
            highest = step
        yield step >= base and 2 * step >= highest


def _gaps(numbers: Sequence[float]) -> Iterator[float]:
    return map(operator.sub, itertools.islice(numbers, 1, None), numbers)


def _median(counts: Counter[float]) -> float:
    values = sorted(counts)
    ranks = list(itertools.accumulate(counts[value] for value in values))
    low, high = (values[bisect.bisect(ranks, rank // 2)] for rank in (ranks[-1] - 1, ranks[-1]))
    return (low + high) / 2


def _step_points(attempt: AttemptTimes) -> StepTimes:
    """The logged steps. Checkpoints stand in if there are none, or if they do not count up, as by epoch."""
    base = attempt.resumed_from or 0
    logged = attempt.logged if isinstance(attempt.logged, StepTimes) else StepTimes(attempt.logged)
    if not logged:
        return _rising(attempt.committed, attempt)
    if len(logged) > 1 and logged.steps[0] >= base and _is_rising(logged, attempt):
        return logged
    plausible = bytes(_plausible(logged.steps, base))
    top = max((point.step for point in attempt.committed), default=base)
    if sum(plausible) >= max(1, min(RISING_SHARE * len(logged), len(logged) - 1)):
        rising = _rising(itertools.compress(zip(logged.times, logged.steps, strict=True), plausible), attempt)
        if len(rising) > 1 or top <= rising[0].step:
            return rising
    logged_after_saves = all(point.time < logged[-1].time for point in attempt.committed)
    after = [StepTime(logged[-1].time, top + 1)] if logged_after_saves else []
    return _rising([StepTime(logged[0].time, base), *attempt.committed, *after], attempt)


class AttemptPhases:
    """Splits one attempt's time into starting, useful, redone, saving and hung.

    `points` are the times at which it reached known steps, and gap `i` is the time up to point `i`. `kept` is
    the step above which its work was lost.
    """

    def __init__(self, attempt: AttemptTimes) -> None:
        self.attempt = attempt
        self.points = _step_points(attempt)
        self.kept = math.inf
        self.expects_steps = False
        self.timing: Pace | None = None
        if len(self.points) > 1:
            stride = _median(Counter(_gaps(self.points.steps)))
            pace = self._pace_near(1) or 0
            self.timing = Pace(pace, stride, 0)
            self.timing = Pace(pace, stride, self._first_step_begins() - attempt.started)

    @property
    def base(self) -> float:
        """The step that it started from. A trainer may resume from checkpoints that we do not see."""
        if self.attempt.resumed_from is not None:
            return self.attempt.resumed_from
        if self.points and self.timing and self.points[0].step > 2 * self.timing.stride:
            return self.points[0].step - self.timing.stride
        return 0

    def _pace_near(self, gap: int, without: Collection[int] = ()) -> float | None:
        times, steps = self.points.times, self.points.steps
        paces = [
            (times[near] - times[near - 1]) / (steps[near] - steps[near - 1])
            for near in range(max(1, gap - NEIGHBOURS), min(len(steps), gap + NEIGHBOURS + 1))
            if near not in without
        ]
        return statistics.median_low(paces) if paces else None

    def _first_step_begins(self) -> float:
        first, started = self.points[0], self.attempt.started
        if self.timing:
            return max(started, first.time - (first.step - self.base) * self.timing.pace)
        return first.time if self.attempt.logged and first.step <= self.base + 1 else started

    def _stalls(self) -> dict[int, float]:
        """Seconds of saving by gap: as the trainer told them, or else by how much the gap was too long."""
        attempt, points = self.attempt, self.points
        stalls: defaultdict[int, float] = defaultdict(float)
        afters = [bisect.bisect(points.steps, save.step) for save in attempt.committed]
        if attempt.save_stall:
            for gap in afters:
                stalls[gap] += attempt.save_stall / len(afters)
            return stalls
        # A step that is saved may be logged before the save or after it.
        choices = [
            (gap, gap - 1) if gap and points[gap - 1].step == save.step else (gap,)
            for gap, save in zip(afters, attempt.committed, strict=True)
        ]
        suspect = {gap for gaps in choices for gap in gaps}
        for gaps in choices:
            excess, gap = max((self._excess(gap, suspect), gap) for gap in gaps)
            stalls[gap] = excess
        return stalls

    def _excess(self, gap: int, suspect: Collection[int]) -> float:
        if not 0 < gap < len(self.points) or (pace := self._pace_near(gap, suspect)) is None:
            return 0
        old, new = self.points[gap - 1 : gap + 1]
        return max(0, new.time - old.time - (new.step - old.step) * pace)

    def phases(self) -> Phases:
        attempt = self.attempt
        if not self.points:
            yield from self._without_steps()
            return
        stalls, old = self._stalls(), StepTime(self._first_step_begins(), self.base)
        yield old.time, "starting"
        first_lost = bisect.bisect(self.points.steps, self.kept)
        boundaries = {end for gap in (*stalls, first_lost, len(self.points)) for end in (gap - 1, gap)}
        for gap in sorted(boundary for boundary in boundaries if 0 <= boundary < len(self.points)):
            new = self.points[gap]
            if stall := stalls.get(gap):
                old = StepTime(min(new.time, old.time + stall), old.step)
                yield old.time, "saving"
            yield from self._training(old, new)
            old = new
        saved = max((save.step for save in attempt.committed), default=-1)
        yield from self._tail(old, saved)

    def _training(self, old: StepTime, new: StepTime) -> Phases:
        if old.step < self.kept:
            lost = (new.step - self.kept) / (new.step - old.step) if new.step > self.kept else 0
            yield new.time - lost * (new.time - old.time), "useful"
        yield new.time, "redone"

    def _without_steps(self) -> Phases:
        attempt = self.attempt
        if self.timing:
            begins = attempt.started + self.timing.startup
            yield begins, "starting"
            yield from self._tail(StepTime(begins, self.base), -1)
        elif attempt.ending == "finished":
            yield attempt.ended, "useful"
        elif self.expects_steps:
            yield attempt.ended, "starting"
        else:
            yield attempt.ended, "useful" if attempt.ending == "running" else "redone"

    def _tail(self, last: StepTime, saved: float) -> Phases:
        """From the last point to the end. `saved` is the step of the last checkpoint."""
        attempt, orderly = self.attempt, self.attempt.ending in ("finished", "left")
        if not self.timing:
            closing = orderly and saved >= last.step and attempt.logged
            if closing:
                yield attempt.ended, "saving"
            else:
                yield attempt.ended, "useful" if last.step < self.kept else "redone"
            return
        pace, stride = self._pace_near(len(self.points)) or self.timing.pace, self.timing.stride
        left = attempt.ended - last.time
        if attempt.ending == "running":
            gaps = _gaps(self.points.times)
            unseen = left if left <= OVERDUE * max(stride * pace, max(gaps, default=0)) else stride * pace / 2
        elif orderly and saved >= last.step and (attempt.logged or attempt.ending == "left"):
            unseen = 0
        elif attempt.ending == "finished":
            unseen = (stride - 1) * pace if attempt.logged else left
        else:  # it stopped somewhere before its next point
            unseen = left if left <= stride * pace else stride * pace / 2
        steps = max(saved - last.step, unseen / pace if pace else 0)
        yield from self._training(last, StepTime(last.time + max(unseen, steps * pace), last.step + steps))
        yield attempt.ended, "saving" if orderly else "hung"

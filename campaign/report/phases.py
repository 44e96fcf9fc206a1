"""What an attempt was doing at each moment, told from the times of its steps and checkpoints."""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Part = Literal["useful", "redone", "starting", "hung", "saving", "spare"]
Phases = Iterator[tuple[float, Part]]  # when each ends, and what it was

NEIGHBOURS = 10  # gaps on either side that tell the pace at a place
MOSTLY = 0.9  # of a log's steps have to count up for it to be believed
OVERDUE = 3  # times the longest gap so far, after which a running attempt is taken to hang


class StepTime(NamedTuple):
    """The trainer had done `step` steps at `time`."""

    time: float
    step: float


@dataclass(frozen=True)
class AttemptTimes:
    """An attempt. One that `left` did so in good order, with more to do."""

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
    pace: float  # seconds a step
    stride: float  # steps between two marks
    startup: float  # seconds before the first step


def follow(launches: Iterable[AttemptTimes]) -> list["AttemptPhases"]:
    """One generation's attempts, oldest first. Each borrows from the others what it is too short to show."""
    courses = [AttemptPhases(launch) for launch in launches]
    shown = [course.habits for course in courses if course.habits]
    usual = Pace(*map(statistics.median, zip(*shown, strict=True))) if shown else None
    expects_steps = any(course.launch.logged or course.launch.expects_steps for course in courses)
    for course in courses:
        course.habits, course.expects_steps = course.habits or usual, expects_steps
    last = courses[-1]
    goes_on = last.launch.ending in ("finished", "running")
    by_itself = last.base if last.launch.resumed_from is None else 0
    kept = math.inf if goes_on else last.launch.resumable or by_itself
    for course in reversed(courses):
        course.kept = kept
        if course.marks or course.launch.resumed_from is not None:
            kept = min(kept, course.base)
    return courses


def _rising(marks: Iterable[StepTime], launch: AttemptTimes) -> list[StepTime]:
    """Each new highest step, at a time inside the attempt, even if the clock was set back meanwhile."""
    rising: list[StepTime] = []
    latest, highest = launch.started, -math.inf
    for mark in marks:
        if mark.step > highest:
            latest, highest = max(latest, min(mark.time, launch.ended)), mark.step
            rising.append(mark if mark.time == latest else StepTime(latest, highest))
    return rising


def _marks(launch: AttemptTimes) -> list[StepTime]:
    """The logged steps. Checkpoints stand in if there are none, or if they do not count up, as by epoch."""
    base, logged = launch.resumed_from or 0, launch.logged
    if not logged:
        return _rising(launch.committed, launch)
    highs = itertools.accumulate((mark.step for mark in logged), max)
    sound = [mark for mark, high in zip(logged, highs, strict=True) if mark.step >= max(base, high / 2)]
    top = max((mark.step for mark in launch.committed), default=base)
    if len(sound) >= max(1, min(MOSTLY * len(logged), len(logged) - 1)):
        rising = _rising(sound, launch)
        if len(rising) > 1 or top <= rising[0].step:
            return rising
    after = [StepTime(logged[-1].time, top + 1)] * all(
        mark.time < logged[-1].time for mark in launch.committed
    )
    return _rising([StepTime(logged[0].time, base), *launch.committed, *after], launch)


class AttemptPhases:
    """`kept` is the step above which the attempt's work was lost. Gap `i` ends at mark `i`."""

    def __init__(self, launch: AttemptTimes) -> None:
        self.launch = launch
        self.marks = _marks(launch)
        self.kept = math.inf
        self.expects_steps = False
        self.habits: Pace | None = None
        if len(self.marks) > 1:
            stride = statistics.median(new.step - old.step for old, new in itertools.pairwise(self.marks))
            pace = self._pace_near(1) or 0
            self.habits = Pace(pace, stride, 0)
            self.habits = Pace(pace, stride, self._first_step_begins() - launch.started)

    @property
    def base(self) -> float:
        """The step that it started from. A trainer may resume from checkpoints that we do not see."""
        if self.launch.resumed_from is not None:
            return self.launch.resumed_from
        if self.marks and self.habits and self.marks[0].step > 2 * self.habits.stride:
            return self.marks[0].step - self.habits.stride
        return 0

    def _pace_near(self, gap: int, without: Collection[int] = ()) -> float | None:
        marks = self.marks
        paces = [
            (marks[near].time - marks[near - 1].time) / (marks[near].step - marks[near - 1].step)
            for near in range(max(1, gap - NEIGHBOURS), min(len(marks), gap + NEIGHBOURS + 1))
            if near not in without
        ]
        return statistics.median_low(paces) if paces else None

    def _first_step_begins(self) -> float:
        first, started = self.marks[0], self.launch.started
        if self.habits:
            return max(started, first.time - (first.step - self.base) * self.habits.pace)
        return first.time if self.launch.logged and first.step <= self.base + 1 else started

    def _stalls(self) -> dict[int, float]:
        """Seconds of saving by gap: as the trainer told them, or else by how much the gap was too long."""
        launch, marks = self.launch, self.marks
        stalls: defaultdict[int, float] = defaultdict(float)
        afters = [bisect.bisect(marks, save.step, key=lambda mark: mark.step) for save in launch.committed]
        if launch.save_stall:
            for gap in afters:
                stalls[gap] += launch.save_stall / len(afters)
            return stalls
        # A step that is saved may be logged before the save or after it.
        choices = [
            (gap, gap - 1) if gap and marks[gap - 1].step == save.step else (gap,)
            for gap, save in zip(afters, launch.committed, strict=True)
        ]
        suspect = {gap for gaps in choices for gap in gaps}
        for gaps in choices:
            excess, gap = max((self._excess(gap, suspect), gap) for gap in gaps)
            stalls[gap] = excess
        return stalls

    def _excess(self, gap: int, suspect: Collection[int]) -> float:
        if not 0 < gap < len(self.marks) or (pace := self._pace_near(gap, suspect)) is None:
            return 0
        old, new = self.marks[gap - 1 : gap + 1]
        return max(0, new.time - old.time - (new.step - old.step) * pace)

    def phases(self) -> Phases:
        launch = self.launch
        if not self.marks:
            yield from self._without_marks()
            return
        stalls, old = self._stalls(), StepTime(self._first_step_begins(), self.base)
        yield old.time, "starting"
        first_lost = bisect.bisect(self.marks, self.kept, key=lambda mark: mark.step)
        turns = {end for gap in (*stalls, first_lost, len(self.marks)) for end in (gap - 1, gap)}
        for gap in sorted(turn for turn in turns if 0 <= turn < len(self.marks)):
            new = self.marks[gap]
            if stall := stalls.get(gap):
                old = StepTime(min(new.time, old.time + stall), old.step)
                yield old.time, "saving"
            yield from self._training(old, new)
            old = new
        saved = max((save.step for save in launch.committed), default=-1)
        yield from self._tail(old, saved)

    def _training(self, old: StepTime, new: StepTime) -> Phases:
        if old.step < self.kept:
            lost = (new.step - self.kept) / (new.step - old.step) if new.step > self.kept else 0
            yield new.time - lost * (new.time - old.time), "useful"
        yield new.time, "redone"

    def _without_marks(self) -> Phases:
        launch = self.launch
        if self.habits:
            begins = launch.started + self.habits.startup
            yield begins, "starting"
            yield from self._tail(StepTime(begins, self.base), -1)
        elif launch.ending == "finished":
            yield launch.ended, "useful"
        elif self.expects_steps:
            yield launch.ended, "starting"
        else:
            yield launch.ended, "useful" if launch.ending == "running" else "redone"

    def _tail(self, last: StepTime, saved: float) -> Phases:
        """From the last mark to the end. `saved` is the step of the last checkpoint."""
        launch, orderly = self.launch, self.launch.ending in ("finished", "left")
        if not self.habits:
            closing = orderly and saved >= last.step and launch.logged
            yield launch.ended, "saving" if closing else "useful" if last.step < self.kept else "redone"
            return
        pace, stride = self._pace_near(len(self.marks)) or self.habits.pace, self.habits.stride
        left = launch.ended - last.time
        if launch.ending == "running":
            gaps = (new.time - old.time for old, new in itertools.pairwise(self.marks))
            unseen = left if left <= OVERDUE * max(stride * pace, max(gaps, default=0)) else stride * pace / 2
        elif orderly and saved >= last.step and (launch.logged or launch.ending == "left"):
            unseen = 0
        elif launch.ending == "finished":
            unseen = (stride - 1) * pace if launch.logged else left
        else:  # it stopped somewhere before its next mark
            unseen = left if left <= stride * pace else stride * pace / 2
        steps = max(saved - last.step, unseen / pace if pace else 0)
        yield from self._training(last, StepTime(last.time + max(unseen, steps * pace), last.step + steps))
        yield launch.ended, "saving" if orderly else "hung"

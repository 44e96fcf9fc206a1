"""Has an attempt stopped making progress? Times are seconds since its launch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from campaign.base.durations import format_duration
from campaign.policy.culprits import RankState
from campaign.spec.stage import Watchdog as Limits

PATIENCE = 1800  # for start-up, for idle output, and for a step that is visibly at work
SHORTEST_LEARNED = 60
MARGIN = 3  # times the longest pause seen so far
SETUP_COLLECTIVES = 8  # wrapping a model in DDP takes fewer than this for each rank

_PHASE_FUNCTIONS = {
    "save": re.compile(r" in (\w*_)?save(_\w*)?$"),
    "evaluation": re.compile(r" in (\w*_)?(evaluat(e|ion)|validat(e|ion)|run_eval)(_\w*)?$"),
    "compile": re.compile(r" in (\w*_)?compile(_\w*)?$"),
}


@dataclass
class Watchdog:
    limits: Limits
    longest_pause: float = 0  # carried over from earlier attempts
    expects_steps: bool = False  # earlier attempts logged steps, so collectives alone are still start-up

    def __post_init__(self) -> None:
        self._progress_at = self._output_at = 0.0
        self._step: int | None = None
        self._steps = self._bursts = self._collectives = self._per_rank = 0
        self._phases_done: set[str] = set()
        self._phases_now: set[str] = set()

    def saw_output(self, now: float) -> None:
        self._output_at = now

    def saw_step(self, now: float, step: int | None) -> None:
        """A loss without a step number counts, a repeated step does not."""
        if step is None or step != self._step:
            self._advance(now, learn=self._steps > 0)
            self._steps += 1
            self._step = step
            self._phases_done |= self._phases_now
            self._phases_now = set()

    def saw_collectives(self, now: float, total: int, ranks: int) -> None:
        if total > self._collectives:
            self._advance(now, learn=self._training)
            self._bursts += 1
            self._per_rank = total // max(1, ranks)
        self._collectives = total

    def saw_checkpoint(self, now: float) -> None:
        self._advance(now, learn=self._training)
        self._phases_done.add("save")

    def saw_phase(self, phase: str) -> None:
        """A save, an evaluation or a compile is under way."""
        self._phases_now.add(phase)

    def _advance(self, now: float, learn: bool) -> None:
        if learn:
            self.longest_pause = max(self.longest_pause, now - self._progress_at)
        self._progress_at = now

    @property
    def _training(self) -> bool:
        if self._steps >= (1 if self.limits.step is not None else 2):
            return True
        return self._per_rank >= SETUP_COLLECTIVES and bool(self._steps or not self.expects_steps)

    @property
    def _idle_limit(self) -> float:
        return PATIENCE if self.limits.idle is None else self.limits.idle

    def _limit(self) -> tuple[float, float, str]:
        """The limit in force, the time it runs from, and what has been missing since."""
        if self._training:
            learned = max(SHORTEST_LEARNED, MARGIN * self.longest_pause)
            return learned if self.limits.step is None else self.limits.step, self._progress_at, "no progress"
        if self.limits.startup is not None:
            return self.limits.startup, self._progress_at if self._steps else 0, "no first step"
        if self.limits.idle is None and (self._steps or self._bursts or self.expects_steps):
            return PATIENCE, self._progress_at, "no first step"
        return self._idle_limit, max(self._output_at, self._progress_at), "no output"

    def seconds_left(self, now: float) -> float:
        """Until the ranks have to be looked at."""
        limit, since, _ = self._limit()
        return since + limit - now if limit else float("inf")

    def verdict(self, now: float, ranks: Sequence[RankState] | None) -> str | None:
        """Why the attempt is hung, if it is. `ranks` is None where heartbeats cannot show them all."""
        if self.seconds_left(now) > 0:
            return None
        _, since, missing = self._limit()
        if self._training and self.limits.step is None:
            if now - since < PATIENCE and (ranks is None or self._at_work(ranks)):
                return None
        elif missing == "no first step" and self.limits.startup is None:
            working = ranks is None or any(rank.busy and not rank.waiting for rank in ranks)
            if working and now - self._output_at < PATIENCE:
                return None
        return f"There was {missing} for {format_duration(round(now - since))}"

    def _at_work(self, ranks: Sequence[RankState]) -> bool:
        free = [rank for rank in ranks if not rank.waiting and not rank.gone]
        if any(rank.busy for rank in free):
            return True
        if any(rank.stale for rank in free):
            return False
        for phase, function in _PHASE_FUNCTIONS.items():
            if any(function.search(frame) for rank in free for frame in rank.stack):
                self.saw_phase(phase)
        if self._phases_now - self._phases_done:
            return True
        # One burst of collectives, and then nobody waits for anybody: that is a model being set up.
        return self._steps < 2 and self._bursts < 3 and len(free) == len(ranks)

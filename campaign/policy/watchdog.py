"""Has an attempt stopped making progress? Times are seconds since its launch."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from campaign.base.durations import format_duration
from campaign.journal.history import AttemptRecord
from campaign.policy.hang_attribution import RankState
from campaign.spec.stage import WatchdogSettings

MAX_TIMEOUT_SECONDS = 1800  # for start-up, for idle output, and for a step that is visibly at work
SHORTEST_LEARNED = 60
MARGIN = 3  # times the longest pause seen so far
SETUP_COLLECTIVES = 8  # wrapping a model in DDP takes fewer than this for each rank
MANY_STEPS = 10  # without a loss or a collective, fewer may be any script's "Step 2/3"
UNRELATED_AFTER = 3600  # an attempt that ran this long does not repeat the failure before it

# Not `validate_batch`, `save_metrics` or torch's `compile_wrapper`, which run in every step.
_PHASE_FUNCTIONS = {
    phase: re.compile(rf" in _*((run|do|maybe|async|final)_)?({names})$")
    for phase, names in {
        "save": r"save(_\w*(checkpoint|ckpt|model|state|pretrained|weights|snapshot|optim|shard|file)\w*)?",
        "evaluation": r"evaluate\w*|(eval|evaluation|validate|validation)(_(loop|epoch|step|model))?",
        "compile": r"compile(_(fx\w*|inner|model|to_\w+))?",
    }.items()
}


@dataclass
class Watchdog:
    limits: WatchdogSettings
    longest_pause: float = 0  # carried over from earlier attempts
    expects_steps: bool = False  # earlier attempts logged steps, so collectives alone are still start-up
    doubted_steps: Collection[int] = ()  # where the learned limit may have ended a healthy attempt
    benefit: float = 0  # of the doubt, for a pause at any step

    @classmethod
    def after(
        cls, earlier: Sequence[AttemptRecord], limits: WatchdogSettings, is_recipe: bool = False
    ) -> "Watchdog":
        """A quiet wait looks just like a wedge, so a pause that comes again is given time to end."""
        cut = [attempt for attempt in earlier if attempt.timed_out_after and attempt.step is not None]
        waited_out = {attempt.step for attempt in cut if attempt.timed_out_after >= MAX_TIMEOUT_SECONDS}
        return cls(
            limits,
            longest_pause=max((attempt.longest_gap for attempt in earlier), default=0),
            expects_steps=is_recipe or any(attempt.step is not None for attempt in earlier),
            doubted_steps={attempt.step or 0 for attempt in cut if attempt.step not in waited_out},
            benefit=_benefit(earlier),
        )

    def __post_init__(self) -> None:
        self.timed_out_after = 0.0  # the one that the learned limit ended, unless a rank was plainly stuck
        self._progress_at = self._output_at = 0.0
        self._worked_at = float("-inf")
        self._has_loss = False
        self._step: int | None = None
        self._steps = self._bursts = self._collectives = self._per_rank = 0
        self._phases_done: set[str] = set()
        self._phases_now: set[str] = set()

    def saw_output(self, now: float) -> None:
        self._output_at = now

    def saw_step(self, now: float, step: int | None, has_loss: bool = True) -> None:
        """A loss without a step number counts, a repeated step does not."""
        self._has_loss |= has_loss
        if step is None or step != self._step:
            self._advance(now, learn=self._steps > 0)
            if self._steps:  # the pause before the first step teaches nothing
                self._phases_done |= self._phases_now
            self._steps += 1
            self._step = step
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

    def saw_write(self, now: float) -> None:
        """A checkpoint or an output has grown: not progress, but a reason to wait for it."""
        self._worked_at = now

    def _advance(self, now: float, learn: bool) -> None:
        if learn:
            self.longest_pause = max(self.longest_pause, now - self._progress_at)
            if now - self._progress_at >= SHORTEST_LEARNED:
                self.benefit = 0
        self._progress_at = now

    @property
    def _training(self) -> bool:
        if self._steps >= self._steps_to_learn_from:
            return True
        return self._per_rank >= SETUP_COLLECTIVES and bool(self._steps or not self.expects_steps)

    @property
    def _steps_to_learn_from(self) -> int:
        """Many trainers log steps 0 and 1, and then every hundredth."""
        if self.limits.step is not None:
            return 1
        if self._bursts or (self._has_loss and self.expects_steps):
            return 2
        return 3 if self._has_loss else MANY_STEPS

    @property
    def _idle_limit(self) -> float:
        return MAX_TIMEOUT_SECONDS if self.limits.idle is None else self.limits.idle

    def _limit(self) -> tuple[float, float, str]:
        """The limit in force, the time it runs from, and what has been missing since."""
        if self._training:
            learned = max(SHORTEST_LEARNED, MARGIN * self.longest_pause)
            return learned if self.limits.step is None else self.limits.step, self._progress_at, "no progress"
        if self.limits.startup is not None:
            return self.limits.startup, self._progress_at if self._steps else 0, "no first step"
        if self.limits.idle is None and (self._has_loss or self._bursts or self.expects_steps):
            return MAX_TIMEOUT_SECONDS, self._progress_at, "no first step"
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
            if now - since < MAX_TIMEOUT_SECONDS and (ranks is None or self._may_be_healthy(now, ranks)):
                return None
            if not any(rank.stale for rank in ranks or ()):
                self.timed_out_after = now - since
        elif missing == "no first step" and self.limits.startup is None:
            working = ranks is None or any(rank.busy and not rank.waiting for rank in ranks)
            if working and now - self._output_at < MAX_TIMEOUT_SECONDS:
                return None
        return f"There was {missing} for {format_duration(round(now - since))}"

    def _may_be_healthy(self, now: float, ranks: Sequence[RankState]) -> bool:
        pause = now - self._progress_at
        free = [rank for rank in ranks if not rank.waiting and not rank.gone]
        if any(rank.busy for rank in free):
            self._worked_at = now
            return True
        if any(rank.stale for rank in free):
            return False
        if (
            now - self._worked_at < SHORTEST_LEARNED
            or pause < self.benefit
            or self._step in self.doubted_steps
        ):
            return True
        # A program that was started long before this pause is the trainer itself, under a wrapper.
        if any(rank.awaits is not None and rank.awaits < pause + 2 for rank in free):
            self.saw_phase("errand")
        for phase, function in _PHASE_FUNCTIONS.items():
            if any(function.search(frame) for rank in free for frame in rank.stack):
                self.saw_phase(phase)
        if self._phases_now - self._phases_done:
            return True
        # One burst of collectives, and then nobody waits for anybody: that is a model being set up.
        return self._steps < 2 and self._bursts < 3 and len(free) == len(ranks)


def _benefit(earlier: Sequence[AttemptRecord]) -> float:
    """For pauses that come by the clock, or where no step is logged. It doubles while progress goes on."""
    count = 0
    for attempt in reversed(earlier):
        ran_long = (attempt.ended or attempt.started) - attempt.started > UNRELATED_AFTER
        if not 0 < attempt.timed_out_after < MAX_TIMEOUT_SECONDS or (ran_long and not attempt.blame):
            break
        count += 1
    if count < 2:
        return 0
    return 2 * earlier[-1].timed_out_after if earlier[-1].progressed else MAX_TIMEOUT_SECONDS


def false_alarms(attempts: Sequence[AttemptRecord]) -> set[int]:
    """The attempts whose hang was no host's: such a pause then ended by itself, or came on other hosts."""
    found: set[int] = set()
    open_cases: list[AttemptRecord] = []
    for attempt in attempts:
        for cut in open_cases:
            moved = attempt.timed_out_after and cut.step is not None and attempt.step == cut.step
            if moved and set(cut.blame).isdisjoint(attempt.blame):
                found |= {cut.number, attempt.number}
            elif attempt.longest_gap > 0.9 * cut.timed_out_after:
                found.add(cut.number)
        if attempt.timed_out_after:
            open_cases = [*open_cases[-9:], attempt]
        elif open_cases and attempt.progressed and (attempt.step or 0) > (open_cases[-1].step or -1):
            open_cases = []
    return found

"""Decides whether an attempt has stopped making progress. Times are seconds since its launch.

Progress is a new step, a collective or a checkpoint. The longest pause so far sets the limit, which is
stretched while the ranks are visibly at work. A bar that advances, as in an evaluation, restarts it.
Ranks that wait for a device spin, so where ranks wait, the use of the CPU alone stretches it only a little.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from campaign.base.durations import format_duration
from campaign.journal.history import AttemptRecord
from campaign.policy.hang_attribution import Counters, RankState
from campaign.spec.stage import WatchdogSettings

MAX_TIMEOUT_SECONDS = 1800  # for start-up, for idle output, and for a step that is visibly at work
MAX_BAR_SECONDS = 4 * 3600  # without progress, for which a bar that advances counts as work
SHORTEST_LEARNED = 60  # the least limit, in seconds, that pauses can teach
SPIN_SECONDS = 150  # for which ranks may use the CPU while their stacks and I/O stand still
MARGIN = 3  # times the longest pause seen so far
SETUP_COLLECTIVES = 8  # wrapping a model in DDP takes fewer than this for each rank
MANY_STEPS = 10  # without a loss or a collective, fewer may be any script's "Step 2/3"
UNRELATED_AFTER = 3600  # an attempt that ran this long does not repeat the failure before it
_CHILD_PROGRAM = "child program"  # or a socket; a wait for either is no work if nothing moves

# Not `validate_batch`, `save_metrics` or torch's `compile_wrapper`, which run in every step.
_PHASE_FUNCTIONS = {
    phase: re.compile(rf" in _*((run|do|maybe|async|final)_)?({names})$")
    for phase, names in {
        "save": r"save(_\w*(checkpoint|ckpt|model|state|pretrained|weights|snapshot|optim|shard|file)\w*)?",
        "evaluation": r"evaluate\w*|(eval|evaluation|validate|validation)(_(loop|epoch|step|model))?",
        "compile": r"compile(_(fx\w*|inner|model|to_\w+))?",
    }.items()
}


class _Awaited(Enum):
    """What a limit is waiting for. The value is its name in a message."""

    PROGRESS = "progress"
    FIRST_STEP = "first step"
    OUTPUT = "output"


class _Timeout(NamedTuple):
    seconds: float  # zero for none
    since: float
    awaited: _Awaited


@dataclass
class Watchdog:
    """Hears of one attempt's signs of life in the `saw_` methods, and says in `verdict` if it hangs."""

    limits: WatchdogSettings
    longest_pause: float = 0  # carried over from earlier attempts
    expects_steps: bool = False  # steps were seen or are promised, so collectives alone are still start-up
    doubted_steps: Collection[int] = ()  # where the learned limit may have ended a healthy attempt
    # Seconds granted to a pause at any step, after attempts were ended in pauses that may have been healthy.
    extra_timeout: float = 0

    @classmethod
    def after(cls, earlier: Sequence[AttemptRecord], limits: WatchdogSettings) -> "Watchdog":
        """The watchdog for the attempt after `earlier`.

        A rank that waits without using the CPU cannot be told from one that hangs, so a pause that comes
        again is given time to end.
        """
        ended = [attempt for attempt in earlier if attempt.timed_out_after and attempt.step is not None]
        waited_out = {attempt.step for attempt in ended if attempt.timed_out_after >= MAX_TIMEOUT_SECONDS}
        return cls(
            limits,
            longest_pause=max((attempt.longest_gap for attempt in earlier), default=0),
            expects_steps=any(attempt.step is not None for attempt in earlier),
            doubted_steps={attempt.step or 0 for attempt in ended if attempt.step not in waited_out},
            extra_timeout=_extra_timeout(earlier),
        )

    def __post_init__(self) -> None:
        # The pause that the learned limit ended, unless a rank was plainly stuck.
        self.timed_out_after = 0.0
        self._progress_at = self._output_at = 0.0
        self._worked_at = self._bar_at = float("-inf")
        self._stirred_at = float("-inf")  # when a rank last did more than spin
        self._has_loss = False
        self._step: int | None = None
        self._steps = self._bursts = self._collectives = self._per_rank = 0
        self._phases_done: set[str] = set()
        self._phases_now: set[str] = set()  # seen since the last step
        self._phases_open: set[str] = set()  # of those, the ones that are not known to have ended

    def expect_first_step(self, now: float) -> None:
        """The trainer will report its steps, so whatever looked like one until now was start-up."""
        self.expects_steps, self._step, self._steps, self._progress_at = True, None, 0, now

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
            self._phases_now, self._phases_open = set(), set()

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
        self._phases_open.add(phase)

    def saw_phases(self, phases: Collection[str]) -> None:
        """These are under way, and no others."""
        self._phases_now.update(phases)
        self._phases_open = set(phases)

    def saw_write(self, now: float) -> None:
        """A checkpoint or an output has grown: not progress, but a reason to wait for it."""
        self._worked_at = self._stirred_at = now

    def saw_bar(self, now: float) -> None:
        """The bar of an evaluation, an upload or the like has advanced."""
        if now - self._progress_at <= MAX_BAR_SECONDS:
            if self._training:
                self._learn(now - self._moved_at)
            self._bar_at = now

    def _advance(self, now: float, learn: bool) -> None:
        if learn:
            self._learn(now - self._moved_at)
        self._progress_at = now

    def _learn(self, pause: float) -> None:
        self.longest_pause = max(self.longest_pause, pause)
        if pause >= SHORTEST_LEARNED:
            self.extra_timeout = 0

    @property
    def _moved_at(self) -> float:
        """When the present pause began. A long evaluation with a bar is many short ones."""
        return max(self._progress_at, self._bar_at)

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

    def _timeout(self) -> _Timeout:
        """The limit in force."""
        if self._training:
            learned = max(SHORTEST_LEARNED, MARGIN * self.longest_pause)
            seconds = learned if self.limits.step is None else self.limits.step
            return _Timeout(seconds, self._moved_at, _Awaited.PROGRESS)
        if self.limits.startup is not None:
            return _Timeout(self.limits.startup, self._progress_at if self._steps else 0, _Awaited.FIRST_STEP)
        if self.limits.idle is None and (self._has_loss or self._bursts or self.expects_steps):
            return _Timeout(MAX_TIMEOUT_SECONDS, self._moved_at, _Awaited.FIRST_STEP)
        return _Timeout(self._idle_limit, max(self._output_at, self._progress_at), _Awaited.OUTPUT)

    def seconds_left(self, now: float) -> float:
        """Until the ranks have to be looked at."""
        limit, since, _ = self._timeout()
        return since + limit - now if limit else float("inf")

    def verdict(self, now: float, ranks: Sequence[RankState] | None) -> str | None:
        """Why the attempt is hung, if it is. `ranks` is None where heartbeats cannot show them all."""
        if self.seconds_left(now) > 0:
            return None
        _, since, awaited = self._timeout()
        if self._training and self.limits.step is None:
            if now - since < MAX_TIMEOUT_SECONDS and (ranks is None or self._may_be_healthy(now, ranks)):
                return None
            if not any(rank.frozen for rank in ranks or ()):
                self.timed_out_after = now - since
        elif awaited is _Awaited.FIRST_STEP and self.limits.startup is None:
            working = ranks is None or any(rank.busy and not rank.waiting for rank in ranks)
            if working and now - self._output_at < MAX_TIMEOUT_SECONDS:
                return None
        if since == self._bar_at:
            since = self._progress_at
        return f"There was no {awaited.value} for {format_duration(round(now - since))}"

    def _may_be_healthy(self, now: float, ranks: Sequence[RankState]) -> bool:
        """Whether the ranks, or what the log has announced, give a reason to outwait the limit."""
        free = [rank for rank in ranks if not rank.waiting and not rank.gone]
        spinning = any(rank.busy for rank in free)  # unless it turns out to be work
        if spinning and self._may_be_working(now, ranks):
            self._worked_at = now
            return True
        if any(rank.frozen for rank in free):
            return False
        if (
            (now - self._worked_at < SHORTEST_LEARNED and not spinning)
            or now - self._moved_at < self.extra_timeout
            or self._step in self.doubted_steps
        ):
            return True
        self._note_phases(now, free)
        phases = (self._phases_now - self._phases_done) | (self._phases_open if spinning else set())
        if phases - {_CHILD_PROGRAM}:
            return True
        if phases and (any(rank.still is None for rank in free) or self._may_be_working(now, ranks)):
            return True
        # One burst of collectives, and then nobody waits for anybody: that is a model being set up.
        return self._steps < 2 and self._bursts < 3 and len(free) == len(ranks)

    def _may_be_working(self, now: float, ranks: Sequence[RankState]) -> bool:
        """Whether the ranks that are waited for may be doing more than spin or wait."""
        counters = Counters(ranks)
        alive = [rank for rank in ranks if not rank.gone]
        is_starting = not self._steps and self._bursts < MANY_STEPS  # as when one rank builds an index
        if is_starting or not _may_be_waiting(alive, counters):
            return True
        free = [rank for rank in alive if not rank.waiting]
        # A victim's polling, logger or data loader is not work.
        for rank in [rank for rank in free if not counters.excuses(rank)] or free:
            if rank.still is None and rank.busy:  # its stack cannot be seen
                return True
            if rank.still is not None:
                self._stirred_at = max(self._stirred_at, now if rank.works else now - rank.still)
        return now - max(self._moved_at, self._stirred_at) < SPIN_SECONDS

    def _note_phases(self, now: float, free: Sequence[RankState]) -> None:
        # A program that was started long before this pause is the trainer itself, under a wrapper.
        if any(rank.awaits is not None and rank.awaits < now - self._progress_at + 2 for rank in free):
            self.saw_phase(_CHILD_PROGRAM)
        frames = {frame for rank in free for frame in rank.stack}
        for phase, function in _PHASE_FUNCTIONS.items():
            if any(map(function.search, frames)):
                self.saw_phase(phase)


def _may_be_waiting(ranks: Sequence[RankState], counters: Counters) -> bool:
    """Whether some ranks wait for others, or all for their devices. If not, all may just be computing."""
    if any(map(counters.excuses, ranks)):
        return True
    if any(rank.blocker for rank in ranks) and all(rank.blocker or rank.device == "unseen" for rank in ranks):
        return True
    left_behind = any(rank.stale and counters.is_behind(rank) for rank in ranks)
    return left_behind and not all(rank.stale for rank in ranks)


def _extra_timeout(earlier: Sequence[AttemptRecord]) -> float:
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
        for ended in open_cases:
            moved = attempt.timed_out_after and ended.step is not None and attempt.step == ended.step
            if moved and set(ended.blame).isdisjoint(attempt.blame):
                found |= {ended.number, attempt.number}
            elif attempt.longest_gap > 0.9 * ended.timed_out_after:
                found.add(ended.number)
        if attempt.timed_out_after:
            open_cases = [*open_cases[-9:], attempt]
        elif open_cases and attempt.progressed and (attempt.step or 0) > (open_cases[-1].step or -1):
            open_cases = []
    return found

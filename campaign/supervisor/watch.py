"""Feeds an attempt's signs of life to the watchdog, and looks at the ranks when they stop coming."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from campaign.base import clock, storage
from campaign.logs.progress import Reading
from campaign.policy.hang_attribution import RankState, Stragglers
from campaign.policy.watchdog import Watchdog
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt_reports import AttemptReports
from campaign.supervisor.trainer_state import TrainerState

MEASURE_SECONDS = 5  # between two looks at the ranks, over which their CPU and disk use is judged
FIRST_MEASURE_SECONDS = 30  # longer, so that work that comes in bursts is seen
RECORDER_SECONDS = 3  # for the ranks to hear a request, and to report once more
STORAGE_WAIT_SECONDS = 3 * storage.LONGEST_PAUSE_SECONDS  # for which a rank's report that it waits holds


@dataclass
class TrainingProgress:
    """The latest that the trainer or its log has told of this attempt."""

    step: int | None = None
    total: int | None = None
    loss: float | None = None
    first_step: int | None = None
    names_epochs: bool = False  # so the steps may count within each
    announced_save: bool = False  # the log has spoken of one
    trainer: TrainerState = field(default_factory=TrainerState)


class ProgressWatch:
    """Gathers one attempt's steps, beats and disk activity, and asks the watchdog whether it hangs."""

    def __init__(
        self, agents: AgentPool, hosts: Sequence[str], reports: AttemptReports, watchdog: Watchdog
    ) -> None:
        self.progress = TrainingProgress()
        self.watchdog = watchdog
        self._agents, self._hosts, self._reports = agents, hosts, reports
        self._readings: collections.deque[Reading] = collections.deque(maxlen=64)
        self._stragglers = Stragglers()
        self._collectives = self._output = self._checkpoints = self._bar_advances = 0
        self._grew_at: float | None = None
        self._looked: float | None = None
        self._beats_read = 0.0
        self._must_start_over = False
        self._age = self._storage_waits = 0.0
        self.collectives_moved_at: float | None = None
        self.hung_ranks: list[RankState] | None = None  # as the verdict saw them, if every host answered

    def watchdog_time(self, age: float) -> float:
        """The attempt's age without the time for which a rank waited for storage, which is no hang."""
        if clock.monotonic() - self.progress.trainer.storage_wait_at < STORAGE_WAIT_SECONDS:
            self._storage_waits += age - self._age
        self._age = age
        return age - self._storage_waits

    def start_over(self) -> None:
        """Forget what the log seemed to say before the trainer began to report."""
        progress = self.progress
        progress.step = progress.first_step = progress.total = progress.loss = None
        self._readings.clear()
        self._must_start_over = True

    def take_reading(self, reading: Reading) -> None:
        """Called on the thread that reads the output, or on the one that hears the trainer."""
        progress = self.progress
        if reading.step is not None:
            progress.step = reading.step
            progress.first_step = reading.step if progress.first_step is None else progress.first_step
        progress.total = reading.total or progress.total
        progress.loss = progress.loss if reading.loss is None else reading.loss
        if reading.step is None or not self._readings or self._readings[-1].step != reading.step:
            self._readings.append(reading)

    def observe(self, now: float, output: int, checkpoints: int, phases: Sequence[str]) -> None:
        """`output` and `checkpoints` are counts so far."""
        trainer = self.progress.trainer
        if self._must_start_over:
            self._must_start_over = False
            self.watchdog.expect_first_step(now)
        if output != self._output:
            self.watchdog.saw_output(now)
            if trainer.finished_at is not None:  # the script goes on with work of its own
                self.watchdog.saw_bar(now)
        while self._readings:
            self.watchdog.saw_step(now, self._readings.popleft().step, self.progress.loss is not None)
        if checkpoints != self._checkpoints:
            self.watchdog.saw_checkpoint(now)
        self._output, self._checkpoints = output, checkpoints
        under_way = [*phases, trainer.phase] if trainer.phase else [*phases]
        if trainer.finished_at or (self.progress.total and self.progress.step == self.progress.total):
            under_way.append("export")
        self.watchdog.saw_phases(under_way)

    def observe_bars(self, now: float, advances: int) -> None:
        if advances != self._bar_advances:
            self._bar_advances = advances
            self.watchdog.saw_bar(now)

    def observe_disk(self, now: float, grew_at: float | None) -> None:
        if grew_at != self._grew_at:
            self._grew_at = grew_at
            self.watchdog.saw_write(now)

    def read_beats(self, now: float) -> dict[str, str]:
        """Returns the hosts newly found to be stragglers, each with the reason."""
        if now - self._beats_read < self._agents.beat:
            return {}
        self._beats_read = now
        # A host whose agent is away keeps its count, so that its return is no progress.
        beats = self._reports.beats.copy()
        before, self._collectives = self._collectives, sum(beat.collectives for beat in beats.values())
        self.watchdog.saw_collectives(now, self._collectives, sum(beat.counting for beat in beats.values()))
        if self._collectives <= before:
            return {}
        self.collectives_moved_at = now
        connected = self._agents.connected()
        waited = {host: beat.waited for host, beat in beats.items() if host in connected}
        return self._stragglers.observe(now, waited)

    def hang(self, now: float) -> str | None:
        """Why the attempt hangs, if it does. Shortly before the limit, agents begin to measure the ranks."""
        left = self.watchdog.seconds_left(now)
        if left > (FIRST_MEASURE_SECONDS if self.watchdog.limits.step is None else MEASURE_SECONDS):
            self._looked = None
        elif self._looked is None:
            self._looked = now
            self._agents.tell(self._hosts, {"do": "measure", "mark": self._reports.attempt_id})
        elif left <= 0 and (now - self._looked >= MEASURE_SECONDS or self.watchdog.limits.step is not None):
            self._looked = now
            ranks, answered = self.inspect(timeout=MEASURE_SECONDS)
            seen = ranks if len(answered) == len(self._hosts) else None
            if verdict := self.watchdog.verdict(now, seen):
                self.hung_ranks = seen and self._with_recorders(seen)
                return verdict
        return None

    def _with_recorders(self, ranks: list[RankState]) -> list[RankState]:
        """On ROCm, reading the flight recorder may hang a rank, so that waits until the verdict is in."""
        if not any(rank.device == "unseen" for rank in ranks):
            return ranks
        self._agents.tell(self._hosts, {"do": "measure", "mark": self._reports.attempt_id, "recorder": True})
        clock.sleep(RECORDER_SECONDS)
        again, answered = self.inspect(timeout=MEASURE_SECONDS)
        return again if len(answered) == len(self._hosts) else ranks

    def inspect(self, timeout: float) -> tuple[list[RankState], set[str]]:
        """The state of every rank that can be seen, and the hosts that answered."""
        answers = self._agents.inspect(self._hosts, self._reports.attempt_id, timeout)
        # A new agent that shows no rank may only not have met them.
        answered = {host for host, ranks in answers.items() if ranks or self._agents.hears_all([host])}
        return [rank for host in self._hosts for rank in answers.get(host, ())], answered

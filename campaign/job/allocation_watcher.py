"""Follows what the scheduler says of the job itself: a time limit that is changed, and a preemption."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from campaign.base import clock
from campaign.base.durations import format_duration
from campaign.base.polling import PollTimer
from campaign.node.threads import start_thread, surviving
from campaign.policy.job_exit import JobExit
from campaign.policy.time_limit import SAME_SECONDS, TimeLimit, limit_after, limit_at_start
from campaign_providers.jobs import Allocation, Scheduler

# Between two questions: the first figure in a job's first minute and after a signal, and later the second.
SHORTEST_SECONDS, LONGEST_SECONDS = 15, 60
_THREAD = "allocation"

log = logging.getLogger(__name__)


class AllocationWatcher:
    """Asks once a minute, and at once when the job or one of its nodes has been signalled.

    Slurm warns of a preemption by signalling the job's steps and not its script, so the nodes' agents are
    the ones that notice. `signals` counts what they and the job have received.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        allocation: Allocation,
        began: float,
        asked: float,
        signals: Callable[[], int],
    ) -> None:
        self._scheduler, self._job, self._signals = scheduler, allocation.job, signals
        self._began, self._asked = began, asked
        self._limit = limit_at_start(began, asked, allocation.deadline)
        self._told = allocation.deadline  # the scheduler's last word
        self._confirmed: float | None = None  # the deadline for which `confirm` has been called
        self._signals_seen = 0
        self._timer = PollTimer(SHORTEST_SECONDS, LONGEST_SECONDS)
        self._timer.due()  # the allocation is the first answer
        self._asking = threading.Lock()  # held while a question is open
        if self._limit.walltime:
            log.info("The scheduler gives this job %s.", format_duration(self._limit.walltime))

    def limit(self) -> TimeLimit:
        """As last heard. It starts the next question if one is due, and does not wait for the answer."""
        if not self._asking.locked():
            if (signals := self._signals()) != self._signals_seen:
                self._signals_seen, self._timer = signals, PollTimer(SHORTEST_SECONDS, LONGEST_SECONDS)
            if self._timer.due():
                start_thread(_THREAD, self.ask_now)
        return self._limit

    def confirm(self) -> None:
        """Have one more question asked soon, since the job is about to act on this deadline."""
        if self._confirmed != self._limit.deadline:
            self._confirmed = self._limit.deadline
            self._timer.hurry()

    def ask_now(self) -> None:
        """Ask, and wait for the answer, unless it is known that the job is ending."""
        with self._asking, surviving(_THREAD):
            if not self._limit.is_enforced and self._limit.kind != "preempted":
                self._ask()

    def with_time_given(self, leaving: JobExit) -> JobExit:
        """Adds how long the job had, if the scheduler ended it at another time than was asked for."""
        if leaving.kind == "preempted":
            return replace(leaving, seconds=clock.now() - self._began)
        return replace(leaving, seconds=self._limit.walltime) if leaving.kind == "walltime" else leaving

    def _ask(self) -> None:
        info = self._scheduler.status([self._job])[self._job]
        if info.state == "unknown":
            log.debug("The scheduler says nothing of this job just now: %s", info.reason)
        if self._told is None and info.deadline and not info.preempted:  # it did not say at the start
            self._told, self._limit = info.deadline, limit_at_start(self._began, self._asked, info.deadline)
        has_moved = info.deadline is not None and abs(info.deadline - (self._told or 0)) > SAME_SECONDS
        old, now = self._limit, clock.now()
        new = limit_after(old, info, has_moved=has_moved, began=self._began, asked=self._asked, now=now)
        self._limit = new
        if has_moved:
            self._told = info.deadline
        if new.deadline != old.deadline and not new.is_enforced:
            why = "preempts this job" if new.kind == "preempted" else "has changed this job's time limit"
            left = format_duration(max(0, round(new.deadline - now)))
            log.info("The scheduler %s. It ends in %s.", why, left)

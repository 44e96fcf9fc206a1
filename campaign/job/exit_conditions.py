"""The reasons for which a job has to stop its command and leave."""

import threading
from collections.abc import Callable

from campaign.base import clock, liveness
from campaign.job.allocation_watcher import AllocationWatcher
from campaign.journal.commands import OperatorCommands
from campaign.policy.time_limit import TimeLimit
from campaign.spec.stage import Stage
from campaign.supervisor.attempt import Interruption

CONFIRM_SECONDS = 5  # before it asks for the last save, the job looks whether its limit was lengthened


class ExitConditions:
    """A later job, a stop, a time limit, a signal, or an update that needs another allocation.

    `allocation` follows the scheduler's time limit, or is a deadline that never moves. With
    `forwards_signals` the ranks are sent SIGTERM, for where no scheduler signals them itself.
    The callables are called several times a second, and must not touch the disk.
    """

    def __init__(
        self,
        allocation: AllocationWatcher | float,
        signalled: threading.Event,
        is_superseded: Callable[[], bool] = lambda: False,
        is_outdated: Callable[[], bool] = lambda: False,
        budget_limit: Callable[[], TimeLimit | None] = lambda: None,
        forwards_signals: bool = False,
    ) -> None:
        self.signalled = signalled
        self.is_superseded, self._is_outdated = is_superseded, is_outdated
        self._allocation, self._forwards_signals = allocation, forwards_signals
        self._budget_limit = budget_limit

    @property
    def scheduler_limit(self) -> TimeLimit:
        allocation = self._allocation
        return allocation.limit() if isinstance(allocation, AllocationWatcher) else TimeLimit(allocation)

    @property
    def deadline(self) -> float:
        """The earliest of all limits, as it stands now."""
        return self._limits()[0].deadline

    @property
    def is_being_killed(self) -> bool:
        """A signal means that, unless it is the warning of a preemption whose time is known."""
        limit = self.scheduler_limit
        return limit.is_enforced or (self.signalled.is_set() and limit.kind != "preempted")

    def ask_scheduler(self) -> None:
        """Bring the scheduler's limit up to date. This waits, so it is not for when ranks run."""
        if isinstance(self._allocation, AllocationWatcher):
            self._allocation.ask_now()

    def check(self, stage: Stage, commands: OperatorCommands) -> Interruption | None:
        """The first reason that holds. It touches no disk, so the deadline comes even during an outage."""
        liveness.tick()
        if self.is_superseded():
            return Interruption("superseded", "A later job has taken over this stage.", urgent=True)
        if stop := commands.stop(stage.name):
            return Interruption("stopped", f"Stopped by {stop.by}.", urgent=stop.now)
        now = clock.now()
        is_soon = self.scheduler_limit.is_near(stage, now + CONFIRM_SECONDS)
        if is_soon and isinstance(self._allocation, AllocationWatcher):
            self._allocation.confirm()
        if near := [limit for limit in self._limits() if limit.is_near(stage, now)]:
            is_over = any(limit.is_over(stage, now) for limit in near)
            return Interruption(near[0].kind, near[0].reason, urgent=is_over)
        if self.signalled.is_set():
            signal = "SIGTERM" if self._forwards_signals else None
            return Interruption("signalled", "The job was cancelled or preempted.", signal=signal)
        if self._is_outdated():
            return Interruption("updated", "The stage was updated, and needs another job.")
        return None

    def _limits(self) -> list[TimeLimit]:
        """The earliest first."""
        limits = (self.scheduler_limit, self._budget_limit())
        return sorted(filter(None, limits), key=lambda limit: limit.deadline)

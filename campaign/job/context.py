"""A job at work on a stage, and its reasons to leave."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from campaign.base.job_log import JobLog
from campaign.chain.notify import announce
from campaign.journal.lease import Lease
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.budget import grace_seconds
from campaign.policy.interval import advised_interval
from campaign.supervisor.attempt import Interruption


@dataclass
class Post:
    state: State
    declared: StageVersion
    link: int
    job: str
    deadline: float
    lease: Lease
    log: JobLog
    signalled: threading.Event
    tend_chain: Callable[[], None] = lambda: None  # soon, and without waiting for it
    scheduler_answers: Callable[[], bool] = lambda: True
    is_outdated: Callable[[], bool] = lambda: False
    forwards_signals: bool = False  # where no scheduler signals the ranks itself

    def record(self, kind: str, /, **fields: object) -> None:
        announce(self.state, self.declared, kind, link=self.link, job=self.job, **fields)

    def checkpoint_interval(self, save_seconds: float | None = None) -> float:
        """From the failures of the whole campaign, and the cost of a save now or in the latest attempt."""
        costs = (attempt.save_cost for attempt in reversed(self.state.attempts(self.declared)))
        cost = next((cost for cost in (save_seconds, *costs) if cost is not None), None)
        attempts = [
            attempt for stage in list(self.state.history.stages.values()) for attempt in stage.attempts
        ]
        attempts.sort(key=lambda attempt: attempt.started)
        return advised_interval(self.declared.stage, attempts, cost, time.time())

    def reason_to_leave(self) -> Interruption | None:
        state, stage = self.state, self.declared.stage
        if os.path.exists(self.lease.next_path):
            return Interruption("superseded", "A later job has taken over this stage.", urgent=True)
        with contextlib.suppress(OSError):  # the deadline comes even while the orders cannot be read
            state.refresh_orders()
        if stop := state.orders.stop(stage.name):
            return Interruption("stopped", f"Stopped by {stop['by']}.", urgent=stop["now"])
        left, grace = self.deadline - time.time(), grace_seconds(stage)
        if left < grace:
            urgent = left < min(30, grace / 5)
            return Interruption("walltime", "The job is reaching its walltime.", urgent)
        if self.signalled.is_set():
            return Interruption(
                "signalled",
                "The job was cancelled or preempted.",
                signal="SIGTERM" if self.forwards_signals else None,
            )
        if self.is_outdated():
            return Interruption("updated", "The stage was updated, and needs another job.")
        return None

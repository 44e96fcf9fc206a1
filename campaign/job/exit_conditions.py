"""The reasons for which a job has to stop its command and leave."""

import threading
from collections.abc import Callable

from campaign.base import clock, liveness
from campaign.journal.commands import OperatorCommands
from campaign.policy.grace import grace_seconds, kill_seconds
from campaign.spec.stage import Stage
from campaign.supervisor.attempt import Interruption


class ExitConditions:
    """A later job, a stop, the deadline, a signal, or an update that needs another allocation.

    With `forwards_signals` the ranks are sent SIGTERM, for where no scheduler signals them itself.
    """

    def __init__(
        self,
        deadline: float,
        signalled: threading.Event,
        is_superseded: Callable[[], bool] = lambda: False,
        is_outdated: Callable[[], bool] = lambda: False,
        forwards_signals: bool = False,
    ) -> None:
        self.deadline = deadline
        self.signalled = signalled
        self.is_superseded, self._is_outdated = is_superseded, is_outdated
        self._forwards_signals = forwards_signals

    def check(self, stage: Stage, commands: OperatorCommands) -> Interruption | None:
        """The first reason that holds. It touches no disk, so the deadline comes even during an outage."""
        liveness.tick()
        if self.is_superseded():
            return Interruption("superseded", "A later job has taken over this stage.", urgent=True)
        if stop := commands.stop(stage.name):
            return Interruption("stopped", f"Stopped by {stop.by}.", urgent=stop.now)
        if (left := self.deadline - clock.now()) < grace_seconds(stage):
            return Interruption(
                "walltime", "The job is reaching its walltime.", urgent=left < kill_seconds(stage)
            )
        if self.signalled.is_set():
            signal = "SIGTERM" if self._forwards_signals else None
            return Interruption("signalled", "The job was cancelled or preempted.", signal=signal)
        if self._is_outdated():
            return Interruption("updated", "The stage was updated, and needs another job.")
        return None

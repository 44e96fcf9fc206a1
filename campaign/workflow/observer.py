"""Resolves stages' futures from the run directory, and queues missing jobs while a Parsl driver runs."""

import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from campaign.artifacts.types import Artifact
from campaign.base.errors import CampaignError
from campaign.base.storage import may_pass
from campaign.chain.expected_repairs import forget_driver, note_driver
from campaign.chain.job_status import JobStates
from campaign.chain.reconcile import reconcile
from campaign.journal.state import State
from campaign.node.threads import log_failures, report_failure, start_thread
from campaign.policy.attention import Alarm
from campaign.remote.transfers import advance_transfers
from campaign.workflow.files import without_files

DISK_SECONDS = 0.25
LOCAL_QUEUE_SECONDS = 2
QUEUE_SECONDS = 30
PROMISE_SECONDS = 3 * QUEUE_SECONDS  # for which others count on a driver that has shown itself
MOST_ERRORS = 20  # in a row, other than a storage outage, before a future fails with the last

logger = logging.getLogger(__name__)


class StageFailed(CampaignError):
    """A stage has failed, was stopped, or waits for one that did."""


class Detached(CampaignError):
    """The driver has left. The campaign goes on."""


class Outputs(dict[str, Artifact]):
    """The result of a stage with several outputs: `outputs["hf"]`, or `outputs.hf`."""

    def __getattr__(self, name: str) -> Artifact:
        if name not in self:
            raise AttributeError(f"there is no output {name!r}; there are {', '.join(self)}")
        return self[name]


def result_of(state: State, name: str, output: str | None) -> Any:
    if variants := state.plans.stages[name].stage.variants:
        done = [each for each in variants if state.status(each).state == "done"]
        return {each.partition("@")[2]: result_of(state, each, output) for each in done}
    if state.plans.stages[name].stage.is_template:
        return {
            int(run.rpartition("@")[2]): result_of(state, run, output) for run in state.plans.runs_of(name)
        }
    outputs = state.run.committed_outputs(state.plans.stages[name])
    if output is not None:
        return outputs[output]
    outputs = without_files(outputs)
    return Outputs(outputs) if len(outputs) > 1 else next(iter(outputs.values()), None)


@dataclass(eq=False)
class _PendingFuture:
    stage: str
    output: str | None
    future: Future[Any] = field(default_factory=Future)
    errors: int = 0  # in a row, while its stage was read


class Observer:
    """Has two threads: one resolves futures from the disk, and one reconciles the queue.

    Both start again after an exception. One that keeps coming back fails the future that it concerns, so that
    no driver waits for ever.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.jobs: JobStates = {}  # the scheduler's latest answer
        self.alarms: dict[str, Alarm] = {}  # the stages that need a person, as of that answer
        self.logs_alarms = True
        self._pending: list[_PendingFuture] = []
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._promised_at: float | None = None
        start_thread("campaign-futures", self._watch_disk, restart=True)
        start_thread("campaign-queue", self._watch_queue, restart=True)

    def future(self, stage: str, output: str | None) -> Future[Any]:
        entry = _PendingFuture(stage, output)
        with self._lock:
            if self._leaving.is_set():
                raise Detached(f"the driver has left, and {stage} goes on without it")
            self._pending.append(entry)
        self._promise_repairs()
        return entry.future

    def close(self) -> None:
        with self._lock:
            self._leaving.set()
            pending, self._pending = self._pending, []
            if self._promised_at is not None:
                forget_driver(self.state.run)
        for entry in pending:
            if not entry.future.cancelled():
                entry.future.set_exception(
                    Detached(f"the driver has left, and {entry.stage} goes on without it")
                )
        log_failures()

    def _watch_disk(self) -> None:
        while not self._leaving.wait(DISK_SECONDS):
            log_failures()
            try:
                self._resolve_ended()
            except (SystemExit, KeyboardInterrupt) as error:  # from a callback; it would end this thread
                logger.warning("a future's callback raised %r, which has no effect on this thread", error)

    def _resolve_ended(self) -> None:
        """Resolve the futures whose stages have ended. An error with one does not hold up the others."""
        with self._lock:
            pending = list(self._pending)
        is_fresh = False
        for entry in pending:
            try:
                if not is_fresh:
                    self.state.refresh()
                    is_fresh = True
                status = self.state.status(entry.stage)
                if status.can_go_on:
                    entry.errors = 0
                    continue
                if status.state != "done":
                    raise StageFailed(f"{entry.stage}: {status.reason}")
                result = result_of(self.state, entry.stage, entry.output)
            except Exception as error:
                if self._is_final(entry, error) and self._take(entry):
                    entry.future.set_exception(error)
            else:
                if self._take(entry):
                    entry.future.set_result(result)

    def _is_final(self, entry: _PendingFuture, error: Exception) -> bool:
        """Whether the future should fail with this error. A storage outage is waited out."""
        if isinstance(error, CampaignError):
            return True
        if may_pass(error):
            self._warn_once(f"cannot read the campaign just now: {error}")
            return False
        report_failure("campaign-futures", error)
        entry.errors += 1
        return entry.errors >= MOST_ERRORS

    def _take(self, entry: _PendingFuture) -> bool:
        """Whether this thread is to resolve the future, and neither `close` nor a cancel came first."""
        with self._lock:
            if entry not in self._pending:
                return False
            self._pending.remove(entry)
        return entry.future.set_running_or_notify_cancel()

    def _warn_once(self, line: str) -> None:
        logger.log(logging.DEBUG if line in self._logged else logging.WARNING, "%s", line)
        self._logged.add(line)

    def _promise_repairs(self) -> None:
        """Let jobs know that this driver will queue what they cannot, so that they call for no person."""
        with self._lock:
            is_due = self._promised_at is None or time.monotonic() - self._promised_at > QUEUE_SECONDS
            if is_due and self._pending and self.state.plans.stages:
                note_driver(self.state.run, PROMISE_SECONDS)
                self._promised_at = time.monotonic()

    def _reconcile(self) -> None:
        result = reconcile(self.state, patient=True)
        for name, alarm in result.alarms.items():
            if self.logs_alarms and alarm != self.alarms.get(name):
                logger.warning("%s needs attention: %s", name, alarm.reason)
        self.jobs, self.alarms = result.jobs, result.alarms

    def _watch_queue(self) -> None:
        last = time.monotonic()
        while not self._leaving.wait(1):
            self._promise_repairs()
            is_local = all(version.stage.site.is_local for version in self.state.plans.stages.values())
            interval = LOCAL_QUEUE_SECONDS if is_local else QUEUE_SECONDS
            if self._pending and time.monotonic() - last > interval:
                try:
                    for line in advance_transfers(self.state):
                        self._warn_once(line)
                    self._reconcile()
                except (OSError, CampaignError) as error:
                    logger.warning("cannot reconcile the campaign just now: %s", error)
                last = time.monotonic()

"""Resolves stages' futures from the disk, and mends the chains for as long as a driver is there."""

import logging
import threading
import time
from concurrent.futures import Future
from typing import Any

from campaign.artifacts.types import Artifact
from campaign.base.errors import CampaignError
from campaign.chain.job_status import JobStates
from campaign.chain.reconcile import reconcile
from campaign.journal.state import State
from campaign.node.threads import log_failures, start_thread
from campaign.remote.transfers import tend_transfers

DISK_SECONDS = 0.25
LOCAL_QUEUE_SECONDS = 2
QUEUE_SECONDS = 30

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
    if state.plans.stages[name].stage.is_template:
        return {
            int(run.partition("@")[2]): result_of(state, run, output) for run in state.plans.runs_of(name)
        }
    outputs = state.run.committed_outputs(state.plans.stages[name])
    if output is not None:
        return outputs[output]
    return Outputs(outputs) if len(outputs) > 1 else next(iter(outputs.values()), None)


class Observer:
    """Has two threads: one resolves futures from the disk, and one reconciles the queue."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.jobs: JobStates = {}  # the scheduler's latest word
        self._pending: list[tuple[str, str | None, Future[Any]]] = []
        self._said: set[str] = set()
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        for work in (self._watch_disk, self._watch_queue):
            start_thread("campaign-observer", work, restart=True)

    def future(self, stage: str, output: str | None) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._leaving.is_set():
                raise Detached(f"the driver has left, and {stage} goes on without it")
            self._pending.append((stage, output, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._leaving.set()
            pending, self._pending = self._pending, []
        for stage, _, future in pending:
            future.set_exception(Detached(f"the driver has left, and {stage} goes on without it"))

    def _watch_disk(self) -> None:
        while not self._leaving.wait(DISK_SECONDS):
            log_failures()
            try:
                self._resolve()
            except OSError as error:
                logger.warning("cannot read the campaign just now: %s", error)

    def _resolve(self) -> None:
        with self._lock:
            pending = list(self._pending)
        for entry in pending:
            stage, output, future = entry
            try:
                if entry is pending[0]:
                    self.state.refresh()
                word, reason = stage_status = self.state.status(stage)
                if stage_status.can_go_on:
                    continue
                if word != "done":
                    raise StageFailed(f"{stage}: {reason}")
                result, error = result_of(self.state, stage, output), None
            except CampaignError as failure:
                result, error = None, failure
            with self._lock:
                if entry not in self._pending:
                    continue
                self._pending.remove(entry)
            future.set_exception(error) if error else future.set_result(result)

    def _watch_queue(self) -> None:
        last = time.monotonic()
        while not self._leaving.wait(1):
            is_local = all(version.stage.site.is_local for version in self.state.plans.stages.values())
            if self._pending and time.monotonic() - last > (
                LOCAL_QUEUE_SECONDS if is_local else QUEUE_SECONDS
            ):
                try:
                    for line in set(tend_transfers(self.state)) - self._said:
                        self._said.add(line)
                        logger.warning("%s", line)
                    self.jobs = reconcile(self.state, patient=True).jobs
                except (OSError, CampaignError) as error:
                    logger.warning("cannot tend the campaign just now: %s", error)
                last = time.monotonic()

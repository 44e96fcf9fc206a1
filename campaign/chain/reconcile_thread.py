"""Keeps a job's successor queued and current. It has a thread, since a scheduler may take minutes."""

import logging
import threading
from collections.abc import Callable

from campaign.base import clock
from campaign.base.storage import StorageUnavailable
from campaign.chain.job_status import JobStates
from campaign.chain.reconcile import reconcile
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.node.threads import report_failure, start_thread
from campaign.policy.chain_length import FIRST_RETRY_SECONDS

ROUND_SECONDS = 120  # between two looks at the queue while all is well

log = logging.getLogger(__name__)


class ReconcileThread:
    """Reconciles the queue on request and every two minutes, and sooner after a failure."""

    def __init__(
        self, state: State, own: JobSlot, on_answer: Callable[[JobStates], None] = lambda jobs: None
    ) -> None:
        self.has_successor = False  # as of the last round
        self._state, self._own, self._on_answer = state, own, on_answer
        self._requested = threading.Event()
        self._closing = False
        self._logged: set[str] = set()
        self._failures = 0  # rounds in a row

    def __enter__(self) -> None:
        self._thread = start_thread("reconcile", self._run, restart=True)

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._requested.set()
        self._thread.join()

    def request(self) -> None:
        """Ask for a round soon, without waiting for it."""
        self._requested.set()

    def run_once(self) -> None:
        """One round. If it fails, the error is logged and the next comes soon."""
        self._failures += 1
        try:
            self._reconcile()
        except StorageUnavailable:
            raise
        except Exception as error:
            report_failure("reconcile", error)

    def _reconcile(self) -> None:
        result = reconcile(self._state, own=self._own, patient=True)
        self._on_answer(result.jobs)
        for slot in result.submitted:
            whose = "its successor" if slot.stage == self._own.stage else f"the first of {slot.stage}"
            log.info("Queued job %s, %s.", slot.job, whose)
        for stage, error in result.errors.items():
            text = f"Could not queue a job for {stage}, and will try again: {error}"
            log.log(logging.DEBUG if text in self._logged else logging.WARNING, "%s", text)
            self._logged.add(text)
        self.has_successor = any(
            stage == self._own.stage and number > self._own.number and job.id and job.state == "queued"
            for (stage, number), job in result.jobs.items()
        )
        if not result.errors and not result.unanswered:
            self._failures = 0

    def _pause(self) -> float:
        retry = FIRST_RETRY_SECONDS << min(self._failures - 1, 4) if self._failures else ROUND_SECONDS
        return 1 + min(retry, ROUND_SECONDS)  # just past the backoff that `reconcile` keeps

    def _run(self) -> None:
        while not self._closing:
            clock.wait(self._requested, self._pause())
            self._requested.clear()
            if not self._closing:
                self.run_once()

"""Keeps a job's successor queued and current. It has a thread, since a scheduler may take minutes."""

import threading
from collections.abc import Callable

from campaign.base.errors import CampaignError
from campaign.chain.reconcile import FIRST_RETRY_SECONDS, reconcile
from campaign.journal.slots import JobSlot
from campaign.journal.state import State
from campaign.spec.requests import may_chain

ROUND_SECONDS = 120  # between two looks at the queue while all is well


class ReconcileThread:
    def __init__(self, state: State, own: JobSlot, note: Callable[[str], None]) -> None:
        self._state, self._own, self._note = state, own, note
        self._wanted = threading.Event()
        self._closing = False
        self._complaints: set[str] = set()
        self._pause: float = ROUND_SECONDS
        self._thread = threading.Thread(target=self._run, name="chain", daemon=True)

    def __enter__(self) -> None:
        if not may_chain(self._state.declared[self._own.stage].stage):
            self._note("Jobs may not submit others here. `campaign run --repair` continues the chain.")
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._wanted.set()
        self._thread.join()

    def tend_soon(self) -> None:
        self._wanted.set()

    def tend_now(self) -> None:
        report = reconcile(self._state, own=self._own, patient=True)
        for link in report.submitted:
            whose = "its successor" if link.stage == self._own.stage else f"the first of {link.stage}"
            self._note(f"Queued job {link.job}, {whose}.")
        for stage, error in report.errors.items():
            self._complain(f"Could not queue a job for {stage}, and will try again: {error}")
        troubled = report.errors or report.unanswered
        retry = (
            FIRST_RETRY_SECONDS if self._pause == ROUND_SECONDS else min(2 * self._pause, ROUND_SECONDS - 1)
        )
        self._pause = retry if troubled else ROUND_SECONDS

    def _complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            self._note(text)

    def _run(self) -> None:
        while True:
            self._wanted.wait(self._pause + 1)
            self._wanted.clear()
            if self._closing:
                return
            try:
                self.tend_now()
            except (OSError, CampaignError) as error:
                self._complain(f"Cannot tend the chain just now: {error}")

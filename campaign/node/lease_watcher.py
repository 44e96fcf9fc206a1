"""Ends a node's ranks once a newer lease exists, so that two attempts never write at once."""

from __future__ import annotations

import logging
import time

from campaign.node import storage
from campaign.node.ranks import NodeRanks

LOOK_SECONDS = 1
MISSED_BEATS = 3  # before a node stops relying on the supervisor

log = logging.getLogger(__name__)


def fence_seconds(beat: float) -> float:
    """How long after a new lease appears an old rank on a running node may still write."""
    return MISSED_BEATS * beat + 2 * LOOK_SECONDS


class SupervisorContact:
    """When an agent last heard from the supervisor, and where that is."""

    def __init__(self) -> None:
        self.address: str | None = None  # once it has answered
        self.heard_at = time.monotonic()  # from its heartbeat thread, which answers every beat
        self.confirmed_at = self.heard_at  # from its main thread, which confirms the lease

    def heard(self, lease_confirmed: bool) -> None:
        self.heard_at = time.monotonic()
        if lease_confirmed:
            self.confirmed_at = self.heard_at


class LeaseWatcher:
    """Reads the lease only while the supervisor does not confirm it, which spares the metadata server.

    A lease that cannot be read proves nothing: the ranks run on, and it is read again a second later.
    """

    def __init__(self, ranks: NodeRanks, contact: SupervisorContact, beat: float) -> None:
        self._ranks, self._contact, self._beat = ranks, contact, beat
        self._unreadable = False

    def run(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            if time.monotonic() - self._contact.confirmed_at > MISSED_BEATS * self._beat:
                self.look()

    def look(self) -> None:
        for attempt_id, next_lease in self._ranks.next_leases().items():
            try:
                superseded = storage.exists(next_lease)
            except OSError as error:
                level = logging.DEBUG if self._unreadable else logging.WARNING
                log.log(level, "The lease cannot be read, so the ranks run on: %s", error)
                self._unreadable = True
                continue
            self._unreadable = False
            if superseded:
                log.info("Ending the ranks of attempt %s, as there is a newer lease.", attempt_id)
                self._ranks.end([attempt_id])

"""Ends a job whose head node is lost or whose supervisor is stuck, lest it idle until walltime."""

from __future__ import annotations

import logging
import socket
import subprocess
import time

from campaign.node import threads
from campaign.node.diagnostics import ignoring
from campaign.node.lease_watcher import LOOK_SECONDS, MISSED_BEATS, SupervisorContact

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import AgentsFile

STALLED_SUPERVISOR_SECONDS = 1800  # on a head node that still answers

log = logging.getLogger(__name__)


class HeadMonitor:
    """Runs on the two nodes after the head, and calls the job's failover command when a timer runs out.

    One timer runs while neither the supervisor nor the head's agent answers: the head is lost. The other
    runs while the supervisor's main thread does not confirm the lease: it is stuck, even if its heartbeat
    thread still answers. Both add up looks and not clock time, so a frozen node blames nobody.
    """

    def __init__(self, job: AgentsFile, host: str, contact: SupervisorContact) -> None:
        self._job, self._host, self._contact = job, host, contact
        self._active = host in job["guards"]
        self._head_silent = self._supervisor_stalled = 0.0

    def start(self) -> None:
        if self._active:
            threads.start_thread("head monitor", self._run, restart=True)
        if self._host == self._job["head"] and self._job["guards"]:
            with ignoring("listen for the nodes that monitor the head"):
                listener = socket.create_server(("", self._job["echo_port"]))
                threads.start_thread("echo", lambda: _echo(listener), restart=True)

    def stop(self) -> None:
        """For when the scheduler is ending the job already."""
        self._active = False

    def _run(self) -> None:
        while self._active:
            time.sleep(LOOK_SECONDS)
            self.look()

    def look(self) -> None:
        job, contact, began = self._job, self._contact, time.monotonic()
        if not contact.address:
            return
        overdue = began - MISSED_BEATS * job["beat"]
        head_is_silent = contact.heard_at < overdue and not self._head_answers()
        # A supervisor that names no limit does not confirm the lease between attempts.
        main_thread_at = contact.confirmed_at if "stall_seconds" in job else contact.heard_at
        seconds = LOOK_SECONDS + min(time.monotonic() - began, 2 * LOOK_SECONDS)
        self._head_silent = self._head_silent + seconds if head_is_silent else 0
        self._supervisor_stalled = self._supervisor_stalled + seconds if main_thread_at < overdue else 0

        turn = 1 + job["guards"].index(self._host) / 2  # the second monitor gives the first time to act
        head_is_lost = self._head_silent > turn * job["head_silence"]
        is_stuck = self._supervisor_stalled > job.get("stall_seconds", STALLED_SUPERVISOR_SECONDS)
        if self._active and (head_is_lost or is_stuck):
            self._fail_over(head_is_lost)
            self._head_silent = self._supervisor_stalled = 0

    def _fail_over(self, head_is_lost: bool) -> None:
        log.warning("The %s. Failing over.", "head node is lost" if head_is_lost else "supervisor is stuck")
        lost = ["--lost", self._job["head"]] if head_is_lost else []
        subprocess.run([*self._job["rescue"], "--witness", self._host, *lost], stdin=subprocess.DEVNULL)

    def _head_answers(self) -> bool:
        """Whether the head node runs: then only the supervisor has stalled, and nobody is to blame."""
        try:
            with socket.create_connection((self._contact.address, self._job["echo_port"]), timeout=1) as head:
                return bool(head.recv(1))
        except OSError as error:
            log.debug("The head's agent does not answer: %s", error)
            return isinstance(error, ConnectionRefusedError)


def _echo(listener: socket.socket) -> None:
    """A frozen node's kernel still accepts connections, so life is shown by a byte."""
    while True:
        with ignoring("answer a node that monitors the head"), listener.accept()[0] as caller:
            caller.send(b".")

"""What a node does when the supervisor falls silent: guard the lease, and end a job that lost its head."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import threading
import time
from typing import Any

from campaign.node.ranks import Ranks

LOOK_SECONDS = 1
MISSED_BEATS = 3  # before a node reads the lease for itself
STALLED_SUPERVISOR_SECONDS = 1800  # on a head node that still answers


def fence_seconds(beat: float) -> float:
    """How long after a new lease appears an old rank on a running node may still write."""
    return MISSED_BEATS * beat + 2 * LOOK_SECONDS


class Sentry:
    def __init__(self, job: dict[str, Any], host: str, ranks: Ranks) -> None:
        self.job = job
        self.host = host
        self.ranks = ranks
        self.supervisor_address: str | None = None
        self._heard = self._vouched = time.monotonic()
        self._guards = host in job["guards"]

    def start(self) -> None:
        threading.Thread(target=self._guard_lease, daemon=True).start()
        if self._guards:
            threading.Thread(target=self._guard_head, daemon=True).start()
        if self.host == self.job["head"] and self.job["guards"]:
            with contextlib.suppress(OSError):
                listener = socket.create_server(("", self.job["echo_port"]))
                threading.Thread(target=_echo, args=(listener,), daemon=True).start()

    def heard_supervisor(self, vouched: bool) -> None:
        """`vouched`: it has just read the lease, so this node need not."""
        self._heard = time.monotonic()
        if vouched:
            self._vouched = self._heard

    def stand_down(self) -> None:
        """The scheduler is ending the job already."""
        self._guards = False

    def report_unheard(self) -> bool:
        """Say by the disk that this node lives but cannot get through. False once the job is over."""
        if not os.path.exists(self.job["file"]):
            return False
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(self.job["unheard"], self.host))
        return True

    def _guard_lease(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            if time.monotonic() - self._vouched > MISSED_BEATS * self.job["beat"]:
                leases = {member.mark: member.hello.get("next_lease") for member in self.ranks.members[::-1]}
                self.ranks.end(mark for mark, newer in leases.items() if newer and os.path.exists(newer))

    def _guard_head(self) -> None:
        """Counts looks and not seconds, so that a node that was itself frozen accuses nobody."""
        patience = self.job["head_silence"] * (1 + self.job["guards"].index(self.host) / 2)
        head_silent = supervisor_silent = 0.0
        while self._guards:
            time.sleep(LOOK_SECONDS)
            if (
                not self.supervisor_address
                or time.monotonic() - self._heard < MISSED_BEATS * self.job["beat"]
            ):
                head_silent = supervisor_silent = 0
                continue
            began = time.monotonic()
            answered = self._head_answers()
            look = LOOK_SECONDS + min(time.monotonic() - began, 2 * LOOK_SECONDS)
            supervisor_silent += look
            head_silent = 0 if answered else head_silent + look
            if self._guards and (head_silent > patience or supervisor_silent > STALLED_SUPERVISOR_SECONDS):
                lost = ["--lost", self.job["head"]] if head_silent > patience else []
                subprocess.run([*self.job["rescue"], "--witness", self.host, *lost], stdin=subprocess.DEVNULL)
                head_silent = supervisor_silent = 0

    def _head_answers(self) -> bool:
        """Whether the head node runs: then only the supervisor has stalled, and nobody is to blame."""
        try:
            with socket.create_connection(
                (self.supervisor_address, self.job["echo_port"]), timeout=1
            ) as head:
                return bool(head.recv(1))
        except ConnectionRefusedError:
            return True
        except OSError:
            return False


def _echo(listener: socket.socket) -> None:
    """A frozen node's kernel still accepts connections, so life is shown by a byte."""
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.send(b".")

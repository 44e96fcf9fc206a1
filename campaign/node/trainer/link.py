"""Sends a trainer's reports to its node's agent, and its messages to the log. It never waits or raises."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import socket
import threading
import time

from .protocol import TrainerReport, read_settings

_MOST_UNSENT = 1000  # reports that are kept while the agent is away
_REDIAL_SECONDS = 1


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # there is nowhere left to report it
        os.write(2, f"[campaign] {text}\n".encode(errors="replace"))


def debug(text: str) -> None:
    if os.environ.get("CAMPAIGN_LOG_LEVEL", "").strip().lower() == "debug":
        say(text)


def this_host() -> str:
    return os.environ.get("CAMPAIGN_HOST") or socket.gethostname()


def _line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


class AgentLink:
    """One connection, made when there is something to send. An agent that dies is replaced and redialled."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        """Forget the connection and all that is unsent, as a forked process must."""
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._unsent: collections.deque[bytes] = collections.deque(maxlen=_MOST_UNSENT)
        self._begun = b""  # the rest of a line that is partly sent
        self._hello = b""
        self._dial_at = 0.0

    def send(self, report: TrainerReport) -> None:
        with self._lock:
            line = _line(report)
            self._unsent.append(line)
            try:
                self._flush()
            except BlockingIOError:
                debug("The agent is slow to read the trainer's reports.")
            except OSError as error:
                debug(f"Could not report to the agent: {error!r}")
                self._socket = None
            if report["kind"] == "hello":
                self._hello = line

    def _flush(self) -> None:
        agent = self._socket or self._dial()
        while agent and (self._begun or self._unsent):
            self._begun = self._begun or self._unsent.popleft()
            self._begun = self._begun[agent.send(self._begun, getattr(socket, "MSG_NOSIGNAL", 0)) :]

    def _dial(self) -> socket.socket | None:
        prefix = os.environ.get("CAMPAIGN_AGENT")
        if not prefix or time.monotonic() < self._dial_at or not read_settings():
            return None
        # Ranks that a script started on other nodes inherit its CAMPAIGN_HOST, so try the real name too.
        for host in (this_host(), os.uname().nodename.lower().partition(".")[0]):
            agent = socket.socket(socket.AF_UNIX)
            agent.setblocking(False)
            address = f"{prefix}-{host}"
            if agent.connect_ex("\0" + address[1:] if address.startswith("@") else address) == 0:
                key, mark = (os.environ.get(f"CAMPAIGN_{name}") for name in ("AGENT_KEY", "ATTEMPT_MARK"))
                self._socket = agent
                self._begun = _line({"is": "trainer", "key": key, "mark": mark}) + self._hello
                return agent
            agent.close()
        self._dial_at = time.monotonic() + _REDIAL_SECONDS
        return None


report = AgentLink().send


def warn(topic: str, text: str) -> None:
    """The job logs it, shows it in `status` and notifies. It is not taken for the cause of a failure."""
    report({"kind": "warning", "topic": topic, "text": text})

"""A trainer's connections to its node's agent, and its messages to the log. Training never waits for them."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable

from .protocol import FailureOrder, TrainerReport, read_settings

_MOST_UNSENT = 1000  # reports that are kept while the agent is away
_REDIAL_SECONDS = 1
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # there is nowhere left to report it
        os.write(2, f"[campaign] {text}\n".encode(errors="replace"))


def debug(text: str) -> None:
    if os.environ.get("CAMPAIGN_LOG_LEVEL", "").strip().lower() == "debug":
        say(text)


def this_host() -> str:
    return os.environ.get("CAMPAIGN_HOST") or socket.gethostname()


def host_names() -> tuple[str, str]:
    """Ranks that a script started on other nodes inherit its CAMPAIGN_HOST, so the real name comes too."""
    return this_host(), os.uname().nodename.lower().partition(".")[0]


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
            self._try_flush()
            if report["kind"] == "hello":
                self._hello = line

    def send_whole(self, report: TrainerReport) -> None:
        """For a report that no other may follow: this alone waits, for the agent to take all of it."""
        self.send(report)
        while self._socket and (self._begun or self._unsent):
            time.sleep(0.01)
            with self._lock:
                self._try_flush()

    def _try_flush(self) -> None:
        try:
            self._flush()
        except BlockingIOError:
            debug("The agent is slow to read the trainer's reports.")
        except OSError as error:
            debug(f"Could not report to the agent: {error!r}")
            self._socket = None

    def _flush(self) -> None:
        agent = self._socket or self._dial()
        while agent and (self._begun or self._unsent):
            self._begun = self._begun or self._unsent.popleft()
            self._begun = self._begun[agent.send(self._begun, _NO_SIGNAL) :]

    def _dial(self) -> socket.socket | None:
        if time.monotonic() < self._dial_at:
            return None
        if agent := _connect():
            self._socket, self._begun = agent, _greeting() + self._hello
        else:
            self._dial_at = time.monotonic() + _REDIAL_SECONDS
        return agent


class OrderListener:
    """Hands the job's orders for one rank to `obey`, on a thread and a connection of its own."""

    def __init__(self, rank: int, obey: Callable[[FailureOrder], None]) -> None:
        self._rank, self._obey = rank, obey
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        # The hook leaves threads named `checkpoint*` out of a rank's stack.
        threading.Thread(target=self._listen, name="checkpoint-orders", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if agent := self._socket:
            with contextlib.suppress(OSError):  # the agent has hung up first
                agent.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        while not self._closed.is_set():
            agent = self._socket = _connect()
            try:
                if agent and not self._closed.is_set():
                    agent.setblocking(True)
                    agent.sendall(_greeting(orders_for=self._rank), _NO_SIGNAL)
                    with agent.makefile("rb") as lines:
                        for line in lines:
                            self._obey(json.loads(line))
            except (OSError, ValueError) as error:
                debug(f"Could not hear the agent: {error!r}")
            if agent:
                agent.close()
            self._closed.wait(_REDIAL_SECONDS)


def _connect() -> socket.socket | None:
    prefix = os.environ.get("CAMPAIGN_AGENT")
    if not prefix or not read_settings():
        return None
    for host in host_names():
        agent = socket.socket(socket.AF_UNIX)
        agent.setblocking(False)
        address = f"{prefix}-{host}"
        if agent.connect_ex("\0" + address[1:] if address.startswith("@") else address) == 0:
            return agent
        agent.close()
    return None


def _greeting(**more: int) -> bytes:
    key, mark = (os.environ.get(f"CAMPAIGN_{name}") for name in ("AGENT_KEY", "ATTEMPT_MARK"))
    return _line({"is": "trainer", "key": key, "mark": mark, **more})


_link = AgentLink()
report, report_whole = _link.send, _link.send_whole


def warn(topic: str, text: str) -> None:
    """The job logs it, shows it in `status` and notifies. It is not taken for the cause of a failure."""
    report({"kind": "warning", "topic": topic, "text": text})

"""Messages between ranks, agents and the supervisor: one JSON object a line. `messages` has the types."""

from __future__ import annotations

import json
import socket

TYPE_CHECKING = False  # shims import this, and `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

Message = dict[str, "Any"]  # as it was received, before its type is known

LONGEST_MESSAGE = 4 << 20


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Channel:
    """A socket that never blocks. A peer that stops reading, or talks nonsense, closes it."""

    def __init__(self, sock: socket.socket, longest: int = LONGEST_MESSAGE) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.longest = longest
        self.broken = False
        self._problem: str | None = None
        self._incoming = bytearray()
        self._outgoing = b""

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, message: Mapping[str, object]) -> None:
        self.write(encode(message))

    def write(self, line: bytes) -> bool:
        self._outgoing += line
        return self.flush()

    def flush(self) -> bool:
        """Send what the socket takes now. True when nothing is left."""
        try:
            while self._outgoing:
                self._outgoing = self._outgoing[self.sock.send(self._outgoing) :]
        except BlockingIOError:
            self.broken |= len(self._outgoing) > LONGEST_MESSAGE
        except OSError:
            self.broken, self._outgoing = True, b""
        return not self._outgoing

    def receive(self) -> list[Message]:
        try:
            data = self.sock.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self._incoming += data
        lines: list[bytearray] = []
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
        self.broken |= not data
        if len(self._incoming) > self.longest:
            self.broken, self._problem = True, f"it is longer than {self.longest} bytes"
        messages = []
        for line in lines:
            try:
                message = json.loads(line.decode())
            except (ValueError, RecursionError):
                self.broken, self._problem = True, f"it is not JSON ({len(line)} bytes)"
                break
            if isinstance(message, dict):
                messages.append(message)
            else:
                self._problem = "it is not a JSON object"
        return messages

    def take_problem(self) -> str | None:
        """What was wrong with a message that `receive` could not read, for the owner to log."""
        problem, self._problem = self._problem, None
        return problem


def agent_address(prefix: str, host: str) -> str:
    """Where a host's ranks find their agent. A leading `@` is Linux's namespace without files."""
    address = f"{prefix}-{host}"
    return "\0" + address[1:] if address.startswith("@") else address

"""What a warm parent and a shim tell each other. A request carries the rank's stdin, stdout and stderr."""

from __future__ import annotations

import json
import os
import resource
import socket
import struct

from campaign.node.diagnostics import debug
from campaign.node.wire import Message, agent_address, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import WarmPlan

PADDING = "CAMPAIGN_ROOM"  # a variable of the parent's; see `rank.ProcessTitle`
LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


def address(warm: WarmPlan, host: str) -> str:
    """Virtual nodes share one parent."""
    return agent_address(warm["address"], "all" if warm["shared"] else host)


def is_own_user(peer: socket.socket) -> bool:
    """An abstract address has no permissions, and a parent runs whatever it is asked to."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


def send_request(peer: socket.socket, request: Message, stdio: list[int]) -> None:
    socket.send_fds(peer, [b" "], stdio)
    peer.sendall(encode(request))


def receive_request(peer: socket.socket) -> tuple[Message, list[int]] | None:
    """None if the shim has gone."""
    stdio: list[int] = []
    try:
        peer.settimeout(5)
        if is_own_user(peer):
            stdio = socket.recv_fds(peer, 1, 3)[1]
            with peer.makefile("rb") as lines:
                return json.loads(lines.readline()), stdio
    except (OSError, ValueError) as error:
        debug(f"Could not read a shim's request: {error!r}")
        for descriptor in stdio:
            os.close(descriptor)
    return None


def tell(peer: socket.socket, message: Message) -> bool:
    try:
        peer.sendall(encode(message), socket.MSG_NOSIGNAL)
    except OSError as error:
        debug(f"Could not answer a shim: {error!r}")
        return False
    return True

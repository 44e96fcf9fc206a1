"""What a trainer that imports this package tells its job, by way of the node's agent."""

from __future__ import annotations

import os
import socket

from campaign.node.diagnostics import ignoring
from campaign.node.names import short_host
from campaign.node.variables import ATTEMPT_ID_VARIABLE
from campaign.node.wire import agent_address, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.messages import SaveHello, StorageWaitHello


def report_save(stall: float) -> None:
    """Called by one rank for each save, with the seconds that training stood still. Never waits."""
    message: SaveHello = {
        "is": "saved",
        "key": os.environ.get("CAMPAIGN_AGENT_KEY", ""),
        "mark": os.environ.get(ATTEMPT_ID_VARIABLE, ""),
        "pid": os.getpid(),
        "stack_signal": 0,
        "stall": stall,
    }
    _send(message, "a save")


def report_storage_wait() -> None:
    """Called every few seconds by a rank that waits out a storage outage, so that the watchdog waits too."""
    message: StorageWaitHello = {
        "is": "storage-wait",
        "key": os.environ.get("CAMPAIGN_AGENT_KEY", ""),
        "mark": os.environ.get(ATTEMPT_ID_VARIABLE, ""),
        "pid": os.getpid(),
        "stack_signal": 0,
    }
    _send(message, "a wait for storage")


def _send(message: SaveHello | StorageWaitHello, what: str) -> None:
    if "CAMPAIGN_AGENT" not in os.environ:
        return
    # Ranks that a script started on other nodes inherit its CAMPAIGN_HOST, so try the real name too.
    for host in (os.environ.get("CAMPAIGN_HOST", ""), short_host(os.uname().nodename)):
        with ignoring(f"report {what} to the agent of {host}"), socket.socket(socket.AF_UNIX) as agent:
            agent.setblocking(False)
            agent.connect(agent_address(os.environ["CAMPAIGN_AGENT"], host))
            agent.sendall(encode(message), getattr(socket, "MSG_NOSIGNAL", 0))
            return

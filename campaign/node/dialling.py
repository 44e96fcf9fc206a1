"""How an agent reaches its supervisor, and what it does while it cannot."""

from __future__ import annotations

import logging
import os
import socket
import time
from typing import TYPE_CHECKING

from campaign.node import storage
from campaign.node.lease_watcher import SupervisorContact
from campaign.node.wire import Channel

if TYPE_CHECKING:
    from campaign.node.launch_files import AgentsFile

log = logging.getLogger(__name__)


def dial_supervisor(job: AgentsFile, host: str, contact: SupervisorContact) -> Channel | None:
    """Keep trying until it answers. None once the job is over."""
    level = logging.INFO
    while True:
        known = contact.address
        for name in [known] if known else job["supervisor"]:
            try:
                sock = socket.create_connection((name, job["port"]), timeout=3)
            except OSError as error:
                log.log(level, "Cannot reach the supervisor at %s:%s: %s", name, job["port"], error)
                if known and isinstance(error, ConnectionRefusedError):
                    return None  # it has answered there before, so it is dead
            else:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                contact.address = sock.getpeername()[0]
                return Channel(sock)
        if not known and not _report_no_heartbeat(job, host):
            return None
        level = logging.DEBUG
        time.sleep(1)


def _report_no_heartbeat(job: AgentsFile, host: str) -> bool:
    """Say by the disk that this node lives but cannot get through. False once the job is over."""
    try:
        if not storage.exists(job["file"]):
            return False
        os.mkdir(os.path.join(job["unheard"], host))
    except OSError as error:
        log.debug("Did not report that this node has no heartbeat: %s", error)
    return True

"""Forked ranks reach torch's store together, and one that dials too early is put off for half a second.

The heartbeat hook takes a rank in a file of this name to be waiting for the others.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import sys
import time
from typing import Any

LONGEST_WAIT_SECONDS = 10  # after that, torch's own retries are as good


def dial_when_listening() -> None:
    """Rank 0 makes the store, as ever. The others now wait until it is there."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create: Any = getattr(module, "_create_c10d_store", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_when_listening(hostname: str, port: int, rank: int, *rest: Any, **named: Any) -> Any:
        if rank:
            _await_listener(hostname, port)
        return create(hostname, port, rank, *rest, **named)

    module._create_c10d_store = create_when_listening


def _await_listener(hostname: str, port: int) -> None:
    began = time.monotonic()
    with contextlib.suppress(OSError, OverflowError):  # torch has better words for any other failure
        while (waited := time.monotonic() - began) < LONGEST_WAIT_SECONDS:
            try:
                socket.create_connection((hostname, port), timeout=1).close()
                return
            except ConnectionRefusedError:
                time.sleep(0.001 + waited / 20)

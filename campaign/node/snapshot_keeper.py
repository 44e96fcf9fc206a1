"""Keeps ranks' snapshots in a node's memory, so that they outlive the ranks.

A snapshot's part is a file in shared memory that has no name. A rank hands its descriptor to the node's
agent. So no other user can reach it, and the kernel frees it when the agent ends, however that happens.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from campaign.node import threads
from campaign.node.diagnostics import ignoring
from campaign.node.warm.link import is_own_user
from campaign.node.wire import agent_address

_LONGEST_MESSAGE = 1 << 20
_ANSWER_SECONDS = 60


class PartLabel(NamedTuple):
    """Names one rank's part of a snapshot."""

    attempt: int  # that has stored it
    step: int
    owner: str  # the stage and its generation
    ranks: int
    checkpoint: int  # the step of the last one before it, or 0
    rank: int
    size: int
    xxh3_128: str

    @property
    def snapshot(self) -> tuple[int, int]:
        """The same for all parts of a snapshot, and greater for a newer one."""
        return self.attempt, self.step


def _address(prefix: str, host: str) -> str:
    return agent_address(f"{prefix}.snapshots", host)


def _send(peer: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(peer, [json.dumps(message).encode()], descriptors)


def _receive(peer: socket.socket) -> tuple[Any, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(peer, _LONGEST_MESSAGE, 1)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not data:
        raise ConnectionResetError
    return json.loads(data), descriptors


class SnapshotKeeper:
    """The agent's side. Each request has a connection and a thread, so a frozen rank holds nobody up."""

    def __init__(self, prefix: str, host: str) -> None:
        self._prefix, self._host = prefix, host
        self._parts: dict[PartLabel, int] = {}  # their descriptors
        self._lock = threading.Lock()

    def start(self) -> None:
        """Does nothing where addresses are files: those systems have no /dev/shm either."""
        if self._prefix.startswith("@"):
            with ignoring("listen for snapshots"):
                listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                listener.bind(_address(self._prefix, self._host))
                listener.listen(1024)
                threads.start_thread("snapshots", lambda: self._accept(listener), restart=True)

    def drop_before(self, attempt: int) -> None:
        self._drop(lambda label: label.attempt < attempt)

    def _drop(self, is_unwanted: Callable[[PartLabel], bool]) -> None:
        with self._lock:
            for label in [label for label in self._parts if is_unwanted(label)]:
                self._free(self._parts.pop(label))

    def _free(self, descriptor: int) -> None:
        """Emptied first, since a data loader that was forked at the wrong moment holds it open too."""
        if not any(os.path.sameopenfile(descriptor, other) for other in self._parts.values()):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            self._serve_apart(listener.accept()[0])

    def _serve_apart(self, peer: socket.socket) -> None:
        def serve() -> None:
            with ignoring("answer a rank about snapshots"), peer:
                peer.settimeout(_ANSWER_SECONDS)
                if is_own_user(peer):
                    self._answer(peer, *_receive(peer))

        threads.start_thread("snapshots", serve)

    def _answer(self, peer: socket.socket, request: dict[str, Any], descriptors: list[int]) -> None:
        if request["do"] == "keep-only":
            self._drop(lambda label: list(label.snapshot) != request["snapshot"])
            _send(peer, None)
        with self._lock:
            if request["do"] == "list":
                _send(peer, [self._host, list(self._parts)])
            elif request["do"] == "get":
                found = self._parts.get(PartLabel(*request["label"]))
                _send(peer, None, [] if found is None else [found])
            elif request["do"] == "put":
                replaced = self._parts.get(label := PartLabel(*request["label"]))
                self._parts[label] = descriptors[0]
                if replaced is not None:
                    self._free(replaced)
                _send(peer, None)


class NodeMemory:
    """A rank's side. Every call raises OSError if the agent is away."""

    def __init__(self, prefix: str, hosts: Sequence[str]) -> None:
        """`hosts` are the names that this node may go by."""
        self._addresses = [_address(prefix, host) for host in hosts]

    def contents(self) -> tuple[str, list[PartLabel]]:
        """The node's name, and the parts that it holds."""
        (host, labels), _ = self._ask({"do": "list"})
        return host, [PartLabel(*label) for label in labels]

    def get(self, label: PartLabel) -> int | None:
        """A descriptor for the caller to close. Others share its position, so read with `pread`."""
        _, descriptors = self._ask({"do": "get", "label": label})
        return descriptors[0] if descriptors else None

    def put(self, label: PartLabel, descriptor: int) -> None:
        self._ask({"do": "put", "label": label}, [descriptor])

    def keep_only(self, snapshot: tuple[int, int] | None) -> None:
        self._ask({"do": "keep-only", "snapshot": snapshot})

    def _ask(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> tuple[Any, list[int]]:
        for address in self._addresses:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
                agent.settimeout(_ANSWER_SECONDS)
                with contextlib.suppress(ConnectionRefusedError):  # it may listen under the next name
                    agent.connect(address)
                    if is_own_user(agent):  # what it hands over is unpickled
                        _send(agent, request, descriptors)
                        return _receive(agent)
        raise ConnectionRefusedError

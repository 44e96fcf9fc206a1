"""The supervisor's end of the agents' connections. Its thread never touches the disk."""

import collections
import contextlib
import hmac
import itertools
import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from campaign.node.wire import LONGEST_MESSAGE, Channel, Message, encode
from campaign.policy.diagnose import RankExit

_LONGEST_HELLO = 4096
_HELLO_SECONDS = 30
_VOUCH_SECONDS = 1.5
_MOST_LAST_WORDS = 8 << 20  # characters of stderr in one attempt; a hundred thousand ranks can fail at once
_REST_SECONDS_PER_NODE = 2e-6  # a short rest lets many beats share one wake-up

Digest = Callable[[str, Any], Any]  # from a host and its answer to what is kept of it


class AwakeClock:
    """Counts only the time in which its owner ran, so that its own stall is held against nobody."""

    def __init__(self, longest_tick: float = 2) -> None:
        self.now = 0.0
        self._longest_tick = longest_tick
        self._last = time.monotonic()

    def tick(self) -> float:
        before, self._last = self._last, time.monotonic()
        self.now += min(self._last - before, self._longest_tick)
        return self.now


class Beat(NamedTuple):
    collectives: int
    counting: int  # ranks that count them
    waited: float  # the least share of time that one of those spent in them


@dataclass(slots=True)
class Node:
    channel: Channel
    address: str
    heard: float
    host: str | None = None  # known once it has shown the job's key
    beat: Beat | None = None


class HeartbeatServer:
    def __init__(self, hosts: Collection[str], key: str, interface: str) -> None:
        self.news = threading.Event()  # something has happened that the main loop should see
        self.exits: list[RankExit] = []
        self.ranks_started = 0
        self.remarks: collections.deque[tuple[str, float, Message]] = (
            collections.deque()
        )  # from shims, and when
        self._hosts, self._key = frozenset(hosts), key.encode()
        self._mark = ""
        self._vouched = 0.0
        self._nodes: dict[str, Node] = {}
        self._strangers: list[Node] = []
        self._backlog: dict[int, Node] = {}
        self._replies: dict[int, tuple[dict[str, Any], Digest | None]] = {}
        self._lost: dict[str, float] = {}  # when each connection broke that has not come back
        self._interrupted: set[str] = set()  # hosts that connected in the middle of this attempt
        self._last_words = 0
        self._note = self._encode_note()
        self._ids = itertools.count()
        self._clock = AwakeClock()
        self._changed = threading.Condition()
        self._closed = False
        _allow_descriptors(len(hosts) + 256)
        self._listener = socket.create_server((interface, 0), backlog=4096)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="hub", daemon=True)
        self._thread.start()

    def begin_attempt(self, mark: str) -> None:
        with self._changed:
            self._mark, self.exits, self.ranks_started = mark, [], 0
            self._interrupted, self._last_words, self._note = set(), 0, self._encode_note()
            for node in self._nodes.values():
                node.beat = None
                self._send(node, self._note[False])

    def _encode_note(self) -> dict[bool, bytes]:
        return {each: encode({"do": "note", "mark": self._mark, "vouched": each}) for each in (False, True)}

    def confirm_lease(self) -> None:
        """The lease has just been read and is ours, so the nodes need not read it."""
        self._vouched = time.monotonic()

    def nodes(self) -> dict[str, Node]:
        """The agents that are connected."""
        with self._changed:
            return dict(self._nodes)

    def silent(self, longer_than: float) -> set[str]:
        with self._changed:
            since = self._clock.now - longer_than
            return {host for host, node in self._nodes.items() if node.heard < since}

    def lost(self, longer_than: float) -> set[str]:
        with self._changed:
            return {host for host, when in self._lost.items() if self._clock.now - when >= longer_than}

    def hears_all(self, hosts: Collection[str]) -> bool:
        with self._changed:
            whole = len(self._nodes) == len(self._hosts) or all(host in self._nodes for host in hosts)
            return whole and (not self._interrupted or self._interrupted.isdisjoint(hosts))

    def tell(self, hosts: Collection[str], request: Message) -> None:
        line = encode(request)
        with self._changed:
            for host in self._nodes.keys() & hosts:
                self._send(self._nodes[host], line)

    def ask(
        self,
        hosts: Collection[str],
        request: Message,
        timeout: float,
        silence: float,
        digest: Digest | None = None,
    ) -> dict[str, Any]:
        """The answers of the hosts that give one. Does not wait for those that have fallen silent."""
        with self._changed:
            number = next(self._ids)
            answers: dict[str, Any] = {}
            self._replies[number] = (answers, digest)
            self.tell(hosts, {**request, "id": number})
            deadline, awaited = self._clock.now + timeout, list(hosts)
            while awaited and self._clock.now < deadline:
                node = self._nodes.get(awaited[-1])
                if awaited[-1] in answers or node is None or self._clock.now - node.heard > silence:
                    awaited.pop()
                else:
                    self._changed.wait(0.25)
            return self._replies.pop(number)[0]

    def dismiss(self, host: str) -> None:
        """Should the agent wake up again, it ends its ranks and leaves."""
        with self._changed:
            if node := self._nodes.get(host):
                self._send(node, encode({"do": "quit"}))
                self._drop(node)
            self._lost.pop(host, None)

    def close(self) -> None:
        for host in self.nodes():
            self.dismiss(host)
        self._closed = True
        self._listener.close()

    def _serve(self) -> None:
        while not self._closed:
            ready = self._selector.select(0.25)
            with self._changed:
                now = self._clock.tick()
                for key, _ in ready:
                    if key.data:
                        self._read(key.data)
                    else:
                        self._accept()
                self._backlog = {fd: node for fd, node in self._backlog.items() if not node.channel.flush()}
                self._strangers = [
                    node for node in self._strangers if not node.host and not node.channel.broken
                ]
                for node in self._strangers:
                    if now - node.heard > _HELLO_SECONDS:
                        self._drop(node)
                self._changed.notify_all()
            time.sleep(_REST_SECONDS_PER_NODE * len(self._nodes))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for _ in range(1000):
                sock, (address, _) = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                node = Node(Channel(sock, _LONGEST_HELLO), address, self._clock.now)
                self._selector.register(sock, selectors.EVENT_READ, node)
                self._strangers.append(node)

    def _read(self, node: Node) -> None:
        try:
            for message in node.channel.receive():
                self._handle(node, message)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            node.channel.broken = True
        if node.channel.broken:
            self._drop(node)

    def _handle(self, node: Node, message: Message) -> None:
        if node.host is None:
            self._admit(node, message)
            return
        node.heard = self._clock.now
        kind = message["is"]
        if kind == "reply":
            answers, digest = self._replies.get(message["id"], ({}, None))
            answers[node.host] = digest(node.host, message["value"]) if digest else message["value"]
        elif kind == "beat":
            if message["mark"] == self._mark and message["counting"]:
                node.beat = Beat(
                    int(message["collectives"]), int(message["counting"]), float(message["waited"])
                )
            self._send(node, self._note[time.monotonic() - self._vouched < _VOUCH_SECONDS])
        elif message["mark"] != self._mark:
            return
        elif kind == "started":
            self.ranks_started += 1
        elif kind == "remark":
            self.remarks.append((node.host, time.monotonic(), message))
            self.news.set()
        elif kind == "exit":
            words = str(message["stderr"]) if self._last_words < _MOST_LAST_WORDS else ""
            self._last_words += len(words)
            self.exits.append(RankExit(node.host, int(message["rank"]), int(message["status"]), words))
            self.news.set()

    def _admit(self, node: Node, hello: Message) -> None:
        if not hmac.compare_digest(str(hello["key"]).encode(), self._key) or hello["host"] not in self._hosts:
            raise ValueError("not an agent of this job")
        if earlier := self._nodes.get(hello["host"]):
            self._drop(earlier)
        node.host, node.channel.longest = hello["host"], LONGEST_MESSAGE
        self._nodes[hello["host"]] = node
        self._lost.pop(hello["host"], None)
        if self._mark:
            self._interrupted.add(hello["host"])
        self._send(node, self._note[False])
        self.news.set()

    def _send(self, node: Node, line: bytes) -> None:
        if not node.channel.write(line):
            self._backlog[node.channel.fileno()] = node

    def _drop(self, node: Node) -> None:
        node.channel.broken = True
        if node.channel.fileno() >= 0:
            self._backlog.pop(node.channel.fileno(), None)
            self._selector.unregister(node.channel.sock)
            node.channel.sock.close()
        if node.host and self._nodes.get(node.host) is node:
            del self._nodes[node.host]
            self._lost[node.host] = self._clock.now


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

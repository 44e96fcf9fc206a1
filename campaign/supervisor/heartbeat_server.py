"""The supervisor's end of the agents' connections: their beats, our requests and their replies."""

import collections
import hmac
import itertools
import logging
import resource
import selectors
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

from campaign.base import clock, liveness
from campaign.node import messages, threads
from campaign.node.wire import LONGEST_MESSAGE, Channel, encode
from campaign.supervisor.attempt_reports import AttemptReports
from campaign.supervisor.awake_clock import AwakeClock

_THREAD = "heartbeat server"
_LONGEST_HELLO = 4096
_HELLO_SECONDS = 30
_CONFIRMATION_SECONDS = 1.5  # for which a confirmation of the lease holds
_REST_SECONDS_PER_NODE = 2e-6  # a short rest lets many beats share one wake-up

log = logging.getLogger(__name__)

Decoder = Callable[[str, Any], Any]  # from a host and its answer to what is kept of it


@dataclass(slots=True)
class AgentConnection:
    channel: Channel
    address: str
    heard: float
    host: str | None = None  # known once it has shown the job's key


@dataclass(slots=True)
class _Question:
    decode: Decoder | None
    answers: dict[str, Any]
    failed: set[str]  # hosts that have said that they have no answer


class HeartbeatServer:
    """Serves every agent from one thread, which never touches the disk, and so does not log.

    A slow file system therefore cannot make a node look silent. What the thread has to say waits for the
    main thread to call `log_problems`.
    """

    def __init__(self, hosts: Collection[str], key: str, interface: str) -> None:
        self.news = threading.Event()  # something has happened that the main loop should see
        self.signals = 0  # how often agents have said that they had SIGTERM
        self._hosts, self._key = frozenset(hosts), key.encode()
        self._reports = AttemptReports("")
        self._beat_answers = _beat_answers("")
        self._confirmed_at = float("-inf")
        self._agents: dict[str, AgentConnection] = {}
        self._unidentified: list[AgentConnection] = []
        self._backlog: dict[int, AgentConnection] = {}
        self._questions: dict[int, _Question] = {}
        self._lost: dict[str, float] = {}  # when each connection broke that has not come back
        self._problems: collections.deque[tuple[int, str]] = collections.deque(maxlen=20)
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
        threads.start_thread(_THREAD, self._serve, restart=True)

    def begin_attempt(self, attempt_id: str) -> AttemptReports:
        """From now on only this attempt's reports are kept. An empty id stands for none."""
        with self._changed:
            self._reports, self._beat_answers = AttemptReports(attempt_id), _beat_answers(attempt_id)
            for agent in self._agents.values():
                self._send(agent, self._beat_answers[False])
            return self._reports

    def confirm_lease(self) -> None:
        """The lease has just been read and is ours, so the nodes need not read it."""
        self._confirmed_at = clock.monotonic()

    def log_problems(self) -> None:
        while self._problems:
            level, text = self._problems.popleft()
            log.log(level, "%s", text)

    def connections(self) -> dict[str, AgentConnection]:
        with self._changed:
            return dict(self._agents)

    def silent(self, longer_than: float) -> set[str]:
        """Hosts that are connected, but have sent nothing for so long."""
        with self._changed:
            since = self._clock.now - longer_than
            return {host for host, agent in self._agents.items() if agent.heard < since}

    def lost(self, longer_than: float) -> set[str]:
        """Hosts whose connection has been broken for so long."""
        with self._changed:
            return {host for host, when in self._lost.items() if self._clock.now - when >= longer_than}

    def hears_all(self, hosts: Collection[str]) -> bool:
        with self._changed:
            whole = len(self._agents) == len(self._hosts) or all(host in self._agents for host in hosts)
            joined_late = self._reports.joined_late
            return whole and (not joined_late or joined_late.isdisjoint(hosts))

    def tell(self, hosts: Collection[str], request: messages.AgentRequest, number: int = -1) -> None:
        """Send a request without waiting. Nobody awaits the reply to number -1."""
        line = encode({**request, "id": number})
        with self._changed:
            for host in self._agents.keys() & hosts:
                self._send(self._agents[host], line)

    def ask(
        self,
        hosts: Collection[str],
        request: messages.AgentRequest | Callable[[str], messages.AgentRequest],
        timeout: float,
        silence: float,
        decode: Decoder | None = None,
    ) -> dict[str, Any]:
        """The answers of the hosts that give one. Does not wait for those that have fallen silent.

        `request` is the same for all, or a function that makes each host's.
        """
        with self._changed:
            number = next(self._ids)
            question = self._questions[number] = _Question(decode, {}, set())
            if callable(request):
                for host in hosts:
                    self.tell([host], request(host), number)
            else:
                self.tell(hosts, request, number)
            waited, awaited = AwakeClock(), list(hosts)
            while awaited and waited.tick() < timeout:
                host = awaited[-1]
                agent = self._agents.get(host)
                replied = host in question.answers or host in question.failed
                if replied or agent is None or self._clock.now - agent.heard > silence:
                    awaited.pop()
                else:
                    liveness.tick()
                    self._changed.wait(0.25)
            return self._questions.pop(number).answers

    def dismiss(self, host: str) -> None:
        """Should the agent wake up again, it ends its ranks and leaves."""
        with self._changed:
            if agent := self._agents.get(host):
                self.tell([host], {"do": "quit"})
                self._drop(agent)
            self._lost.pop(host, None)

    def close(self) -> None:
        for host in self.connections():
            self.dismiss(host)
        self._closed = True
        self._listener.close()

    def _serve(self) -> None:
        while not self._closed:
            ready = self._selector.select(0.25)
            with self._changed:
                self._clock.tick()
                for key, _ in ready:
                    if key.data:
                        self._read(key.data)
                    else:
                        self._accept()
                self._backlog = {
                    fd: agent for fd, agent in self._backlog.items() if not agent.channel.flush()
                }
                self._drop_unidentified()
                self._changed.notify_all()
            clock.sleep(_REST_SECONDS_PER_NODE * len(self._agents))

    def _accept(self) -> None:
        try:
            for _ in range(1000):
                sock, (address, _) = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = AgentConnection(Channel(sock, _LONGEST_HELLO), address, self._clock.now)
                self._selector.register(sock, selectors.EVENT_READ, peer)
                self._unidentified.append(peer)
        except BlockingIOError:
            return  # nobody else is waiting
        except OSError as error:
            self._problems.append((logging.DEBUG, f"A connection could not be accepted: {error}"))

    def _drop_unidentified(self) -> None:
        self._unidentified = [
            each for each in self._unidentified if not each.host and not each.channel.broken
        ]
        for peer in self._unidentified:
            if self._clock.now - peer.heard > _HELLO_SECONDS:
                self._drop(peer)

    def _read(self, agent: AgentConnection) -> None:
        """A lost message costs the connection. The agent dials again, and counts as having joined late."""
        for message in agent.channel.receive():
            try:
                if agent.host:
                    self._handle(agent, agent.host, cast(messages.AgentMessage, message))
                else:
                    self._admit(agent, cast(messages.AgentHello, message))
            except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                self._note_unreadable(agent, repr(error))
                agent.channel.broken = True
            except Exception as error:
                threads.report_failure(_THREAD, error)
                agent.channel.broken = True
            if not agent.host:
                break
        if problem := agent.channel.take_problem():
            self._note_unreadable(agent, problem)
        if agent.channel.broken:
            self._drop(agent)

    def _note_unreadable(self, agent: AgentConnection, why: str) -> None:
        level = logging.WARNING if agent.host else logging.DEBUG  # it may be a port scanner
        self._problems.append(
            (level, f"An unreadable message came from {agent.host or agent.address}: {why:.200}")
        )

    def _handle(self, agent: AgentConnection, host: str, message: messages.AgentMessage) -> None:
        agent.heard = self._clock.now
        if message["is"] == "reply":
            if question := self._questions.get(message["id"]):
                value = message["value"]
                question.answers[host] = question.decode(host, value) if question.decode else value
        elif message["is"] == "failed":
            self._problems.append(
                (logging.WARNING, f"The agent on {host} has no answer: {message['why']:.200}")
            )
            if question := self._questions.get(message["id"]):
                question.failed.add(host)
        else:
            if message["is"] == "beat":
                confirmed = clock.monotonic() - self._confirmed_at < _CONFIRMATION_SECONDS
                self._send(agent, self._beat_answers[confirmed])
                if message.get("signalled"):
                    self.signals += 1
                    self.news.set()
            if message["mark"] == self._reports.attempt_id:
                self._take_report(host, message)

    def _take_report(self, host: str, message: messages.AgentMessage) -> None:
        reports = self._reports
        if message["is"] == "beat":
            reports.add_beat(host, message)
        elif message["is"] == "started":
            reports.ranks_started += 1
        elif message["is"] == "trainer":
            with threads.surviving(_THREAD):  # what a trainer sends must not cost its node's connection
                reports.take_trainer_report(message["report"])
        elif message["is"] == "remark":
            reports.add_notice(host, message)
            self.news.set()
        elif message["is"] == "exit":
            reports.add_exit(host, message)
            self.news.set()
        else:  # from an agent of a later release
            self._problems.append((logging.DEBUG, f"Ignored a message of an unknown kind from {host}."))

    def _admit(self, agent: AgentConnection, hello: messages.AgentHello) -> None:
        host = hello["host"]
        if not hmac.compare_digest(str(hello["key"]).encode(), self._key) or host not in self._hosts:
            raise ValueError("not an agent of this job")
        if earlier := self._agents.get(host):
            self._drop(earlier)
        agent.host, agent.channel.longest = host, LONGEST_MESSAGE
        self._agents[host] = agent
        self._lost.pop(host, None)
        if self._reports.attempt_id:
            self._reports.joined_late.add(host)
        self._send(agent, self._beat_answers[False])
        self.news.set()

    def _send(self, agent: AgentConnection, line: bytes) -> None:
        if not agent.channel.write(line):
            self._backlog[agent.channel.fileno()] = agent

    def _drop(self, agent: AgentConnection) -> None:
        agent.channel.broken = True
        if agent.channel.fileno() >= 0:
            self._backlog.pop(agent.channel.fileno(), None)
            self._selector.unregister(agent.channel.sock)
            agent.channel.sock.close()
        if agent.host and self._agents.get(agent.host) is agent:
            del self._agents[agent.host]
            self._lost[agent.host] = self._clock.now


def _beat_answers(attempt_id: str) -> dict[bool, bytes]:
    """Encoded once, with the lease confirmed and without, since thousands are sent each second."""
    return {
        confirmed: encode(messages.BeatAnswer(do="note", mark=attempt_id, vouched=confirmed))
        for confirmed in (False, True)
    }


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

"""One per node for a whole job: gathers its ranks' beats and carries out the supervisor's requests."""

from __future__ import annotations

import contextlib
import errno
import functools
import hmac
import logging
import os
import queue
import select
import signal
import socket
import time
from typing import TYPE_CHECKING, Any, cast

from campaign.node import diagnostics, hashing, probe, storage, threads
from campaign.node.agent_log import logging_to_stderr
from campaign.node.dialling import dial_supervisor
from campaign.node.head_monitor import HeadMonitor
from campaign.node.lease_watcher import LeaseWatcher, SupervisorContact
from campaign.node.main_scripts import WRAPPER_SECONDS, MainScripts
from campaign.node.names import locate
from campaign.node.node_cache import NodeCache
from campaign.node.rank_process import RankProcess
from campaign.node.ranks import NodeRanks, merge_alike
from campaign.node.snapshot_keeper import SnapshotKeeper
from campaign.node.wire import Channel, Message, agent_address

if TYPE_CHECKING:
    from campaign.node import messages
    from campaign.node.launch_files import AgentsFile
    from campaign.node.trainer.protocol import TrainerReport

ANSWER_TRIES = 3
PREDECESSOR_SECONDS = 60  # for the agent that this one replaces to remove its pack and leave

log = logging.getLogger(__name__)


class UnknownRequest(Exception):
    """The supervisor is of a later release, and asks for something new."""


class Agent:
    """The main thread serves the sockets and beats. It never touches the disk, which may be slow.

    Other threads dial the supervisor, watch the lease and the head, and work out each answer. They hand
    what they have to the main thread through `_outbox`.
    """

    def __init__(self, job: AgentsFile, host: str) -> None:
        self._job, self._host = job, host
        self._ranks = NodeRanks()
        self._scripts = MainScripts()
        self._cache = NodeCache(host)
        self._snapshots = SnapshotKeeper(job["agent"], host)
        self._contact = SupervisorContact()
        self._head_monitor = HeadMonitor(job, host, self._contact)
        self._attempt_id = ""  # of the attempt that the supervisor runs now
        self._supervisor: Channel | None = None
        self._locals: dict[Channel, RankProcess | None] = {}  # None until it has shown the key
        self._trainers: dict[Channel, messages.TrainerHello] = {}  # those that carry reports or orders
        self._outbox: queue.SimpleQueue[messages.AgentMessage | Channel | None] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()
        self._frozen = False  # by a drill
        self._finished = False
        self._signalled = False  # since the last beat

        self._listener = socket.socket(socket.AF_UNIX)
        _bind(self._listener, agent_address(job["agent"], host))
        self._listener.listen(256)
        self._listener.setblocking(False)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._take_sigterm())
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        lease_watcher = LeaseWatcher(self._ranks, self._contact, self._job["beat"])
        threads.start_thread("lease watcher", lease_watcher.run, restart=True)
        self._head_monitor.start()
        self._snapshots.start()
        self._dial()
        next_beat = 0.0
        while not self._finished:
            sources: list[Any] = [self._wake, self._listener, *self._locals]
            if self._supervisor:
                sources.append(self._supervisor)
            for ready in _readable(sources, max(0, next_beat - time.monotonic())):
                with threads.surviving("agent's main"):
                    self._serve(ready)
            if time.monotonic() >= next_beat or self._signalled:
                next_beat = time.monotonic() + self._job["beat"]
                self._beat()
            if self._supervisor and self._supervisor.flush() and self._supervisor.broken:
                log.info("The connection to the supervisor broke. Dialling again.")
                self._supervisor.sock.close()
                self._supervisor = None
                self._dial()
            threads.log_failures()
        self._ranks.end_all()
        self._cache.close()

    def _take_sigterm(self) -> None:
        """The scheduler is ending the job, or warns that it will. It may not have told the supervisor."""
        self._head_monitor.stop()
        self._signalled = True
        self._waker.send(b".")

    def _beat(self) -> None:
        """The beat goes out even if the ranks' counters cannot be added to it."""
        beat: messages.BeatMessage
        beat = {"is": "beat", "mark": self._attempt_id, "collectives": 0, "counting": 0, "waited": None}
        if self._signalled:
            beat["signalled"], self._signalled = True, False
        with threads.surviving("agent's main"):
            self._ranks.add_progress(beat)
            if exiting := self._scripts.exiting(self._attempt_id):
                beat["exiting"] = {str(rank): program for rank, program in exiting.items()}
        self._tell(beat)

    def _serve(self, ready: Any) -> None:
        if ready is self._listener:
            self._accept()
        elif ready is self._wake:
            self._wake.recv(4096)
            self._empty_outbox()
        elif self._supervisor and ready is self._supervisor:
            for request in _receive(ready, "the supervisor"):
                with threads.surviving("agent's main"):
                    self._obey(cast("messages.AgentRequest", request), request.get("id"))
        elif ready in self._locals:
            self._hear_process(ready)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):  # nobody else is waiting
            while True:
                self._locals[Channel(self._listener.accept()[0])] = None

    def _tell(self, message: messages.AgentMessage) -> None:
        if self._supervisor and not self._frozen:
            self._supervisor.send(message)

    def _hand_over(self, item: messages.AgentMessage | Channel | None) -> None:
        """From another thread: a message to send, a new connection, or None if the job is over."""
        self._outbox.put(item)
        self._waker.send(b".")

    def _empty_outbox(self) -> None:
        while not self._outbox.empty():
            item = self._outbox.get()
            if item is None:
                self._finished = True
            elif isinstance(item, Channel):
                hello: messages.AgentHello = {"host": self._host, "key": self._job["key"]}
                self._supervisor = item
                item.send(hello)
            else:
                self._tell(item)

    def _dial(self) -> None:
        def dial() -> None:
            self._hand_over(dial_supervisor(self._job, self._host, self._contact))

        threads.start_thread("dialling", dial, restart=True)

    def _hear_process(self, channel: Channel) -> None:
        for message in _receive(channel, "a rank"):
            with threads.surviving("agent's main"):
                if channel in self._trainers:
                    report = cast("TrainerReport", message)
                    self._tell({"is": "trainer", "mark": self._trainers[channel]["mark"], "report": report})
                elif process := self._locals[channel]:
                    self._hear_known(channel, process, message)
                else:
                    self._admit(channel, cast("messages.LocalHello", message))
            if channel.broken and not self._locals[channel]:
                break
        if channel.broken:
            channel.sock.close()
            self._trainers.pop(channel, None)
            process = self._locals.pop(channel)
            if process and process.is_shim and not process.gone and process in self._ranks.connected:
                self._report_exit(process, {"status": -signal.SIGKILL, "stderr": ""})
            elif process:
                self._scripts.leave(process.pid)
                self._ranks.leave(process)

    def _admit(self, channel: Channel, hello: messages.LocalHello) -> None:
        if not hmac.compare_digest(str(hello.get("key")).encode(), self._job["rank_key"].encode()):
            log.info("Refused a process that does not have this job's key.")
            channel.broken = True
        elif hello["is"] == "trainer":
            self._trainers[channel] = hello
        elif hello["is"] == "exiting":
            self._scripts.take(hello["mark"], hello["pid"], hello["main"], stays_connected=False)
        else:
            if hello["is"] == "python" and "main" in hello:
                self._scripts.take(hello["mark"], hello["pid"], hello["main"], stays_connected=True)
            process = self._locals[channel] = RankProcess(hello)
            self._ranks.add(process)
            if process.is_shim:
                self._tell({"is": "started", "mark": process.attempt_id})

    def _hear_known(self, channel: Channel, process: RankProcess, message: Message) -> None:
        if not process.is_shim:
            process.take_report(cast("messages.PythonReport", message))
        elif "forked" in message:
            process.forked = message["forked"]
        elif message.get("is") == "remark":
            notice = cast("messages.ShimNotice", message)
            self._tell({**notice, "is": "remark", "mark": process.attempt_id, "rank": process.rank})
        else:
            self._report_exit(process, cast("messages.ShimExit", message))
            if self._supervisor:
                channel.send({})  # without this receipt the shim writes its exit to the disk
            channel.broken = True

    def _report_exit(self, shim: RankProcess, ending: messages.ShimExit) -> None:
        message: messages.ExitMessage = {
            "is": "exit",
            "mark": shim.attempt_id,
            "host": self._host,
            "rank": shim.rank,
            "status": ending["status"],
            "stderr": ending["stderr"],
        }
        if "hidden" in ending:
            message["hidden"] = ending["hidden"]
        self._hear_other_connections()
        program = self._scripts.exiting(shim.attempt_id, WRAPPER_SECONDS).get(shim.rank)
        if program and (ending["status"] or "hidden" in ending):
            message["exiting"] = program
        self._ranks.leave(shim)
        self._tell(message)

    def _hear_other_connections(self) -> None:
        """A rank's reports, and that it is on its way out, precede its exit but come on other connections."""
        self._accept()
        for channel in [channel for channel, process in self._locals.items() if process is None]:
            if channel in self._locals:
                self._hear_process(channel)

    def _obey(self, request: messages.AgentRequest, number: int | None) -> None:
        self._contact.heard(lease_confirmed=request["do"] == "note" and request["vouched"])
        if request["do"] == "note":
            self._attempt_id = request["mark"]
        elif request["do"] == "quit":
            self._finished = True
        elif request["do"] == "warn":
            self._ranks.warn(request["mark"], getattr(signal, request["signal"]))
        elif request["do"] == "dump":
            self._ranks.dump_stacks(request["mark"])
        elif request["do"] == "measure" and request.get("recorder"):
            for channel, process in self._locals.items():
                if process and process.groups and process.attempt_id == request["mark"]:
                    channel.send({"do": "recorder"})
        elif request["do"] == "measure":
            threads.start_thread("measuring", functools.partial(self._ranks.inspect, request["mark"]))
        elif request["do"] == "orders":
            self._pass_on(request)
        elif request["do"] == "drop":
            threads.start_thread(
                "dropping", functools.partial(self._snapshots.drop_before, request["before"])
            )
        elif request["do"] == "drill":
            self._frozen = request["fault"] == "freeze"
            self._ranks.inject_fault(request["mark"], request["fault"])
        else:
            threads.start_thread("answering", lambda: self._reply(request, number))

    def _pass_on(self, request: messages.OrdersRequest) -> None:
        for channel, hello in self._trainers.items():
            order = request["orders"].get("all") or request["orders"].get(str(hello.get("orders_for")))
            if order and "orders_for" in hello and hello["mark"] == request["mark"]:
                channel.send(order)

    def _reply(self, request: messages.AgentRequest, number: int | None) -> None:
        """Every answer is safe to work out twice. If there is none, the supervisor is told not to wait."""
        number = -1 if number is None else number
        for _ in range(ANSWER_TRIES):
            try:
                self._hand_over({"is": "reply", "id": number, "value": self._answer(request)})
                return
            except UnknownRequest:
                why = f"it does not know the request {request['do']!r}"
                log.warning("Ignored a message, as %s.", why)
                break
            except Exception as error:
                why = repr(error)
                threads.report_failure("answering", error)
        self._hand_over({"is": "failed", "mark": self._attempt_id, "id": number, "why": why})

    def _answer(self, request: messages.AgentRequest) -> object:
        if request["do"] == "probe":
            return probe.find_fault(self._host, request)
        if request["do"] == "devices":
            return probe.device_count()
        if request["do"] == "prepare":
            return self._cache.prepare(request["plan"])
        if request["do"] == "release":
            self._cache.close()
            return None
        if request["do"] == "hash":
            return hashing.hash_parts(self._host, request)
        if request["do"] == "port":
            return probe.free_port()
        if request["do"] == "inspect":
            return merge_alike(self._ranks.inspect(request["mark"], request.get("details", False)))
        if request["do"] == "kill":
            return self._ranks.end([request["mark"]])
        raise UnknownRequest


def _receive(channel: Channel, peer: str) -> list[Message]:
    received = channel.receive()
    if problem := channel.take_problem():
        log.warning("An unreadable message came from %s: %s", peer, problem)
    return received


def _bind(listener: socket.socket, address: str) -> None:
    deadline = time.monotonic() + PREDECESSOR_SECONDS
    while True:
        _clear_dead_socket(address)
        try:
            return listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def _clear_dead_socket(address: str) -> None:
    """Where addresses are files, a killed agent leaves its own behind."""
    with socket.socket(socket.AF_UNIX) as caller:
        if not address.startswith("\0") and caller.connect_ex(address):
            _remove_socket(address)


def _remove_socket(address: str) -> None:
    if not address.startswith("\0"):  # an abstract address has no file
        with diagnostics.ignoring(f"remove {address}"):
            os.unlink(address)


def _readable(sources: list[Any], timeout: float) -> list[Any]:
    """`select` without its limit of 1,024 descriptors."""
    poll = select.poll()
    by_descriptor = {source.fileno(): source for source in sources}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll(timeout * 1000)]


def main(job_file: str, hosts: str) -> int:
    job: AgentsFile = storage.wait_out(lambda: storage.read_json(job_file), diagnostics.say)
    host, _ = locate(hosts.split(","), 1, job["rank_variables"] if "," in hosts else [])
    with logging_to_stderr(host):
        agent = Agent(job, host)
        try:
            agent.run()
        finally:
            _remove_socket(agent_address(job["agent"], host))
    return 0

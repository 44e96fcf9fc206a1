"""One per node for a whole job: gathers its ranks' beats and carries out the supervisor's requests."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import queue
import select
import signal
import socket
import threading
import time
from typing import Any

from campaign.node import probe
from campaign.node.names import locate
from campaign.node.ranks import Member, Ranks, merge_alike
from campaign.node.sentry import Sentry
from campaign.node.standby import Standby
from campaign.node.wire import Channel, Message, agent_address


class Agent:
    """The thread that beats never touches the disk; others do that for it."""

    def __init__(self, job: dict[str, Any], host: str) -> None:
        self.job = job
        self.host = host
        self.ranks = Ranks()
        self.standby = Standby(host)
        self.sentry = Sentry(job, host, self.ranks)
        self.mark = ""  # of the attempt that the supervisor runs now
        self.supervisor: Channel | None = None
        self.locals: dict[Channel, Member | None] = {}
        self.outbox: queue.SimpleQueue[Message | Channel] = queue.SimpleQueue()
        self.wake, self.waker = socket.socketpair()
        self.frozen = False  # by a drill
        self.finished = False

        self.listener = socket.socket(socket.AF_UNIX)
        _clear_dead_socket(address := agent_address(job["agent"], host))
        self.listener.bind(address)
        self.listener.listen(256)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.sentry.stand_down())
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        self.sentry.start()
        self._in_background(self._dial)
        next_beat = 0.0
        while not self.finished:
            channels = [*self.locals, *filter(None, [self.supervisor])]
            sources: list[Any] = [self.wake, self.listener, *channels]
            for ready in _readable(sources, max(0, next_beat - time.monotonic())):
                self._serve(ready)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self.job["beat"]
                self._tell({"is": "beat", "mark": self.mark, **self.ranks.summary(self.mark)})
            if self.supervisor and self.supervisor.flush() and self.supervisor.broken:
                self.supervisor.sock.close()
                self.supervisor = None
                self._in_background(self._dial)
        self.ranks.end(member.mark for member in self.ranks.members)
        self.standby.close()

    def _serve(self, ready: Any) -> None:
        if ready is self.listener:
            self.locals[Channel(self.listener.accept()[0])] = None
        elif ready is self.wake:
            self.wake.recv(4096)
            while not self.outbox.empty():
                item = self.outbox.get()
                if isinstance(item, Channel):
                    self.supervisor = item
                    item.send({"host": self.host, "key": self.job["key"]})
                else:
                    self._tell(item)
        elif self.supervisor and ready is self.supervisor:
            for request in ready.receive():
                self._obey(request)
        else:
            self._hear_rank(ready)

    def _tell(self, message: Message) -> None:
        if self.supervisor and not self.frozen:
            self.supervisor.send(message)

    def _in_background(self, work: Any) -> None:
        def deliver() -> None:
            self.outbox.put(work())
            self.waker.send(b".")

        threading.Thread(target=deliver, daemon=True).start()

    def _dial(self) -> Channel | Message:
        """Connect to the supervisor. A refusal from an address that has answered before means it is dead."""
        while True:
            known = self.sentry.supervisor_address
            for name in [known] if known else self.job["supervisor"]:
                try:
                    sock = socket.create_connection((name, self.job["port"]), timeout=3)
                except OSError as error:
                    if known and isinstance(error, ConnectionRefusedError):
                        self.finished = True
                        return {}
                else:
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.sentry.supervisor_address = sock.getpeername()[0]
                    return Channel(sock)
            if not known and not self.sentry.report_unheard():
                self.finished = True
                return {}
            time.sleep(1)

    def _hear_rank(self, channel: Channel) -> None:
        for message in channel.receive():
            member = self.locals[channel]
            if member is None:
                if not hmac.compare_digest(str(message.get("key")).encode(), self.job["rank_key"].encode()):
                    channel.broken = True
                    break
                member = self.locals[channel] = Member(message)
                self.ranks.members.append(member)
                if member.is_shim:
                    self._tell({"is": "started", "mark": member.mark})
            elif "forked" in message:
                member.forked = message["forked"]
            elif message.get("is") == "remark":
                self._tell({**message, "mark": member.mark, "rank": member.hello["rank"]})
            elif member.is_shim:
                self._report_exit(member, message)
                if self.supervisor:
                    channel.send({})
                channel.broken = True
            else:
                member.report, member.heard = message, time.monotonic()
        if channel.broken:
            channel.sock.close()
            member = self.locals.pop(channel)
            if member and member.is_shim and not member.gone and member in self.ranks.members:
                self._report_exit(member, {"status": -signal.SIGKILL, "stderr": ""})
            elif member:
                self.ranks.leave(member)

    def _report_exit(self, shim: Member, ending: Message) -> None:
        self.ranks.leave(shim)
        self._tell({"is": "exit", "mark": shim.mark, "rank": shim.hello["rank"], **ending})

    def _obey(self, request: Message) -> None:
        self.sentry.heard_supervisor(vouched=bool(request.get("vouched")))
        action = request["do"]
        if action == "note":
            self.mark = request["mark"]
        elif action == "quit":
            self.finished = True
        elif action == "warn":
            self.ranks.warn(request["mark"], getattr(signal, request["signal"]))
        elif action == "dump":
            self.ranks.dump_stacks(request["mark"])
        elif action == "measure":
            threading.Thread(target=self.ranks.inspect, args=(request["mark"],), daemon=True).start()
        elif action == "drill":
            self.frozen = request["fault"] == "freeze"
            self.ranks.rehearse(request["mark"], request["fault"])
        else:
            self._in_background(lambda: {"is": "reply", "id": request["id"], "value": self._answer(request)})

    def _answer(self, request: Message) -> Any:
        if request["do"] == "probe":
            return probe.find_fault(self.host, request)
        if request["do"] == "devices":
            return probe.device_count()
        if request["do"] == "prepare":
            return self.standby.prepare(request["plan"])
        if request["do"] == "release":
            return self.standby.close()
        if request["do"] == "port":
            return probe.free_port()
        if request["do"] == "inspect":
            return merge_alike(self.ranks.inspect(request["mark"]))
        return self.ranks.end([request["mark"]])


def _clear_dead_socket(address: str) -> None:
    """Where addresses are files, a killed agent leaves its own behind."""
    with socket.socket(socket.AF_UNIX) as caller, contextlib.suppress(OSError, ValueError):
        if caller.connect_ex(address):
            os.unlink(address)


def _readable(sources: list[Any], timeout: float) -> list[Any]:
    """`select` without its limit of 1,024 descriptors."""
    poll = select.poll()
    by_descriptor = {source.fileno(): source for source in sources}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll(timeout * 1000)]


def main(job_file: str, hosts: str) -> int:
    with open(job_file, encoding="utf-8") as file:
        job = json.load(file)
    host, _ = locate(hosts.split(","), 1, job["rank_variables"] if "," in hosts else [])
    agent = Agent(job, host)
    try:
        agent.run()
    finally:
        with contextlib.suppress(OSError, ValueError):  # an abstract address has no file
            os.unlink(agent_address(job["agent"], host))
    return 0

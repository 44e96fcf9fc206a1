"""Stands over one rank: gives it torchrun's variables, and tells the agent exactly how it ended."""

from __future__ import annotations

import errno
import os
import resource
import select
import signal
import socket
import sys
import time

from campaign.node import processes, storage
from campaign.node.diagnostics import ignoring, say
from campaign.node.names import locate
from campaign.node.variables import EXIT_PIPE_VARIABLE, STREAM_VARIABLES, rank_command
from campaign.node.wire import agent_address, encode

TYPE_CHECKING = False  # a shim's imports are part of every restart
if TYPE_CHECKING:
    from campaign.node.hidden_failures import ExitPipe
    from campaign.node.launch_files import LaunchFile
    from campaign.node.messages import ShimExit, ShimHello, ShimNotice
    from campaign.node.stream_copies import StreamCopy
    from campaign.node.warm.client import ForkedRank

STDERR_TAIL = 16 << 10
EXIT_FILE_SECONDS = 10  # to wait for the disk; after that the launcher's exit status has to tell
OPEN_FILES = 65536  # no higher, since some programs close every possible descriptor as they start

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A launcher or scheduler that sends these to a process group sends them to the rank as well.
_OUTLIVED = (signal.SIGUSR1, signal.SIGUSR2)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class ColdRank:
    """A new process, which inherits open descriptors: PMI hands a rank its connection as one."""

    news: tuple[int, ...] = ()  # SIGCHLD tells

    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        self.returncode: int | None = None
        self.stderr, sink = os.pipe()
        try:
            self.pid = storage.wait_out(lambda: _spawn(argv, env, sink), say)
        finally:
            os.close(sink)

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            processes.send([self.pid], number)

    def shares_signals(self) -> bool:
        return True


def _spawn(argv: list[str], env: dict[str, str], stderr: int) -> int:
    """As `subprocess` would, which takes longer to import than this takes to run."""
    actions = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0), (os.POSIX_SPAWN_DUP2, stderr, 2)]
    failure: OSError = FileNotFoundError(errno.ENOENT, "", argv[0])
    for folder in [""] if os.sep in argv[0] else env.get("PATH", os.defpath).split(os.pathsep):
        path = os.path.join(folder, argv[0])
        try:
            if storage.exists(path):
                return os.posix_spawn(path, argv, env, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON)
        except OSError as error:
            if not storage.may_pass(failure):
                failure = error
    raise failure


class Shim:
    """Starts the rank, passes signals and stderr through, and reports its exit status."""

    def __init__(self, plan: LaunchFile, host: str, rank: int) -> None:
        self._plan, self._host, self._rank = plan, host, rank
        self._agent = self._connect()
        self._child: ColdRank | ForkedRank | None = None
        self._exit_pipe: ExitPipe | None = None
        self._early_signals: list[int] = []
        self._traceback_at = 0.0
        self._had_sigterm = False
        self._copies: dict[int, StreamCopy] = {}  # by the pipe that each is fed from

    def _connect(self) -> socket.socket | None:
        plan, agent = self._plan, socket.socket(socket.AF_UNIX)
        agent.settimeout(5)
        hello: ShimHello = {
            "is": "shim",
            "rank": self._rank,
            "pid": os.getpid(),
            "key": plan["env"]["CAMPAIGN_AGENT_KEY"],
            "mark": plan["mark"],
            "next_lease": plan["next_lease"],
        }
        with ignoring("reach the agent"):
            agent.connect(agent_address(plan["env"]["CAMPAIGN_AGENT"], self._host))
            agent.sendall(encode(hello))
            return agent
        agent.close()
        return None

    def _notify(self, notice: ShimNotice) -> None:
        if self._agent:
            with ignoring("reach the agent"):
                self._agent.sendall(encode({"is": "remark", **notice}))

    def run(self) -> int:
        try:
            child = self._start_with_copies()
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            status = 127 if missing else 126
            why = "command not found" if missing else error.strerror
            _relay(tail := f"campaign: {error.filename}: {why}\n".encode(errors="replace"))
        else:
            status, tail = self._watch(child)
        if status < 0:
            start = b"\n" if tail[-1:] not in (b"", b"\n") else b""  # a progress bar leaves its line open
            _relay(start + f"{self._host}: rank {self._rank} died from signal {-status}\n".encode())
        stderr_tail = tail.decode(errors="replace") if status else ""
        ending: ShimExit = {"host": self._host, "rank": self._rank, "status": status, "stderr": stderr_tail}
        if (
            not status
            and self._child
            and self._exit_pipe
            and (hidden := self._exit_pipe.failure(self._child.pid))
        ):
            ending["hidden"], ending["stderr"] = hidden, tail.decode(errors="replace")
        self._report(ending)
        return 128 - status if status < 0 else status

    def _start_with_copies(self) -> ColdRank | ForkedRank:
        """Stdout passes through the shim only if a copy of it is wanted."""
        env = self._plan["env"]
        files = {stream: env[name] for stream, name in STREAM_VARIABLES.items() if env.get(name)}
        if not files:
            return self._start()
        from campaign.node.stream_copies import StdoutPipe, StreamCopy

        pipes = {}
        if "stdout" in files:
            with StdoutPipe() as pipes["stdout"]:
                child = self._start()
        else:
            child = self._start()
        pipes["stderr"] = child.stderr
        for stream, file in files.items():
            self._copies[pipes[stream]] = StreamCopy(os.path.join(env["CAMPAIGN_DIR"], file))
        return child

    def _start(self) -> ColdRank | ForkedRank:
        storage.wait_out(lambda: os.chdir(self._plan["cwd"]), say)
        argv, env = rank_command(self._plan, self._host, self._rank)
        before = {number: signal.getsignal(number) for number in (*_PASSED_ON, *_OUTLIVED)}
        child: ColdRank | ForkedRank | None = self._fork(argv, env) if self._plan["warm"] else None
        if child is None:
            for number, handler in before.items():
                signal.signal(number, handler)
            if wrapper := self._plan.get("wrapper"):
                from campaign.node.hidden_failures import ExitPipe

                self._exit_pipe = ExitPipe(wrapper)
                env[EXIT_PIPE_VARIABLE] = self._exit_pipe.address
            child = ColdRank(argv, env)
        self._child = child
        self._catch_signals()
        for early in self._early_signals:
            child.send_signal(early)
        return child

    def _fork(self, argv: list[str], env: dict[str, str]) -> ForkedRank | None:
        from campaign.node.command import NotWarm
        from campaign.node.warm.client import ForkedRank, ignored_signals

        ignored, child = ignored_signals(), ForkedRank(self._notify, self._early_signals)
        self._catch_signals()
        self._notify({"forked": None})
        try:
            child.start(self._plan, self._host, argv, env, ignored)
        except NotWarm as error:
            self._notify({"cold": str(error), "lasting": error.lasting})
            return None
        finally:
            self._notify({"forked": child.pid})
        return child

    def _catch_signals(self) -> None:
        def take(number: int, _: object) -> None:
            self._had_sigterm |= number == signal.SIGTERM
            if self._child is None:
                self._early_signals.append(number)
            elif number in _PASSED_ON or not self._child.shares_signals():
                self._child.send_signal(number)

        for number in (*_PASSED_ON, *_OUTLIVED):
            signal.signal(number, take)

    def _watch(self, child: ColdRank | ForkedRank) -> tuple[int, bytes]:
        """Relay the rank's stderr until it exits, and return its tail. With no agent, watch the lease."""
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        agent = self._agent.fileno() if self._agent else None
        streams = {child.stderr, *self._copies}
        watched = [wake, *streams] + ([agent] if agent else [])
        exit_pipe = [self._exit_pipe.source] if self._exit_pipe else []
        tail = b""
        last_reads = 64  # what the rank left behind may go on writing
        while last_reads:
            ended = child.poll() is not None and not (child.stderr in watched and self._lost_a_wrapper(child))
            ready = select.select([*watched, *child.news, *exit_pipe], [], [], 0 if ended else 1)[0]
            if self._exit_pipe and self._exit_pipe.source in ready:
                self._exit_pipe.read()
            for source in set(ready).intersection(watched):
                data = b"" if source == agent else os.read(source, 1 << 16)
                if not data:
                    watched.remove(source)
                elif source == child.stderr:
                    _relay(data)
                    tail = (tail + data)[-STDERR_TAIL:]
                    self._notice_traceback(tail, len(data))
                elif source in streams:
                    _relay(data, "stdout")
                if data and source in self._copies:
                    self._copies[source].write(data)
            if ended:
                last_reads = last_reads - 1 if streams.intersection(ready) else 0
            elif agent not in watched and self._is_superseded():
                processes.end_all(self._plan["mark"], [child.pid])
        return child.returncode or 0, tail

    def _lost_a_wrapper(self, child: ColdRank | ForkedRank) -> bool:
        """A scheduler sends SIGTERM to every process. A shell dies of it, while its trainer is saving."""
        return self._had_sigterm and child.returncode == -signal.SIGTERM

    def _is_superseded(self) -> bool:
        """A lease that cannot be read proves nothing, and is read again within a second."""
        with ignoring("read the lease"):
            return storage.exists(self._plan["next_lease"])
        return False

    def _notice_traceback(self, tail: bytes, new: int) -> None:
        """A Python that has printed its traceback still takes half a second to unload torch."""
        said = b"Error: " in tail[-new - 6 :] and b"Traceback (most recent call last)" in tail
        if said and time.monotonic() - self._traceback_at > 0.1:
            self._traceback_at = time.monotonic()
            self._notify({"complained": True})

    def _report(self, ending: ShimExit) -> None:
        """Tell the agent. A failure that it cannot pass on goes by the disk instead."""
        if self._agent:
            with ignoring("report the exit to the agent"):
                self._agent.sendall(encode(ending))
                if self._agent.recv(1):
                    return
        if ending["status"] or "hidden" in ending:
            try:
                storage.wait_out(lambda: self._write_exit(ending), say, EXIT_FILE_SECONDS)
            except OSError as error:
                say(f"The exit of rank {self._rank} could not be recorded (errno {error.errno}).")

    def _write_exit(self, ending: ShimExit) -> None:
        path = os.path.join(self._plan["exits"], str(self._rank))
        with open(path, "wb") as file:
            file.write(encode({"format": 1, **ending}))
        os.rename(path, f"{path}.json")


def _relay(data: bytes, stream: str = "stderr") -> None:
    with ignoring(f"pass on the rank's {stream}"):
        buffer = getattr(sys, stream).buffer
        buffer.write(data)
        buffer.flush()


def _allow_open_files() -> None:
    """gloo and torch's store keep a socket for each rank, and launchers often leave a soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with ignoring("raise the limit on open files", ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(plan_file: str) -> int:
    plan: LaunchFile = storage.wait_out(lambda: storage.read_json(plan_file), say)
    host, rank = locate(plan["hosts"], plan["per_node"], plan["rank_variables"])
    if storage.wait_out(lambda: storage.exists(plan["next_lease"]), say):
        return 1  # a launch that arrives after its attempt has ended
    _allow_open_files()
    return Shim(plan, host, rank).run()

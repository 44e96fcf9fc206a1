"""Makes any Python rank report to its node, with no edit to its script: its collectives, and how it ends.

It also loads the adapters. Python imports this at start-up. It never imports torch or the package
`campaign`, and never lets an error escape.
"""

import atexit
import faulthandler
import functools
import importlib.machinery
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from campaign.node.hook.collectives import CollectiveSampler
    from campaign.node.hook.stacks import StackSampler
    from campaign.node.messages import ExitingHello, MainScriptState, PythonHello, PythonReport

_SAMPLES_PER_REPORT = 4
_SAMPLE_SECONDS = 0.25
_STACK_SIGNAL = int(signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG)
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # for a script that has put SIGPIPE back to its default

# Programs that only start the real ranks.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "conda", "trl"),
    *("accelerate", "accelerate.commands.launch", "deepspeed", "deepspeed.launcher.launch"),
}

# Held while this thread is inside torch, which must not be so at a fork or when the interpreter ends.
_inside_torch = threading.Lock()
_debugged: "set[str]" = set()


def _debug(what: str, error: Exception) -> None:
    if os.environ.get("CAMPAIGN_LOG_LEVEL", "").strip().lower() == "debug" and what not in _debugged:
        _debugged.add(what)
        print(f"[campaign] Could not {what}: {error!r}", file=sys.stderr)


def _load(name: str) -> Any:
    """A module beside this file. Its folder leaves `sys.path`, and the name must not shadow the script's."""
    path = os.path.join(os.path.dirname(__file__), f"{name}.py")
    spec: Any = importlib.util.spec_from_file_location(f"campaign_{name}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class _Sampler:
    """Puts the stacks and the collectives together into a report."""

    def __init__(self) -> None:
        with _inside_torch:  # a fork in the middle of an import is no better
            self._stacks: StackSampler = _load("stacks").StackSampler()
            self._collectives: CollectiveSampler = _load("collectives").CollectiveSampler(_debug)
        self._groups: dict[str, int] = {}

    def sample(self, now: float, asked: bool = False) -> "PythonReport":
        with _inside_torch:
            before, self._groups = self._groups, self._collectives.counters()
            if self._groups != before:
                self._stacks.restart(now)
            stack = self._stacks.sample(now, bool(self._groups))
            device = self._collectives.device_state(stack.still, stack.handed_over, asked)
        return {
            "groups": self._groups,
            "waiting": stack.blocker == "collective" or device in ("running", "queued", "untimed"),
            "stack": stack.frames,
            "still": round(stack.still, 1),
            "blocker": stack.blocker,
            "device": device,
        }


def _connect(env: "dict[str, str]") -> "socket.socket | None":
    # Ranks that a script started on other nodes inherit its CAMPAIGN_HOST, so try the real name too.
    for host in (env.get("CAMPAIGN_HOST"), os.uname().nodename.lower().partition(".")[0]):
        address = f"{env['CAMPAIGN_AGENT']}-{host}"
        agent = socket.socket(socket.AF_UNIX)
        agent.setblocking(False)  # an agent that has stopped must not hold up the trainer
        if agent.connect_ex("\0" + address[1:] if address.startswith("@") else address) == 0:
            return agent
        agent.close()
    return None


def _report(env: "dict[str, str]", ending: "_Ending") -> None:
    """An agent that dies is replaced, so this keeps dialling."""
    time.sleep(_SAMPLE_SECONDS)
    while True:
        try:
            if agent := _connect(env):
                os.register_at_fork(after_in_child=agent.close)
                with agent:
                    _report_to(agent, env, ending)
        except Exception as error:
            _debug("report to the agent", error)
        time.sleep(1)


def _is_asked(agent: socket.socket) -> bool:
    """The agent's only message asks for the flight recorder."""
    try:
        return bool(agent.recv(4096, socket.MSG_DONTWAIT))
    except BlockingIOError:  # it has sent nothing
        return False


def _report_to(agent: socket.socket, env: "dict[str, str]", ending: "_Ending") -> None:
    hello: PythonHello = {
        "is": "python",
        "pid": os.getpid(),
        "stack_signal": _STACK_SIGNAL,
        "key": env["CAMPAIGN_AGENT_KEY"],
        "mark": env["CAMPAIGN_ATTEMPT_MARK"],
    }
    if ending.main:
        hello["main"] = ending.main
    agent.setblocking(True)
    agent.sendall(json.dumps(hello).encode() + b"\n", _NO_SIGPIPE)
    sampler, asked = _Sampler(), False
    while True:
        waits, asked = 0, asked or _is_asked(agent)
        for _ in range(_SAMPLES_PER_REPORT):
            time.sleep(_SAMPLE_SECONDS)
            report = sampler.sample(time.monotonic(), asked)
            waits += report["waiting"] and report["device"] != "queued"
        report["waited"], report["rank"] = waits / _SAMPLES_PER_REPORT, os.environ.get("RANK")
        agent.sendall(json.dumps(report).encode() + b"\n", _NO_SIGPIPE)


def _program() -> str:
    """The name of the script or module that this Python runs."""
    if sys.argv[:1] != ["-m"]:
        return os.path.basename("".join(sys.argv[:1]))
    words = getattr(sys, "orig_argv", [])
    if not words and os.path.exists("/proc/self/cmdline"):  # Python 3.9
        with open("/proc/self/cmdline", "rb") as file:
            words = os.fsdecode(file.read()).split("\0")[:-1]
    return str(words[-len(sys.argv)]) if words else "-m"


def exit_status(code: object) -> int:
    """With which Python ends on `sys.exit(code)`."""
    return code & 255 if isinstance(code, int) else int(code is not None)


class _ExitRequest:
    """Travels on a SystemExit. If Python frees it while no frame runs, that exit has ended the script."""

    def __init__(self, ending: "_Ending", code: object) -> None:
        self._ending = ending
        self._status = exit_status(code)

    def __del__(self, current_frame: Any = sys._getframe, thread: Any = threading.get_ident) -> None:
        if current_frame().f_back is None and thread() == self._ending.thread:
            self._ending.exit_status = self._status

    def __reduce__(self) -> Any:
        return int, ()


class _Ending:
    """Tells how this process ends: the agent, when its main script is over, and the shim, at the very end.

    See `main_scripts` and `hidden_failures` for what they make of it. Python shows nobody the status with
    which it is about to exit, so `sys.exit` and `os._exit` are wrapped to note it.
    """

    def __init__(self, env: "dict[str, str]") -> None:
        self.exit_status = 0
        self.thread = threading.get_ident()
        self.main: MainScriptState | None = None
        self._env, self._pid, program = env, os.getpid(), _program()
        is_under_a_trainer = env.get("CAMPAIGN_MAIN_PID", str(self._pid)) != str(self._pid)
        if "CAMPAIGN_SHIM_RANK" in env and program not in _LAUNCHERS and not is_under_a_trainer:
            self.main = {"rank": int(env["CAMPAIGN_SHIM_RANK"]), "program": program, "exiting": False}
            os.environ["CAMPAIGN_MAIN_PID"] = str(self._pid)
            # The first runs before Python waits for the script's threads, which is where many hang.
            getattr(threading, "_register_atexit", atexit.register)(self._tell_agent)
        in_background = signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN
        has_pipe = self._tell_shim(f"start {self._pid} {os.getppid()} {in_background:d} {program[:200]}")
        if has_pipe:
            atexit.register(lambda: self._tell_shim(f"end {self._pid} {self._status()}"))
            self._wrap_sudden_ends()
        if has_pipe or self.main:
            self._wrap_sys_exit()

    def _status(self) -> int:
        if not hasattr(sys, "last_value"):
            return self.exit_status
        return 0 if isinstance(sys.last_value, BrokenPipeError) else 1  # as behind `| head`

    def _tell_agent(self) -> None:
        try:
            if not self.main or os.getpid() != self._pid or self.exit_status or hasattr(sys, "last_value"):
                return
            self.main["exiting"] = True
            message: ExitingHello = {
                "is": "exiting",
                "pid": self._pid,
                "stack_signal": 0,
                "key": self._env["CAMPAIGN_AGENT_KEY"],
                "mark": self._env["CAMPAIGN_ATTEMPT_MARK"],
                "main": self.main,
            }
            if agent := _connect(self._env):
                with agent:
                    agent.sendall(json.dumps(message).encode() + b"\n", _NO_SIGPIPE)
        except Exception as error:
            _debug("tell the agent that the script has ended", error)

    def _tell_shim(self, line: str, hand_on: bool = False) -> bool:
        """False if this process does not hold the shim's pipe. Its children never do."""
        descriptor, _, inode = self._env.get("CAMPAIGN_EXIT_PIPE", "").partition(":")
        try:
            if not inode or os.getpid() != self._pid or os.fstat(int(descriptor)).st_ino != int(inode):
                return False
            os.set_inheritable(int(descriptor), hand_on)
            return bool(os.write(int(descriptor), f"{line}\n".encode(errors="replace")))
        except (OSError, ValueError) as error:
            _debug("write to the shim's pipe", error)
            return False

    def _wrap_sys_exit(self) -> None:
        leave = sys.exit

        @functools.wraps(leave)
        def exit(*code: Any) -> Any:
            try:
                leave(*code)
            except SystemExit as leaving:
                vars(leaving)["_campaign"] = _ExitRequest(self, leaving.code)
                raise

        sys.exit = exit

    def _wrap_sudden_ends(self) -> None:
        """These skip `atexit`, and would look like a kill."""

        def wrap(name: str) -> None:
            call = getattr(os, name)

            @functools.wraps(call)
            def wrapped(*arguments: Any, **named: Any) -> Any:
                status = [*arguments, *named.values(), 0][0] if name == "_exit" else 0
                self._tell_shim(f"end {self._pid} {status}", hand_on=True)
                return call(*arguments, **named)

            setattr(os, name, wrapped)

        for name in ("_exit", "execv", "execve"):
            wrap(name)


def _note_crash(stop_file: str) -> None:
    """The log cannot tell an exception that ended this process from one that it printed and handled."""
    path = os.path.join(os.path.dirname(stop_file), "crashed")
    if hasattr(sys, "last_value") and not os.path.exists(path):
        try:
            open(path, "w").close()
        except OSError as error:
            _debug("note the crash", error)


def _prepare_own_launchers() -> None:
    try:
        _load("own_launchers").prepare(_program())
    except Exception as error:
        _debug("prepare for a program that starts its own ranks", error)


def _start() -> None:
    _prepare_own_launchers()
    env = dict(os.environ)
    ending = _Ending(env)
    if stop_file := env.get("CAMPAIGN_STOP_FILE"):
        atexit.register(_note_crash, stop_file)
    faulthandler.register(_STACK_SIGNAL, file=2, all_threads=True)
    atexit.register(_inside_torch.acquire, timeout=2)
    os.register_at_fork(
        before=lambda: _inside_torch.acquire(timeout=2), after_in_parent=_release, after_in_child=_release
    )
    threading.Thread(target=_report, args=(env, ending), name="campaign-beats", daemon=True).start()
    if env.get("CAMPAIGN_TRAINER"):
        _watch_for_frameworks()


def _watch_for_frameworks() -> None:
    """The trainer's side of the protocol is loaded by its path, since `campaign` may not be installed."""
    folder = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "trainer")
    spec = importlib.util.spec_from_file_location("_campaign_trainer", os.path.join(folder, "__init__.py"))
    if spec and spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.import_module(f"{spec.name}.loader").watch_imports()


def _release() -> None:
    if _inside_torch.locked():
        _inside_torch.release()


def _import_from_copy(shared: str, copy: str) -> None:
    """The command runs in the shared folder, but imports its code from the node's own copy."""

    def find_in_copy(entry: str) -> Any:
        path = os.path.abspath(entry) + os.sep
        local = copy + path[len(shared) : -1]
        if not path.startswith(shared + os.sep) or not os.path.isdir(local):
            raise ImportError
        return sys.path_hooks[-1](local)

    sys.path_hooks.insert(0, find_in_copy)
    sys.path_importer_cache.clear()


def _run_the_environments_own() -> None:
    """This file shadows any other `sitecustomize`, so run that one too."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules["sitecustomize"] = module


if __name__ == "sitecustomize":
    if os.environ.get("CAMPAIGN_AGENT"):
        try:
            _start()
        except Exception as error:
            print(f"campaign: this process sends no heartbeats: {error}", file=sys.stderr)
    if os.environ.get("CAMPAIGN_CODE_COPY"):
        _import_from_copy(os.environ["CAMPAIGN_CODE"], os.environ["CAMPAIGN_CODE_COPY"])
    _run_the_environments_own()

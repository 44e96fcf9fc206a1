"""Makes any Python rank report its collective counters to the node's agent, with no edit to its script.

Python imports this at start-up. It stands alone, never imports torch, and never lets an error escape.
"""

import atexit
import faulthandler
import importlib.machinery
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

_SAMPLES_PER_REPORT = 4
_SAMPLE_SECONDS = 0.25
_STACK_SIGNAL = int(signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG)

# Held while this thread is inside torch, which must not be so at a fork or when the interpreter ends.
_inside_torch = threading.Lock()


def _counters() -> "dict[str, int]":
    """Collectives enqueued so far in each process group. All of this is private to torch."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    counters = {}
    for group in list(getattr(world, "pg_map", ())):
        try:
            counters[group.group_name] = group._get_sequence_number_for_group()
        except Exception:  # some backends do not count
            continue
    return counters


def _collective_pending() -> bool:
    native = sys.modules["torch"]._C._distributed_c10d
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json", "_dump_xccl_trace_json"):
        if hasattr(native, name):
            for status in json.loads(getattr(native, name)(False, False)).get("pg_status", {}).values():
                if int(status["last_enqueued_collective"]) > int(status["last_completed_collective"]):
                    return True
    return False


def _main_stack() -> "list[str]":
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    stack: list[str] = []
    while frame and len(stack) < 40:
        stack.append(
            f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
        )
        frame = frame.f_back
    return stack


def _sample() -> "dict[str, Any]":
    stack = _main_stack()
    # The flight recorder misses gloo's send and recv, and the rendezvous; the stack shows them.
    waiting = bool(stack) and stack[0].startswith(("distributed_c10d.py:", "rendezvous.py:"))
    with _inside_torch:
        groups = _counters()
        try:
            waiting = waiting or (bool(groups) and _collective_pending())
        except Exception:
            return {"groups": groups, "waiting": waiting, "stack": stack}
    return {"groups": groups, "waiting": waiting, "stack": stack}


def _connect(env: "dict[str, str]") -> "socket.socket | None":
    # Ranks that a script started on other nodes inherit its CAMPAIGN_HOST, so try the real name too.
    for host in (env.get("CAMPAIGN_HOST"), os.uname().nodename.lower().partition(".")[0]):
        address = f"{env['CAMPAIGN_AGENT']}-{host}"
        agent = socket.socket(socket.AF_UNIX)
        if agent.connect_ex("\0" + address[1:] if address.startswith("@") else address) == 0:
            return agent
        agent.close()
    return None


def _report(env: "dict[str, str]") -> None:
    """An agent that dies is replaced, so this keeps dialling."""
    try:
        time.sleep(_SAMPLE_SECONDS)
        while True:
            if agent := _connect(env):
                os.register_at_fork(after_in_child=agent.close)
                with agent:
                    _report_to(agent, env)
            time.sleep(1)
    except Exception:
        return


def _report_to(agent: socket.socket, env: "dict[str, str]") -> None:
    report: dict[str, Any] = {"is": "python", "pid": os.getpid(), "stack_signal": _STACK_SIGNAL}
    report.update(key=env["CAMPAIGN_AGENT_KEY"], mark=env["CAMPAIGN_ATTEMPT_MARK"])
    while True:
        try:
            # A broken pipe must not signal a script that has put SIGPIPE back to its default.
            agent.sendall(json.dumps(report).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            return
        waits = 0
        for _ in range(_SAMPLES_PER_REPORT):
            time.sleep(_SAMPLE_SECONDS)
            report = _sample()
            waits += report["waiting"]
        report.update(waited=waits / _SAMPLES_PER_REPORT, rank=os.environ.get("RANK"))


def _note_crash(stop_file: str) -> None:
    """The log cannot tell an exception that ended this process from one that it printed and handled."""
    path = os.path.join(os.path.dirname(stop_file), "crashed")
    if hasattr(sys, "last_value") and not os.path.exists(path):
        try:
            open(path, "w").close()
        except OSError:
            return


def _start() -> None:
    if stop_file := os.environ.get("CAMPAIGN_STOP_FILE"):
        atexit.register(_note_crash, stop_file)
    faulthandler.register(_STACK_SIGNAL, file=2, all_threads=True)
    atexit.register(_inside_torch.acquire, timeout=2)
    os.register_at_fork(
        before=lambda: _inside_torch.acquire(timeout=2), after_in_parent=_release, after_in_child=_release
    )
    threading.Thread(target=_report, args=(dict(os.environ),), name="campaign-beats", daemon=True).start()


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

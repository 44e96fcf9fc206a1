"""The parent of one rank: gives it torchrun's variables, and tells the agent exactly how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from typing import Any

from campaign.node import processes
from campaign.node.names import locate
from campaign.node.wire import agent_address, encode

STDERR_TAIL = 16 << 10

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A launcher or scheduler that sends these sends them to the rank as well.
_OUTLIVED = (signal.SIGUSR1, signal.SIGUSR2)


def rank_environment(plan: dict[str, Any], host: str, rank: int) -> dict[str, str]:
    hosts, per_node = plan["hosts"], plan["per_node"]
    env = {**os.environ, **plan["env"], "CAMPAIGN_HOST": host}
    env[processes.MARK] = plan["mark"]
    env["NODE_RANK"] = env["GROUP_RANK"] = str(rank // per_node)
    if plan["launch"] == "nodes":
        env["PET_NODE_RANK"] = env["NODE_RANK"]
    place = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts) * per_node,
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
    }
    for name, value in place.items():
        if plan["starts_own_ranks"]:  # each of them would inherit RANK=0
            env.pop(name, None)
        else:
            env[name] = str(value)
    hook = os.path.join(os.path.dirname(__file__), "hook")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [hook, env.get("PYTHONPATH")]))
    env["PWD"] = plan["cwd"]
    return env


def _connect(plan: dict[str, Any], host: str, rank: int) -> socket.socket | None:
    agent = socket.socket(socket.AF_UNIX)
    agent.settimeout(5)
    hello = {"is": "shim", "rank": rank, "pid": os.getpid(), "key": plan["env"]["CAMPAIGN_AGENT_KEY"]}
    try:
        agent.connect(agent_address(plan["env"]["CAMPAIGN_AGENT"], host))
        agent.sendall(encode({**hello, "mark": plan["mark"], "next_lease": plan["next_lease"]}))
    except OSError:
        agent.close()
        return None
    return agent


def _relay(data: bytes) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()


def _watch(child: subprocess.Popen[bytes], agent: socket.socket | None, next_lease: str) -> bytes:
    """Relay the rank's stderr until it exits, and return its tail. With no agent, guard the lease."""
    assert child.stderr
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    stderr = child.stderr.fileno()
    watched = [wake, stderr] + ([agent.fileno()] if agent else [])
    tail = b""
    last_reads = 64  # what the rank left behind may go on writing
    while last_reads:
        ended = child.poll() is not None
        ready = select.select(watched, [], [], 0 if ended else 1)[0]
        for source in ready:
            data = os.read(source, 1 << 16) if source in (wake, stderr) else b""
            if not data:
                watched.remove(source)
            elif source == stderr:
                _relay(data)
                tail = (tail + data)[-STDERR_TAIL:]
        if ended:
            last_reads = last_reads - 1 if stderr in ready else 0
        elif (agent is None or agent.fileno() not in watched) and os.path.exists(next_lease):
            processes.end_all(None, [child.pid])
    return tail


def _report(ending: dict[str, Any], agent: socket.socket | None, folder: str) -> None:
    """Tell the agent. A failure that it cannot pass on goes by the disk instead."""
    if agent:
        with contextlib.suppress(OSError):
            agent.sendall(encode(ending))
            if agent.recv(1):
                return
    if ending["status"]:
        path = os.path.join(folder, str(ending["rank"]))
        with open(path, "wb") as file:
            file.write(encode({"format": 1, **ending}))
        os.rename(path, f"{path}.json")


def main(plan_file: str) -> int:
    with open(plan_file, encoding="utf-8") as file:
        plan = json.load(file)
    host, rank = locate(plan["hosts"], plan["per_node"], plan["rank_variables"])
    if os.path.exists(plan["next_lease"]):
        return 1  # a launch that arrives after its attempt has ended
    agent = _connect(plan, host, rank)
    try:
        child = subprocess.Popen(
            plan["argv"],
            cwd=plan["cwd"],
            env=rank_environment(plan, host, rank),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            close_fds=False,  # PMI hands a rank its connection as an open descriptor
        )
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        status = 127 if missing else 126
        tail = f"campaign: {error.filename}: {'command not found' if missing else error.strerror}\n".encode()
        _relay(tail)
    else:
        for number in _PASSED_ON:
            signal.signal(number, lambda received, _: child.send_signal(received))
        for number in _OUTLIVED:
            signal.signal(number, lambda *_: None)
        tail = _watch(child, agent, plan["next_lease"])
        status = child.returncode
    if status < 0:
        _relay(f"{host}: rank {rank} died from signal {-status}\n".encode())
    ending = {"host": host, "rank": rank, "status": status}
    ending["stderr"] = tail.decode(errors="replace") if status else ""
    with contextlib.suppress(OSError):
        _report(ending, agent, plan["exits"])
    return 128 - status if status < 0 else status

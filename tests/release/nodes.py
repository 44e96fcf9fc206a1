"""Plays a running job of the release to the agent and the shim of whichever version is installed."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil

from tests.release.archive import blank, fill
from tests.support.waiting import wait_for

SECONDS = 90


class Peer:
    """One end of a connection that carries a JSON object on each line."""

    def __init__(self, connection):
        connection.settimeout(SECONDS)
        self.connection, self.lines = connection, connection.makefile()

    def send(self, message):
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def hear(self, wanted=lambda message: True):
        for _, line in zip(range(2 * SECONDS), self.lines, strict=False):  # an agent beats once a second
            if wanted(message := json.loads(line)):
                return message
        raise AssertionError("the message did not come")

    def hear_kind(self, kind):
        return self.hear(lambda message: message.get("is") == kind)

    def ask(self, request):
        self.send(request)
        return self.hear(lambda message: (message.get("is"), message.get("id")) == ("reply", request["id"]))

    def ask_until(self, request, is_final):
        def final_reply():
            reply = self.ask(request)
            return reply if is_final(reply["value"]) else None

        return wait_for(final_reply, f"the last answer to `{request['do']}`", SECONDS)


class Node(contextlib.ExitStack):
    """The files of a recorded job in `folder`, and the processes that are started from them."""

    def __init__(self, python, folder, job):
        super().__init__()
        where = "import campaign; print(campaign.__path__[0])"
        package = subprocess.check_output([python, "-Pc", where], text=True).strip()
        self.start_command = [python, "-I", "-S", f"{package}/node/start.py"]
        self.values = {
            "<PATH>": f"{Path(python).parent}:{os.defpath}",
            "<PYTHON>": str(python),
            "<PROJECT>": str(folder),
            "<TOKEN>": secrets.token_hex(6),
        }
        self.job = json.loads(fill(json.dumps(job), self.values))
        self.plan = self.job["launch.json"]
        self.host = self.plan["hosts"][0]
        for path in (self.plan["exits"], self.plan["cwd"], self.plan["env"]["CAMPAIGN_CHECKPOINTS"]):
            Path(path).mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("node") / "rank.py", self.plan["cwd"])
        self.agent_address = f"\0{self.plan['env']['CAMPAIGN_AGENT'][1:]}-{self.host}"

    def start(self, command):
        env = os.environ | {"CAMPAIGN_VIRTUAL_NODES": "1", "CAMPAIGN_LAUNCH_RANK": "0"}
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, process_group=0)
        self.enter_context(process)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def start_agent(self):
        """Returns its process, and the supervisor's end of its connection."""
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(SECONDS)
        file = Path(self.job["agents.json"]["file"])
        file.parent.mkdir(parents=True)
        here = {"supervisor": ["127.0.0.1"], "port": listener.getsockname()[1]}
        file.write_text(json.dumps(self.job["agents.json"] | here))
        process = self.start([*self.start_command, "agent", file, self.host])
        return process, Peer(self.enter_context(listener.accept()[0]))

    def start_shim(self):
        """Returns once its rank has logged a step."""
        file = Path(self.plan["exits"]).with_name("launch.json")
        file.write_text(json.dumps(self.plan))
        shim = self.start([*self.start_command, "shim", file])
        assert shim.stdout.readline().startswith(b"step: 1"), "the rank did not start"
        return shim

    def portable(self, heard):
        return json.loads(blank(json.dumps(heard), self.values))


def is_asleep(report):
    """Whether the rank had reached its last line when it was sampled. Until then its stack varies."""
    return any(frame.startswith("rank.py:16 ") for frame in report["stack"])


def supervise(python, folder, job):
    """As the release's supervisor. Returns what the agent said, and how the processes ended."""
    with Node(python, folder, job) as node:
        requests = node.job["requests"]
        process, agent = node.start_agent()
        heard = {"hello": agent.hear()}
        agent.send(requests["note"])
        for name in ("devices", "probe", "port"):
            heard[name] = agent.ask(requests[name])
        heard["failed probe"] = agent.ask(requests["probe"] | {"argv": ["false"]})
        if "prepare" in requests:
            heard["prepare"] = agent.ask_until(requests["prepare"], lambda value: "busy" not in value)

        shim = node.start_shim()
        heard["started"] = agent.hear_kind("started")
        agent.send(requests["measure"])
        heard["inspect"] = agent.ask_until(requests["inspect"], lambda rows: any(map(is_asleep, rows)))
        heard["beat"] = agent.hear_kind("beat")
        for row in heard["inspect"]["value"]:
            row["stack"] = row["stack"][0].partition(":")[0]
        heard["forked"] = not psutil.Process(shim.pid).children()
        agent.send(requests["warn"])
        heard["exit"], heard["shim's code"] = agent.hear_kind("exit"), shim.wait(SECONDS)

        shim = node.start_shim()
        agent.hear_kind("started")
        agent.send(requests["dump"])
        agent.send(requests["drill"])
        heard["kill"] = agent.ask(requests["kill"])
        heard["killed"] = shim.wait(SECONDS) != 0
        agent.send(requests["quit"])
        heard["agent's code"] = process.wait(SECONDS)
        return node.portable(heard)


def listen(python, folder, job):
    """As the release's agent. Returns what the shim and the hook in its rank said."""
    with Node(python, folder, job) as node, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(node.agent_address)
        listener.listen()
        listener.settimeout(SECONDS)
        process = node.start_shim()
        shim, hook = (Peer(node.enter_context(listener.accept()[0])) for _ in range(2))
        heard = {"shim's hello": shim.hear(), "hook's hello": hook.hear(), "report": hook.hear(is_asleep)}
        os.kill(heard["hook's hello"]["pid"], signal.SIGUSR1)
        heard["ending"] = shim.hear()
        shim.send({})
        heard["shim's code"] = process.wait(SECONDS)
        return node.portable(heard)


def rejoin(python, folder, job, said):
    """As the release's shim and hook, which `said` this, to an agent that has replaced a dead one."""
    with Node(python, folder, job) as node:
        said, requests = json.loads(fill(json.dumps(said), node.values)), node.job["requests"]
        _, agent = node.start_agent()
        agent.hear()
        agent.send(requests["note"])
        rank = node.start(["sleep", "600"])
        shim, hook = (Peer(node.enter_context(socket.socket(socket.AF_UNIX))) for _ in range(2))
        for peer, hello in ((shim, "shim's hello"), (hook, "hook's hello")):
            peer.connection.connect(node.agent_address)
            peer.send(said[hello] | {"pid": rank.pid})
        hook.send(said["report"] | {"groups": {"0": 7}})
        heard = {"beat": agent.hear(lambda message: message.get("counting"))}
        shim.send(said["ending"])
        heard["exit"], heard["receipt"] = agent.hear_kind("exit"), shim.hear()
        return node.portable(heard)

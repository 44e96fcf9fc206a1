"""The `mpiexec` of benchmarks/beats.py. It plays a group of agents, or the ranks' output."""

import contextlib
import functools
import json
import os
import random
import selectors
import socket
import sys
import time
from pathlib import Path

from campaign.node.ranks import merge_alike
from campaign.node.wire import Channel, encode

RANKS_PER_NODE = 12
TICK = 0.1
WAITING = ["distributed_c10d.py:3150 in all_reduce", "c10d_logger.py:83 in wrapper", "train.py:212 in step"]
WEDGED = ["queue.py:171 in get", "dataloader.py:1251 in _try_get_data", "train.py:198 in step"]


def current_fault(folder, mark):
    """With the step at which it stopped all ranks. A step takes a second."""
    with contextlib.suppress(FileNotFoundError):
        fault = json.loads((folder / "fault").read_text())
        if mark.endswith(f"-{fault['attempt']}"):
            return fault | {"step": int((folder / "fault").stat().st_mtime)}
    return None


def note_cpu(folder, event, mark):
    """The supervisor's CPU seconds when any agent first saw this."""
    user, system = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[11:13]
    with contextlib.suppress(FileExistsError), open(folder / f"{event}-{mark.split('-')[1]}", "x") as file:
        file.write(str((int(user) + int(system)) / os.sysconf("SC_CLK_TCK")))


@functools.cache
def rows(place, wedged):
    """Each rank is in the world's group, its node's, and one of 12 data-parallel ones."""
    found = []
    for local in range(RANKS_PER_NODE):
        stuck = wedged and local == 7
        row = {"gone": False, "stale": False, "busy": False, "awaits": None, "waiting": not stuck}
        groups = {"0": 900, f"node-{place}": 7200 - stuck, f"data-{local}": 1800}
        rank = str(place * RANKS_PER_NODE + local)
        found.append(row | {"rank": rank, "groups": groups, "stack": WEDGED if stuck else WAITING})
    return merge_alike(found)


class Agent:
    def __init__(self, job, host, place):
        self.host, self.place, self.mark = host, place, ""
        self.channel = Channel(socket.create_connection(("127.0.0.1", job["port"])))
        self.channel.send({"host": host, "key": job["key"]})
        self.due = time.monotonic() + random.Random(host).random() * job["beat"]

    def beat(self, step):
        counters = {"collectives": step * 11 * RANKS_PER_NODE, "counting": RANKS_PER_NODE, "waited": 0.25}
        self.channel.write(encode({"is": "beat", "mark": self.mark, **counters}))

    def obey(self, request, fault):
        if request["do"] == "note":
            self.mark = request["mark"]
        elif request["do"] == "inspect":
            value = rows(self.place, bool(fault) and fault["host"] == self.host)
            self.channel.send({"is": "reply", "id": request["id"], "value": value})
        elif "id" in request:
            value = {"devices": 0, "port": 29_500, "kill": True}.get(request["do"])
            self.channel.send({"is": "reply", "id": request["id"], "value": value})


def play_agents(folder, job, hosts):
    places = {host: place for place, host in enumerate((folder / "hosts").read_text().split())}
    agents, selector, seen = (
        [Agent(job, host, places[host]) for host in hosts],
        selectors.DefaultSelector(),
        set(),
    )
    for agent in agents:
        selector.register(agent.channel.sock, selectors.EVENT_READ, agent)
    silent = set()
    while selector.get_map():
        time.sleep(TICK)
        fault, now = current_fault(folder, agents[0].mark), time.monotonic()
        silent |= {fault["host"]} if fault and fault["fault"] == "silence" else set()
        for key, _ in selector.select(0):
            for request in key.data.channel.receive():
                event = {"inspect": "asked", "dump": "decided", "kill": "decided"}.get(request["do"])
                if event and (event, request["mark"]) not in seen:
                    seen.add((event, request["mark"]))
                    note_cpu(folder, event, request["mark"])
                if key.data.host not in silent:
                    key.data.obey(request, fault)
            if key.data.channel.broken:
                selector.unregister(key.fileobj)
        for agent in agents:
            if agent.due <= now and agent.host not in silent:
                agent.due += job["beat"]
                agent.beat(fault["step"] if fault else int(time.time()))


def play_ranks(folder, plan):
    (folder / f"training-{plan['env']['CAMPAIGN_ATTEMPT']}").touch()
    step = 1000 * int(plan["env"]["CAMPAIGN_ATTEMPT"])
    while True:
        if not current_fault(folder, plan["mark"]):
            print(f"step: {(step := step + 1)}  loss: {2 + random.random() / 10:.4f}", flush=True)
        time.sleep(1)


if __name__ == "__main__":
    if "agent" in sys.argv:
        play_agents(Path(sys.argv[1]), json.loads(Path(sys.argv[-2]).read_text()), sys.argv[-1].split(","))
    else:
        play_ranks(Path(sys.argv[1]), json.loads(Path(sys.argv[-1]).read_text()))

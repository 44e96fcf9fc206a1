"""How each launcher is started on the benchmark's script, and a run of it that can be watched and struck."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from campaign.node.probe import free_port

TRAINER = Path(__file__).with_name("restart_trainer.py")
SCRIPT = [TRAINER.name, "checkpoints", "stamps"]
CAMPAIGN = [sys.executable, "-m", "campaign"]
COMMAND = f'python {TRAINER.name} "$CAMPAIGN_CHECKPOINTS" "$BENCH_RUN/stamps"'


@dataclass(frozen=True)
class Contestant:
    title: str
    commands: Callable[[Path], list[list[str]]]  # from the run's folder
    env: dict[str, str] = field(default_factory=dict)
    kills: int = 5
    runs: int = 1


def _peer(program):
    path = os.pathsep.join([os.environ.get("PEERS", ""), os.path.dirname(sys.executable), os.environ["PATH"]])
    return shutil.which(program, path=path)


def _elastic(program, *flags):
    def commands(_):
        meeting = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free_port()}",
            "--local-addr=127.0.0.1",
        ]
        return [[program, "--nnodes=1", "--nproc-per-node=2", "--max-restarts=99", *meeting, *flags, *SCRIPT]]

    return commands


def campaign_run(site="local", **keys):
    def commands(folder):
        stage = {"command": COMMAND, "ranks_per_node": 2, **keys}
        (folder / "bench.yaml").write_text(json.dumps({"site": site, "stages": {"train": stage}}))
        return [[*CAMPAIGN, "run", "bench.yaml", "--detach"]]

    return commands


def _campaign_launch(*flags):
    return lambda _: [[*CAMPAIGN, "launch", "--auto-retry", "-n", "2", *flags, "--", COMMAND]]


BARE = Contestant("no launcher", lambda _: [["env", f"RANK={rank}", "python", *SCRIPT] for rank in (0, 1)])
ON_SLURM = {
    "slurm-cold": Contestant("campaign run on Slurm, cold", campaign_run("slurm", nodes=2, ranks_per_node=1)),
    "slurm-warm": Contestant(
        "campaign run on Slurm, warm",
        campaign_run("slurm", nodes=2, ranks_per_node=1, restart="warm"),
        kills=15,
    ),
}


def contestants():
    torchrun, own_store = _peer("torchrun"), {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    found = {
        "torchrun": Contestant("torchrun, defaults", _elastic(torchrun), kills=3),
        "torchrun-best": Contestant(
            "torchrun, best", _elastic(torchrun, "--monitor-interval=0.01"), own_store, 7
        ),
        "warm": Contestant("campaign run, warm", campaign_run(restart="warm"), kills=21),
        "cold": Contestant("campaign run, cold", campaign_run(), kills=7),
        "launch-warm": Contestant("campaign launch, warm", _campaign_launch("--restart", "warm"), kills=21),
        "launch-cold": Contestant("campaign launch, cold", _campaign_launch(), kills=3),
    }
    if program := _peer("ft_launcher"):
        usual = [program, "--ignore-missing-fault-tol-cfg", "--ft-rank-heartbeat-timeout=2700"]
        quick = ["--monitor-interval=0.01", "--ft-restart-check-interval=0.01"]
        found["ft"] = Contestant("ft_launcher, defaults", _elastic(*usual), kills=3)
        found["ft-best"] = Contestant("ft_launcher, best", _elastic(*usual, *quick), own_store, kills=3)
    if program := _peer("ezpz"):
        # Its pause doubles with each failure and has no setting, so only first failures count: its best.
        command = [program, "launch", "-n", "2", "--retries", "9", "--", "python", *SCRIPT]
        mpi = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "WANDB_MODE": "disabled"}
        env = mpi | {"SLURM_CONF": os.devnull}  # it calls sacct, which would ask DNS for a controller
        found["ezpz"] = Contestant("ezpz, defaults and best", lambda _: [command], env, kills=1, runs=3)
    return found


class Stamp(NamedTuple):
    event: str
    rank: int
    pid: int
    time: float


class Run:
    def __init__(self, contestant, env=(), trainer=TRAINER):
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        self.stamps = []
        shutil.copy(trainer, self.folder / TRAINER.name)
        (self.folder / "stamps").touch()
        self._unread = open(self.folder / "stamps", "rb")  # noqa: SIM115
        self._env = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
            "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
            "BENCH_RUN": str(self.folder),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            **contestant.env,
            **dict(env),
        }
        with open(self.folder / "output", "wb") as output:
            self._children = [
                subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=output, stderr=output)
                for command in contestant.commands(self.folder)
            ]

    def read(self):
        for line in self._unread.readlines():
            event, rank, pid, when = line.split()
            self.stamps.append(Stamp(event.decode(), int(rank), int(pid), float(when)))

    def await_steps(self, count, since, timeout):
        """Until both ranks have taken `count` steps in processes that began after `since`: their stamps."""
        while time.monotonic() < since + timeout:
            time.sleep(0.1)  # the stamps hold the times, so this need not hurry
            self.read()
            entries = {s.rank: s for s in self.stamps if s.event == "entry" and s.time > since}
            own = [
                [s for s in self.stamps if s[1:3] == e[1:3] and s.time >= e.time] for e in entries.values()
            ]
            if len(own) == 2 and all(sum(s.event == "step" for s in stamps) >= count for stamps in own):
                return own
        return None

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("BENCH_RUN") == str(self.folder)]

    def rank(self, number):
        """Its stamps give its pid as it sees it, which on the test cluster is not ours."""
        pid = next(s.pid for s in reversed(self.stamps) if s.rank == number)
        for process in self.processes():
            with contextlib.suppress(OSError):
                inner = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].split("\n")[0]
                seen = process.info["environ"]
                if int(inner.split()[-1]) == pid and seen.get("RANK", str(number)) == str(number):
                    return process
        raise LookupError(f"rank {number} is gone")

    def helpers(self):
        ranks = {self.rank(0), self.rank(1)}
        return [process for process in self.processes() if process not in ranks]

    def close(self):
        if (self.folder / "runs").exists():
            subprocess.run([*CAMPAIGN, "stop", "--now"], cwd=self.folder, env=self._env, capture_output=True)
        while left := [process for process in self.processes() if process.pid != os.getpid()]:
            send(left, signal.SIGKILL)
            time.sleep(0.05)
        for child in self._children:
            child.wait()
        self._unread.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)

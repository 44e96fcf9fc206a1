"""A real multi-node Slurm for tests, through the `slurm-cluster` script."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[1] / "slurm-cluster"
UNPACKED = Path(__file__).parents[2] / ".venv/slurm"  # where `make slurm` leaves a newer one
CHOSEN = Path(typed).absolute() if (typed := os.environ.get("CAMPAIGN_TEST_SLURM")) else None


def require(available, reason):
    """Skip where something is missing, except in CI, which has to provide it."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    @property
    def env(self):
        """What a process needs to reach this cluster."""
        return {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
        }

    def do(self, verb, *arguments, **env):
        command = ["bash", SCRIPT, verb, self.folder, *arguments]
        subprocess.run(command, check=True, env=os.environ | env, stdin=subprocess.DEVNULL)

    def client(self, *command):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, env=os.environ | self.env
        ).stdout

    @contextlib.contextmanager
    def outage(self):
        """The controller is stopped, and clients give up on it after two seconds."""
        conf = self.folder / "etc/slurm.conf"  # each client reads it anew
        usual = conf.read_text()
        self.do("stop-controller")
        try:
            conf.write_text(re.sub(r"MessageTimeout=\d+", "MessageTimeout=2", usual))
            yield
        finally:
            conf.write_text(usual)
            self.do("start-controller")

    def controller(self):
        init = psutil.Process(int((self.folder / "hosts/slctl/init").read_text().split()[0]))
        return next(process for process in init.children() if process.name() == "slurmctld")

    def queue(self, states="PENDING,RUNNING"):
        """Rows of id, state and name."""
        listing = self.client("squeue", "-h", "-t", states, "-o", "%i|%T|%j")
        return sorted(tuple(row.split("|")) for row in listing.splitlines())


@contextlib.contextmanager
def slurm_cluster(nodes=4, accounting=False, **settings):
    """`settings` are the script's CLUSTER_* variables.

    With `accounting` it is the unpacked Slurm. CAMPAIGN_TEST_SLURM names such a folder for every cluster.
    """
    installed = shutil.which("slurmctld", path="/usr/sbin:/usr/bin")
    require(os.geteuid() == 0 and installed, "a real Slurm needs root, slurmctld and slurmd")
    if accounting or CHOSEN:
        unpacked = CHOSEN or UNPACKED
        is_there = (unpacked / "usr/sbin/slurmdbd").exists() and shutil.which("mariadbd", path="/usr/sbin")
        lacks = f"accounting needs MariaDB and a Slurm in {unpacked}: see `make slurm`"
        assert is_there or not CHOSEN, lacks
        require(is_there, lacks)
        settings |= {"CLUSTER_SLURM": str(unpacked), "CLUSTER_ACCOUNTING": "1"}
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")))
    try:
        cluster.do("up", str(nodes), **settings)
        yield cluster
    finally:
        cluster.do("down")

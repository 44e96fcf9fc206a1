"""Has the release run campaigns halfway, and stores them with what it then says about them."""

import contextlib
import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import time
from pathlib import Path

import psutil

from tests.release import archive
from tests.release.archive import RUN
from tests.release.compare import ANYTHING, TEXT, steady
from tests.release.views import read_views
from tests.support.cluster import slurm_cluster
from tests.support.pbs import stand_in
from tests.support.waiting import wait_for

PROJECT = Path(__file__).with_name("project")

# Every value of every stage, including those that its plan leaves out.
READ_STAGES = """
import json, pathlib
from campaign.journal.layout import RunDir
from campaign.journal.state import State
declared = State(RunDir(pathlib.Path("runs/demo"))).declared
print(json.dumps({name: each.model_dump(mode="json") for name, each in declared.items()}))
"""


class Campaign:
    """A copy of `project/`, driven by the release."""

    def __init__(self, python, folder):
        self.python, self.folder, self.run = python, folder, folder / RUN

    def cli(self, *arguments, codes=(0,)):
        command = [self.python, "-P", "-m", "campaign", *arguments, "--json"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode in codes, done.stdout + done.stderr
        return json.loads(done.stdout)

    def start(self, *arguments):
        shutil.copytree(PROJECT, self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        self.run.mkdir(parents=True)
        (self.run / "hold").touch()
        self.cli("run", *arguments, "--detach")

    def stage(self, name):
        return self.cli("status", codes=(0, 1))["stages"][name]

    def until_halfway(self, name, saved, attempts=1):
        """Until that step is saved, and the next job is queued."""

        def is_there():
            stage = self.stage(name)
            jobs = [job["state"] for job in stage["jobs"] if job["state"] != "ended"]
            step = (stage["checkpoint"] or {}).get("step")
            return (step, len(stage["attempts"]), jobs) == (saved, attempts, ["running", "queued"])

        wait_for(is_there, f"{name} to save step {saved}", 180)

    def ask_to_leave(self, name):
        """As a scheduler's warning does."""
        wanted = ["campaign.chain.job", str(self.run), name, "1"]
        processes = psutil.process_iter(["cmdline"])
        next(p for p in processes if (p.info["cmdline"] or [])[3:] == wanted).send_signal(signal.SIGUSR1)
        wait_for(lambda: self.stage(name)["jobs"][0]["state"] == "ended", f"the job of {name} to leave")

    def store(self, target):
        shutil.copytree(self.folder, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        (target / RUN / "hold").unlink()
        values = archive.placeholders(self.folder, self.python)
        archive.rewrite(target, lambda text: archive.blank(text, values))


def make_local(python, work, stored):
    """`queued`: its jobs have left, and their successors have not begun. `stopped`: the same, stopped."""
    campaign = Campaign(python, work / "local/user/project")
    campaign.start("local.yaml")
    campaign.until_halfway("train", saved=40, attempts=3)
    campaign.cli("rollback", "train", "--to", "35")
    campaign.until_halfway("train", saved=40, attempts=4)
    campaign.cli("artifacts", "pin", "train@25")
    campaign.cli("branch", "train@35", "--like", "tune", "--name", "side")
    campaign.until_halfway("side", saved=5)
    campaign.until_halfway("pretrain", saved=4)
    wait_for(lambda: campaign.stage("score@30")["state"] == "done", "score@30")
    campaign.cli("hosts", "exclude", "node1", "--reason", "Its fan is broken.")
    jobs = [json.loads(path.read_text()) for path in campaign.run.glob("local/*/job.json")]
    keepers = [job["keeper"]["pid"] for job in jobs if job["state"] == "queued"]
    try:
        for keeper in keepers:
            os.kill(keeper, signal.SIGSTOP)
        for name in ("pretrain", "train", "side"):
            campaign.ask_to_leave(name)
        campaign.store(stored / "queued")
    finally:
        campaign.cli("stop")
        for keeper in keepers:
            os.kill(keeper, signal.SIGCONT)
    wait_for(lambda: not any('"queued"' in job.read_text() for job in campaign.run.glob("local/*/job.json")))
    campaign.store(stored / "stopped")


def make_batch(python, work, stored, site):
    """The first job has left, and its successor waits. `successor.sh` is the scheduler's copy of that."""
    campaign = Campaign(python, work / site / "user/project")
    with slurm_cluster() if site == "slurm" else stand_in(work) as cluster, environment(cluster.env):
        campaign.start("batch.yaml", "--profile", site)
        campaign.until_halfway("train", saved=10)
        successor, script = campaign.stage("train")["jobs"][1]["id"], campaign.folder / "successor.sh"
        if site == "slurm":
            cluster.client("scontrol", "hold", successor)
            cluster.client("scontrol", "write", "batch_script", successor, script)
        else:
            cluster.client("qhold", successor)
            shutil.copy(cluster.server.folder / f"{successor}.SC", script)
        campaign.ask_to_leave("train")
        campaign.store(stored / site)


@contextlib.contextmanager
def environment(changes):
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def pack(stored, private):
    """`private` are the paths that nothing may mention."""
    names = "|".join(map(re.escape, (socket.gethostname(), pwd.getpwuid(os.getuid()).pw_name)))
    # A frozen copy lies in a folder that is called `root`, whoever made it.
    name = re.compile(rf"(?<![\w/+])({names})(?![\w/+])".encode())

    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    for path in stored.rglob("*"):
        if path.is_symlink() or path.is_file():
            data = os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()
            assert not any(os.fsencode(place) in data for place in private), f"{path} has a private path"
            assert b"\0" in data or not name.search(data), f"{path} names this machine or its user"
    with tarfile.open(archive.ARCHIVE, "w:xz") as packed:
        for folder in sorted(stored.iterdir()):
            packed.add(folder, folder.name, filter=anonymous)


def record_views(python, work, stored):
    """Each is read twice, at different times, to learn which values stay. So does every stored sentence."""
    records = [path.read_text() for path in (stored / "stopped").rglob("*.json*")]
    answers = []
    for turn in ("first", "second"):
        folder = work / turn
        answers.append(read_views(folder, archive.unpack("stopped", folder, python), python))
        time.sleep(5)
    views = steady(*answers, lambda text: " " not in text or any(json.dumps(text) in r for r in records))
    for view in views.values():
        if "warnings" in view["json"]:  # later releases may have more to warn of
            view["json"]["warnings"] = ANYTHING
    views["report"]["json"]["version"] = TEXT
    return views


def record_stages(python, work, name):
    folder = work / f"stages-{name}"
    values = archive.unpack(name, folder, python)
    stages = subprocess.check_output([python, "-P", "-c", READ_STAGES], cwd=folder, text=True)
    return json.loads(archive.blank(stages, values))


def make(python, work):
    """Writes the archive, and returns the other recordings by name."""
    stored = work / "stored"
    make_local(python, work, stored)
    for site in ("slurm", "pbs"):
        make_batch(python, work, stored, site)
    pack(stored, private=(work, python.parents[2], f"{Path.home()}/.", "/tmp/"))
    finished = Campaign(python, work / "finished")
    archive.unpack("stopped", finished.folder, python)
    finished.cli("run", "local.yaml")
    (weights,) = finished.run.glob("artifacts/pretrain/*/model.safetensors")
    shutil.copyfile(weights, archive.RECORDED / "pretrain.safetensors")
    return {
        "views": record_views(python, work, stored),
        "stages": {name: record_stages(python, work, name) for name in ("stopped", "slurm", "pbs")},
    }

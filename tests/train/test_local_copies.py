"""After a relaunch, shards are read from the node's own disk where that is safe."""

import os
import re
import shutil

import pytest
from torch import nn

from campaign.train import Checkpointer, local, reader, shard_files
from tests.train.ranks import Job
from tests.train.toy import Toy, flip_bit, names

pytestmark = pytest.mark.torch


def attempt(folder, wrap, hosts, steps):
    """Ends as a crash would, without closing."""
    os.environ["CAMPAIGN_HOST"] = hosts[int(os.environ["RANK"])]
    toy = Toy(wrap, folder=folder, every_steps=1)
    for _ in toy.checkpointer.steps(steps):
        toy.advance()
    return toy.digest()


def sources(log):
    found = re.search(r"read (\S+) MB from the nodes' own disks and (\S+) MB from the shared one", log)
    return tuple(float(amount) > 0 for amount in found.groups())


def test_each_rank_reads_what_its_node_has_and_the_rest_from_the_shared_disk(tmp_path):
    def run(hosts):
        job = Job(2, attempt, tmp_path / "shared", "fsdp", hosts, 3, env={"CAMPAIGN_NODE_LOCAL": disk})
        return job.results(), job.log()

    disk = tmp_path / "local"
    saved, _ = run("ab")
    copies = sorted(disk.rglob("*.distcp"), key=lambda path: path.name)
    assert [path.parent.name for path in copies] == ["step-3", "step-3"]

    shared = tmp_path / "shared/step-3/__0_0.distcp"
    flip_bit(shared)  # shows that it is not read
    loaded, log = run("ac")  # a spare has replaced b
    assert (loaded, sources(log)) == (saved, (True, True))

    flip_bit(shared)
    flip_bit(copies[0])
    loaded, log = run("ac")
    assert (loaded, sources(log)) == (saved, (False, True))


def test_a_shard_that_another_node_needs_is_verified_on_the_shared_disk_too(tmp_path):
    """A third rank, which did not exist, needs rank 0's own state."""
    arguments = (attempt, tmp_path / "shared", "ddp", "abc", 2)
    env = {"CAMPAIGN_NODE_LOCAL": tmp_path / "local"}
    Job(2, *arguments, env=env).results()
    flip_bit(tmp_path / "shared/step-2/__0_0.distcp")
    job = Job(3, *arguments, env=env)
    job.results()
    assert "passing over" in job.log()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMPAIGN_NODE_LOCAL", str(tmp_path / "local"))
    return tmp_path / "local"


def crash_after_a_save(folder):
    checkpointer = Checkpointer(nn.Linear(40, 40), folder=folder)
    checkpointer.save(checkpointer.load() + 1)
    checkpointer.wait()
    checkpointer.__exit__(RuntimeError)


@pytest.mark.parametrize("harm", ["none", "others may write", "it fails after the hash"])
def test_a_copy_that_cannot_be_relied_on_is_passed_over(tmp_path, disk, capsys, monkeypatch, harm):
    crash_after_a_save(tmp_path / "shared")
    (folder,) = disk.iterdir()
    if harm == "others may write":
        folder.chmod(0o777)
    elif harm != "none":
        load = shard_files.ShardFiles.load
        monkeypatch.setattr(reader, "SPARE_BYTES", -(1 << 30))  # so that it is not loaded from memory
        monkeypatch.setattr(
            shard_files.ShardFiles, "load", lambda *all: (shutil.rmtree(folder, True), load(*all))
        )
    with Checkpointer(nn.Linear(40, 40), folder=tmp_path / "shared") as checkpointer:
        assert checkpointer.load() == 1
    assert sources(capsys.readouterr().out) == (harm != "others may write", harm != "none")


def test_what_a_killed_job_left_goes_once_its_deadline_has_passed(tmp_path, disk, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(local.time, "time", lambda: now[0])
    for stage, deadline in (("over", 2000), ("running", 9000)):
        monkeypatch.setenv("CAMPAIGN_DEADLINE", str(deadline))
        crash_after_a_save(tmp_path / stage)
    assert len(names(disk)) == 2
    now[0] = 3000.0
    Toy(folder=tmp_path / "next").train(1)
    assert [path.name for path in disk.glob("*/expires-*")] == ["expires-9000"]


@pytest.mark.parametrize(("free", "kept"), [(10_000, ["step-1", "step-2"]), (250, ["step-2"])])
def test_the_last_copy_stays_during_a_save_only_if_there_is_room(tmp_path, monkeypatch, free, kept):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    copies = local.LocalCopies(tmp_path, tmp_path / "shared")
    for step in (1, 2):
        copies.begin(step, 100)
    assert names(copies.folder) == kept

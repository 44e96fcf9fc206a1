"""The background write: its order, its commit and its failures."""

import errno
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from campaign.train import Checkpointer, CheckpointFailed, shards, store
from tests.support.waiting import wait_for
from tests.train.ranks import Job
from tests.train.toy import Toy, names

pytestmark = pytest.mark.torch


def hold(monkeypatch, owner, name):
    """Make calls wait until the gate that is returned is set."""
    gate, original = threading.Event(), getattr(owner, name)

    def held(*arguments):
        assert gate.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, held)
    return gate


def saved_weight(path):
    model = nn.Linear(1, 1, bias=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAMPAIGN_CHECKPOINTS", str(path.parent))
        patch.setenv("CAMPAIGN_RESUME", str(path))
        with Checkpointer(model) as checkpointer:
            checkpointer.load()
    return model.weight.item()


def test_a_second_save_waits_for_the_buffer_and_counts_that_as_stall(tmp_path, monkeypatch):
    model = nn.Linear(1, 1, bias=False)
    gate, now = hold(monkeypatch, shards, "write_shard"), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def wait_100_seconds():
        now[0] += 100
        gate.set()
        threading.Event.wait(checkpointer._released)

    with Checkpointer(model, folder=tmp_path) as checkpointer:
        nn.init.constant_(model.weight, 1)
        checkpointer.save(1)
        nn.init.constant_(model.weight, 2)
        assert not (tmp_path / "step-1").exists()
        buffer = checkpointer._snapshot.copies["model.weight"]
        checkpointer._released.wait = wait_100_seconds
        checkpointer.save(2)
        assert gate.is_set()
        assert checkpointer._snapshot.copies["model.weight"] is buffer
    assert [saved_weight(tmp_path / name) for name in names(tmp_path)] == [1, 2]
    first, second = checkpointer.saves
    assert first.stall < 100 <= second.stall


def test_the_commit_needs_no_further_call(tmp_path):
    with Checkpointer(nn.Linear(1, 1), folder=tmp_path) as checkpointer:
        checkpointer.save(1)
        wait_for((tmp_path / "step-1/.complete").exists)


def test_node_local_disk_frees_the_buffer_before_the_shared_disk_is_done(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMPAIGN_NODE_LOCAL", str(tmp_path / "local"))
    gate = hold(monkeypatch, shards.shutil, "copyfile")
    model = nn.Linear(1, 1, bias=False)
    with Checkpointer(model, folder=tmp_path / "shared") as checkpointer:
        for step in (1, 2):
            nn.init.constant_(model.weight, step)
            checkpointer.save(step)
        assert not checkpointer.saves
        gate.set()
    assert [saved_weight(save.path) for save in checkpointer.saves] == [1, 2]
    assert names(tmp_path / "local") == []


def test_an_unusable_node_local_disk_is_passed_by(tmp_path, monkeypatch):
    (tmp_path / "local").touch()
    monkeypatch.setenv("CAMPAIGN_NODE_LOCAL", str(tmp_path / "local"))
    with pytest.warns(UserWarning, match="straight to the shared disk"):
        saved = Toy(folder=tmp_path / "shared").train(2)
    monkeypatch.delenv("CAMPAIGN_NODE_LOCAL")
    assert Toy(folder=tmp_path / "shared").train(2) == saved


def fill_the_disk(folder, full_rank):
    toy = Toy(width=3000, folder=folder, every_steps=1)
    for step in toy.checkpointer.steps(50):
        toy.advance()
        if step == 2 and toy.rank == full_rank:
            wait_for(lambda: toy.checkpointer.saves)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_write_that_fails_on_one_rank_stops_all_with_the_cause(tmp_path, full_rank):
    for line in Job(2, fill_the_disk, tmp_path, full_rank).errors():
        assert f"CheckpointFailed: {tmp_path}/step-2 was not saved" in line
        assert "File too large" in line
        assert f"(rank {full_rank})" in line
    assert names(tmp_path) == ["step-1"]
    assert Toy(width=3000, folder=tmp_path).checkpointer.load() == 1


def test_after_a_failed_commit_saving_can_go_on(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Checkpointer(nn.Linear(1, 1), folder=tmp_path) as checkpointer:
        with monkeypatch.context() as patch:
            patch.setattr(store, "write_record", full)
            checkpointer.save(1)
            with pytest.raises(CheckpointFailed, match="No space left on device"):
                checkpointer.wait()
        assert names(tmp_path) == []
        checkpointer.save(1)
    assert names(tmp_path) == ["step-1"]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["weight", "exp_avg_sq"])
def test_non_finite_state_is_never_committed(tmp_path, poison, where):
    toy = Toy(folder=tmp_path)
    toy.advance()
    weight = toy.model[0].weight
    (weight.data if where == "weight" else toy.optimizer.state[weight][where])[3, 2] = poison
    toy.checkpointer.save(1)
    with pytest.raises(CheckpointFailed, match=f"{where} holds NaN or infinity"):
        toy.checkpointer.close()
    assert names(tmp_path) == []


def test_an_infinite_mask_is_not_poison(tmp_path):
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    with Checkpointer(model, folder=tmp_path) as checkpointer:
        checkpointer.save(1)
    assert names(tmp_path) == ["step-1"]


def test_keep_retires_the_oldest(tmp_path):
    Toy(folder=tmp_path, every_steps=3, keep=2).train(11)
    assert names(tmp_path) == ["step-11", "step-9"]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    for name in ("checkpoints", "staging"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(f"CAMPAIGN_{name.upper()}", str(tmp_path / name))
    monkeypatch.setenv("CAMPAIGN_RESUME", "")
    return tmp_path


def test_under_a_campaign_nothing_is_deleted_or_written_over(stage):
    Toy(folder=stage / "ignored", every_steps=1, keep=1).train(2)
    Toy().train(2)
    replaced, *kept = names(stage / "checkpoints")
    assert replaced.startswith(".replaced-step-2-")
    assert kept == ["step-1", "step-2"]
    assert (names(stage), names(stage / "staging")) == (["checkpoints", "staging"], [])


@pytest.mark.parametrize("same_file_system", [True, False])
@pytest.mark.parametrize("moment", [(shards, "write_shard"), (store.Store, "commit")], ids=lambda m: m[1])
def test_a_late_commit_fails_once_a_successor_has_taken_over(stage, monkeypatch, same_file_system, moment):
    rename = Path.rename

    def across_mounts(source, target):
        if source.parent.name == "staging":
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return rename(source, target)

    if not same_file_system:
        monkeypatch.setattr(Path, "rename", across_mounts)
    checkpointer = Checkpointer(nn.Linear(1, 1))
    checkpointer.save(1)
    checkpointer.wait()

    gate = hold(monkeypatch, *moment)
    checkpointer.save(2)
    wait_for(lambda: list(stage.glob("*/.partial-2-*")))
    (stage / "staging").rename(stage / "withdrawn")
    (stage / "staging").touch()
    gate.set()
    with pytest.raises(CheckpointFailed, match="a later attempt has taken over"):
        checkpointer.close()
    assert names(stage / "checkpoints") == ["step-1"]


def test_the_advised_interval_is_followed(stage, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setenv("CAMPAIGN_CHECKPOINT_SECONDS", "25")
    with Checkpointer(nn.Linear(1, 1), every_steps=5) as checkpointer:
        for _ in checkpointer.steps(9):
            now[0] += 10
    assert [save.step for save in checkpointer.saves] == [3, 5, 8, 9]


def test_the_advice_is_followed_as_it_changes(stage, monkeypatch):
    now, advice = [0.0], stage / "interval"
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setenv("CAMPAIGN_CHECKPOINT_SECONDS", "20")
    monkeypatch.setenv("CAMPAIGN_INTERVAL_FILE", str(advice))
    with Checkpointer(nn.Linear(1, 1)) as checkpointer:
        for step in checkpointer.steps(13):
            now[0] += 10
            if text := {3: "40\n", 7: "soon", 8: "nan", 11: "10\n"}.get(step):
                advice.write_text(text)
    assert [save.step for save in checkpointer.saves] == [2, 6, 10, 11, 12, 13]


def advised_to_save_rarely(folder):
    toy = Toy(folder=folder)
    toy.train(4)
    return [save.step for save in toy.checkpointer.saves]


def test_all_ranks_follow_the_advice_that_one_reads(tmp_path):
    (tmp_path / "interval").write_text("3600\n")
    env = {"CAMPAIGN_CHECKPOINT_SECONDS": 1e-9, "CAMPAIGN_INTERVAL_FILE": tmp_path / "interval"}
    assert Job(2, advised_to_save_rarely, tmp_path / "saved", env=env).results() == [[4], [4]]

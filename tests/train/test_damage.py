"""A damaged checkpoint is never loaded, and nothing else is taken for damage."""

import errno
import shutil

import pytest
import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader

from campaign.artifacts.checksums import sum_files
from campaign.base.disk import read_record, write_record
from campaign.base.errors import CampaignError
from campaign.train import CheckpointUnreadable
from tests.train.ranks import Job
from tests.train.toy import Toy, flip_bit, names

pytestmark = pytest.mark.torch

SHARD = "__0_0.distcp"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def rewrite_sums(folder):
    """Make the sums fit, as if the files had been written this way."""
    files = read_record(folder / "checksums.json")["files"]
    write_record(folder / "checksums.json", {"files": sum_files(folder, files)})


DAMAGE = {
    "flipped bit": (lambda at: flip_bit(at / SHARD), f"{SHARD} does not match its checksum"),
    "truncated shard": (lambda at: truncate(at / SHARD), "bytes instead of"),
    "empty shard": (lambda at: (at / SHARD).write_bytes(b""), "has 0 bytes"),
    "missing shard": (lambda at: (at / SHARD).unlink(), f"{SHARD} is missing"),
    "another step's shard": (lambda at: shutil.copy(at.parent / "step-1" / SHARD, at), SHARD),
    "flipped metadata": (lambda at: flip_bit(at / ".metadata"), ".metadata does not match"),
    "empty bookkeeping": (
        lambda at: (at / "checkpoint.json").write_bytes(b""),
        "checkpoint.json has 0 bytes",
    ),
    "empty sums": (lambda at: (at / "checksums.json").write_bytes(b""), "checksums.json is damaged"),
    "no sums listed": (
        lambda at: write_record(at / "checksums.json", {"files": {}}),
        "checksums.json is damaged",
    ),
    "no marker": (lambda at: (at / ".complete").unlink(), ".complete is missing"),
    "refused by DCP": (lambda at: ((at / SHARD).write_bytes(b"x" * 999), rewrite_sums(at)), "Error"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_leads_to_the_previous_checkpoint(tmp_path, capsys, kind):
    harm, reason = DAMAGE[kind]
    expected = Toy(folder=tmp_path, every_steps=1).train(3)
    harm(tmp_path / "step-3")
    capsys.readouterr()

    assert Toy(folder=tmp_path).train(3) == expected
    complaint, resumed, *_ = capsys.readouterr().out.splitlines()
    assert complaint.startswith(f"passing over {tmp_path}/step-3: ")
    assert reason in complaint
    assert resumed == f"resumed from {tmp_path}/step-2"
    assert names(tmp_path)[0].startswith(".damaged-step-3-")


def test_with_nothing_whole_it_refuses_to_start_over_however_often_it_is_run(tmp_path):
    Toy(folder=tmp_path, every_steps=1).train(2)
    for path in tmp_path.iterdir():
        flip_bit(path / SHARD)
    for _ in range(2):
        with pytest.raises(CheckpointUnreadable, match="no earlier one is whole"):
            Toy(folder=tmp_path).train(3)


def train(total):
    Toy(every_steps=1).train(total)


def test_under_a_campaign_every_rank_names_the_damage_and_nothing_is_moved(tmp_path):
    env = {"CAMPAIGN_CHECKPOINTS": tmp_path, "CAMPAIGN_RESUME": ""}
    Job(2, train, 2, env=env).results()
    flip_bit(tmp_path / "step-2/__1_0.distcp")
    for line in Job(2, train, 3, env=env | {"CAMPAIGN_RESUME": tmp_path / "step-2"}).errors():
        assert line.endswith(
            f"CheckpointUnreadable: {tmp_path}/step-2: __1_0.distcp does not match its checksum"
        )
    assert names(tmp_path) == ["step-1", "step-2"]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        OSError(errno.EMFILE, "Too many open files"),
        PermissionError(errno.EACCES, "Permission denied"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_machines_trouble_is_not_blamed_on_the_checkpoint(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    Toy(folder=tmp_path, every_steps=1).train(2)
    monkeypatch.setattr(FileSystemReader, "read_data", fail)
    with pytest.raises(type(error)):
        Toy(folder=tmp_path).train(3)
    assert names(tmp_path) == ["step-1", "step-2"]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    Toy(folder=tmp_path, every_steps=1).train(2)
    (tmp_path / "step-2/checkpoint.json").write_text('{"format": 99}')
    rewrite_sums(tmp_path / "step-2")
    with pytest.raises(CampaignError, match="upgrade parsl-campaign"):
        Toy(folder=tmp_path).train(3)
    assert names(tmp_path) == ["step-1", "step-2"]

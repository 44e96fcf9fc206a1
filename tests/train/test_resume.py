"""What was saved comes back exactly."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from campaign.artifacts.checksums import file_names, find_damage, sum_files
from campaign.base.disk import read_record
from campaign.base.errors import BadInput
from campaign.train import Checkpointer, CheckpointMismatch
from campaign.train.shards import ShardWriter
from tests.train.ranks import Job
from tests.train.toy import Toy, names

pytestmark = pytest.mark.torch


def whole_and_interrupted(folder, wrap, optimizer):
    whole = Toy(wrap, optimizer, folder=folder / "whole", every_steps=1).train(7)
    Toy(wrap, optimizer, folder=folder / "interrupted").train(3)
    return whole, Toy(wrap, optimizer, folder=folder / "interrupted").train(7)


@pytest.mark.parametrize(
    ("wrap", "optimizer"),
    [("fsdp", torch.optim.AdamW), ("ddp", torch.optim.AdamW), ("ddp", torch.optim.Adafactor)],
)
def test_a_resumed_run_is_bit_identical(tmp_path, wrap, optimizer):
    """Each rank has its own randomness and data position, and training goes on during every write."""
    job = Job(2, whole_and_interrupted, tmp_path, wrap, optimizer)
    for whole, resumed in job.results():
        assert resumed == whole
    assert f"resumed from {tmp_path}/interrupted/step-3" in job.log()


def whole_and_resumed_at(folder, wrap, steps):
    whole = Toy(wrap, folder=folder / "whole", width=40).train(7)
    for step in steps:
        Toy(wrap, folder=folder / "interrupted", width=40).train(step)
    return whole, Toy(wrap, folder=folder / "interrupted", width=40).train(7)


@pytest.mark.parametrize(("wrap", "size"), [("ddp", 3), ("ddp", 4), ("hsdp", 4)])
def test_so_is_one_on_three_or_four_ranks_where_the_order_of_sums_matters(tmp_path, wrap, size):
    for whole, resumed in Job(size, whole_and_resumed_at, tmp_path, wrap, [1, 4]).results():
        assert resumed == whole


def train(folder, total):
    return Toy(folder=folder).train(total)


def load_then_train(folder):
    toy = Toy(folder=folder)
    return toy.checkpointer.load(), toy.digest(), torch.rand(1).item()


@pytest.mark.parametrize("size", [1, 3])
def test_another_number_of_ranks_loads_the_same_state(tmp_path, size):
    saved = Job(2, train, tmp_path, 3).results()[0]
    steps, digests, draws = zip(*Job(size, load_then_train, tmp_path).results(), strict=True)
    assert (set(steps), set(digests)) == ({3}, {saved})
    assert len(set(draws)) == size


def save_with_dcps_own_planner(folder):
    """As earlier releases did. It also writes the empty shards of an uneven split."""

    def write(writer, snapshot, target):
        dcp.save(dict(snapshot.state.tensors), checkpoint_id=target.folder, process_group=group)
        target.release()
        shards = [] if toy.rank else [path.name for path in target.folder.glob("*.distcp")]
        return sum_files(target.folder, shards)

    toy = Toy("hsdp", folder=folder)
    group, ShardWriter.write = torch.distributed.new_group(backend="gloo"), write
    return toy.train(3)


def test_what_dcps_own_planner_saved_loads_on_any_number_of_ranks(tmp_path):
    saved = Job(4, save_with_dcps_own_planner, tmp_path).results()[0]
    for size in (1, 3):
        assert {result[:2] for result in Job(size, load_then_train, tmp_path).results()} == {(3, saved)}


def test_a_checkpoint_is_plain_dcp_with_a_sum_for_every_file(tmp_path):
    toy = Toy(folder=tmp_path, files={"notes/config.json": b"{}"})
    toy.train(2)
    path = tmp_path / "step-2"
    sums = read_record(path / "checksums.json")["files"]
    assert set(file_names(path)) == {*sums, "checksums.json", ".complete"}
    assert "notes/config.json" in sums
    assert find_damage(path, sums) is None
    assert read_record(path / "checkpoint.json")["step"] == 2

    loaded = {"model": {name: torch.zeros_like(value) for name, value in toy.model.state_dict().items()}}
    dcp.load(loaded, checkpoint_id=path, no_dist=True)
    torch.testing.assert_close(loaded["model"], dict(toy.model.state_dict()), rtol=0, atol=0)


def test_saving_and_loading_before_the_first_step_leaves_adam_untouched(tmp_path):
    with (toy := Toy(folder=tmp_path / "early")).checkpointer:
        toy.checkpointer.save(0)
    assert not toy.optimizer.state
    assert Toy(folder=tmp_path / "early").train(3) == Toy(folder=tmp_path / "plain").train(3)


def test_frozen_and_never_updated_parameters_keep_their_own_state(tmp_path):
    def make():
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("used", "unused", "frozen")})
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = make()
    (model.used(torch.ones(2)) + model.frozen(torch.ones(2))).sum().backward()
    optimizer.step()
    model.frozen.requires_grad_(False)
    with Checkpointer(model, optimizer, folder=tmp_path) as checkpointer:
        checkpointer.save(1)

    model, restored = make()
    model.frozen.requires_grad_(False)
    with Checkpointer(model, restored, folder=tmp_path) as checkpointer:
        checkpointer.load()
    assert set(restored.state_dict()["state"]) == {0, 2}
    torch.testing.assert_close(
        restored.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_several_optimizers_tied_weights_and_compiled_models(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
        model[1].weight = model[0].weight
        return model, [torch.optim.Adam([model[0].weight]), torch.optim.SGD([model[0].bias], momentum=0.9)]

    model, optimizers = make(0)
    model(torch.ones(3).bfloat16()).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    with Checkpointer(torch.compile(model, backend="eager"), optimizers, folder=tmp_path) as checkpointer:
        checkpointer.save(1)

    other, restored = make(1)
    with Checkpointer(other, restored, folder=tmp_path) as checkpointer:
        checkpointer.load()
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    for new, old in zip(restored, optimizers, strict=True):
        torch.testing.assert_close(new.state_dict()["state"], old.state_dict()["state"], rtol=0, atol=0)


def test_a_finished_run_has_no_steps_left_and_saves_nothing_more(tmp_path):
    assert Toy(folder=tmp_path).train(2) == Toy(folder=tmp_path).train(2)
    assert names(tmp_path) == ["step-2"]


@pytest.mark.parametrize(
    ("changes", "total", "message"),
    [
        ({"width": 9}, 5, r"model.0.weight has shape \[7, 5\], not \[9, 5\]"),
        ({"optimizer": torch.optim.SGD}, 5, "its optimizer is AdamW, not SGD"),
        ({}, 1, "at step 2, beyond this run's 1 steps"),
    ],
)
def test_a_changed_program_is_not_mistaken_for_damage(tmp_path, changes, total, message):
    Toy(folder=tmp_path).train(2)
    with pytest.raises(CheckpointMismatch, match=message):
        Toy(folder=tmp_path, **changes).train(total)
    assert names(tmp_path) == ["step-2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": None}, "needs folder"),
        ({"every_steps": 0}, "must be positive"),
        ({"state": {"epoch": 3}}, "must be a dict"),
        ({"state": {"ema": nn.Linear(1, 1)}}, "ModuleDict"),
    ],
)
def test_misuse_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(BadInput, match=message):
        Checkpointer(nn.Linear(1, 1), **{"folder": tmp_path} | options)

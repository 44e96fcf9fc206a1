"""A checkpoint that fails its probe is never committed, and a healthy one always is."""

import json
import math

import pytest
import torch
from torch import nn

from campaign.train import Checkpointer, CheckpointFailed
from campaign.train.probe import rejection_reason
from tests.train.ranks import Job
from tests.train.toy import Toy, names

pytestmark = pytest.mark.torch

MOMENT = "optimizer's exp_avg_sq"


def at(step, weights=100.0, moment=0.01, **more):
    return {"step": step, "norms": {"weights": weights, MOMENT: moment}, **more}


@pytest.mark.parametrize(
    ("before", "now", "reason"),
    [
        (at(1000), at(1100, weights=5000), "norm of the weights is 5000"),
        (at(1000), at(1100, weights=0), "norm of the weights is 0"),
        (at(1000), at(1100, moment=1e9), MOMENT),
        (at(1000, fixed_loss=3), at(1100, fixed_loss=5), "scores 5, up from 3"),
        ({}, at(100, fixed_loss=math.nan), "scores NaN"),
        ({}, at(100, weights=1e9), None),
        (at(1, weights=1e-4, moment=1e-9), at(100, weights=300, moment=50), None),  # warm-up from zero
        (at(1000, moment=0), at(1100, moment=0.9), None),  # GRPO's first reward
        (at(1000, moment=0.9), at(1100, moment=0), None),  # and its last disagreement
        (at(1000, fixed_loss=0.01), at(1100, fixed_loss=0.2), None),
        ({"step": 1000}, at(1100), None),  # an earlier release's checkpoint
    ],
)
def test_what_training_can_explain(before, now, reason):
    found = rejection_reason(now, before)
    assert reason in found if reason else found is None


def blow_up_after_resuming(folder, **options):
    toy = Toy(folder=folder, **options)
    toy.checkpointer.load()
    toy.model[0].weight.data[3, 2] *= 2.0**64  # one flipped bit
    toy.checkpointer.save(3)
    toy.checkpointer.close()


def test_norms_are_compared_with_the_checkpoint_that_was_loaded(tmp_path, reports, monkeypatch):
    reports.use(monkeypatch)
    Toy(folder=tmp_path / "saved").train(2)
    with pytest.raises(CheckpointFailed, match="step-3 was not saved: it failed its probe: the norm"):
        blow_up_after_resuming(tmp_path / "saved")
    assert names(tmp_path / "saved") == ["step-2"]
    (refused,) = reports.of_kind("rejected")
    assert (refused["step"], refused["trusted"]) == (3, 2)
    blow_up_after_resuming(tmp_path / "saved", compare=False)
    assert names(tmp_path / "saved") == ["step-2", "step-3"]


def norm_of_weights(folder, wrap):
    toy = Toy(wrap, folder=folder)
    toy.train(2)
    whole = [getattr(each, "full_tensor", each.detach)() for each in toy.model.parameters()]
    return nn.utils.get_total_norm(whole).item()


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_each_value_counts_once_however_it_is_spread(tmp_path, wrap):
    expected, _ = Job(2, norm_of_weights, tmp_path, wrap).results()
    norms = json.loads((tmp_path / "step-2/checkpoint.json").read_text())["norms"]
    assert norms["weights"] == pytest.approx(expected)


def stray(folder):
    toy = Toy("ddp", folder=folder, every_steps=1)
    for step in toy.checkpointer.steps(2):
        toy.advance()
        if (step, toy.rank) == (2, 1):
            toy.model.module[0].weight.data[3, 2] *= -1


@pytest.mark.parametrize(
    ("size", "reason", "blamed"),
    [(2, "the 2 replicas of model.0.weight disagree", []), (3, "model.0.weight on rank 1", [2])],
)
def test_a_replica_that_strays_is_named_if_it_is_outvoted(tmp_path, reports, size, reason, blamed):
    errors = Job(size, stray, tmp_path / "saved", env=reports.env).errors()
    assert all(reason in line for line in errors)
    assert names(tmp_path / "saved") == ["step-1"]
    assert [report["step"] for report in reports.of_kind("not-finite")] == blamed


@pytest.mark.parametrize(
    ("option", "answers", "reason"),
    [("check", [True, False], "`check` refused it"), ("fixed_loss", [2, torch.tensor(4.0)], "up from 2")],
)
def test_the_users_functions_can_refuse_it(tmp_path, option, answers, reason):
    checkpointer = Checkpointer(nn.Linear(1, 1), folder=tmp_path, **{option: iter(answers).__next__})
    checkpointer.save(1)
    checkpointer.save(2)
    with pytest.raises(CheckpointFailed, match=reason):
        checkpointer.close()
    assert names(tmp_path) == ["step-1"]


def test_the_users_functions_leave_no_trace(tmp_path):
    expected = Toy("ddp", folder=tmp_path / "plain").train(4)
    toy = Toy(
        "ddp", folder=tmp_path / "probed", every_steps=1, check=lambda: toy.model(torch.randn(4, 5)).numel()
    )
    assert toy.train(4) == expected

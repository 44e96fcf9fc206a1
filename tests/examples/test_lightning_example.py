"""examples/lightning, as it is."""

import pytest
import torch

from tests.trainers import faults

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1500)]


def weights(stage):
    return torch.load(stage["outputs"]["model"])["state_dict"]["net.0.weight"]


def test_it_trains_and_its_branch_starts_at_a_step_that_the_script_never_saves(project, example):
    example("lightning")
    project.use(faults.OFFLINE)
    project.cli("run", "lightning.yaml", "--detach")
    faults.until_ended(project, "train")
    assert project.stage()["state"] == "done", project.notes()
    faults.until_ended(project, "cool-down")
    train, branch = project.stage(), project.stage("cool-down")
    assert (train["step"], branch["state"], branch["step"]) == (300, "done", 50), project.notes()

    parent = torch.load(next(project.dir.glob("stages/train/**/step=120.ckpt")))
    assert parent["global_step"] == 120
    start = parent["state_dict"]["net.0.weight"]
    assert 0 < (weights(branch) - start).abs().max() <= 50 * 0.002 < (weights(train) - start).abs().max()

"""What the recipes do when a campaign asks for a replay or a skip."""

import os

import pytest
import torch

from campaign_recipes import optimizer
from tests.recipes.stages import Stage, call
from tests.support.trainer_reports import settings

pytestmark = pytest.mark.torch

COMMON = {"steps": 5, "batch_size": 3, "log_every": 1}


def replayed(recipe, arguments):
    os.environ |= {**settings(replay=[[2, 3]]), "LOCAL_WORLD_SIZE": "1"}
    update = optimizer.Learner.update

    def watched(learner, batches, losses):
        rows = sum(len(batch.tokens) for batch in batches)
        print("seen", rows, torch.are_deterministic_algorithms_enabled(), flush=True)
        return update(learner, batches, losses)

    optimizer.Learner.update = watched
    call(recipe, arguments)


def seen(stage):
    return [line[5:] for line in stage.job.log().splitlines() if line.startswith("seen ")]


@pytest.mark.parametrize("recipe", ["pretrain", "sft"])
def test_a_replay_moves_the_shares_and_changes_nothing_else(tmp_path, pretrained, recipe):
    """Nor does the probe's forward pass. The model has dropout, which has to move with the data."""
    plain = Stage(tmp_path / "plain", recipe, model=pretrained.output, **COMMON).run(2)
    stage = Stage(tmp_path / "replay", recipe, model=pretrained.output, probe_loss=True, **COMMON)
    assert seen(stage.run(2, replayed)) == ["2 False", "1 True", "1 True", "2 False", "2 False"]
    torch.testing.assert_close(stage.weights(), plain.weights(), rtol=0, atol=0)
    assert '"fixed_loss"' in (stage.checkpoints / "step-3/checkpoint.json").read_text()


def test_the_deterministic_mode_holds_in_every_step(tmp_path):
    stage = Stage(tmp_path, "sft", deterministic=True, **COMMON).run(1, replayed)
    assert seen(stage) == ["3 True"] * 5


def skipping(recipe, arguments):
    os.environ |= settings(skip=[[2, 3], [5, 5]])
    call(recipe, arguments)


@pytest.mark.parametrize("recipe", ["pretrain", "sft"])
def test_later_steps_keep_their_own_batches_after_a_skip(tmp_path, recipe):
    """With a rate too small to move the weights, a step's loss tells its batch."""
    losses = Stage(tmp_path / "plain", recipe, lr=1e-20, **COMMON).run().series()
    stage = Stage(tmp_path / "skip", recipe, lr=1e-20, **COMMON).run(1, skipping)
    assert len(set(losses)) == 5
    assert stage.series() == [losses[0], losses[3]]
    assert stage.job.log().count("skipping the batches") == 2

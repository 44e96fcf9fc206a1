"""A stage that is interrupted ends where an undisturbed one does."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from campaign_recipes import optimizer
from campaign_recipes.data.template import PLAIN_TEMPLATE
from tests.recipes.stages import Stage, call, write_rows
from tests.support.waiting import wait_for

pytestmark = pytest.mark.torch

COMMON = {"steps": 7, "save_every": 3, "batch_size": 5, "log_every": 1}
ARGUMENTS = {
    "pretrain": COMMON,
    "sft": COMMON | {"micro_batch_size": 2},
    "grpo": COMMON
    | {"reward": "tests.recipes.stages:noisy_reward", "group_size": 3, "max_new_tokens": 3, "kl": 0.1}
    | {"updates_per_step": 2},
}


def during_step_five(action):
    begin = optimizer.Learner.begin

    def interrupted(learner, step):
        if step == 5:
            wait_for(Path(os.environ["CAMPAIGN_CHECKPOINTS"], "step-3").exists)
            action()
        return begin(learner, step)

    optimizer.Learner.begin = interrupted


def killed(recipe, arguments):
    during_step_five(lambda: signal.raise_signal(signal.SIGKILL))
    call(recipe, arguments)


def stopped(recipe, arguments):
    during_step_five(Path(os.environ["CAMPAIGN_STOP_FILE"]).touch)
    call(recipe, arguments)


@pytest.mark.parametrize("recipe", ARGUMENTS)
def test_weights_are_bit_identical_after_sigkill(tmp_path, pretrained, recipe):
    whole = Stage(tmp_path / "whole", recipe, model=pretrained.output, **ARGUMENTS[recipe]).run(2)
    stage = Stage(tmp_path / "killed", recipe, model=pretrained.output, **ARGUMENTS[recipe])
    assert -signal.SIGKILL in stage.start(2, killed).join()
    assert stage.run(2).series() == whole.series()[3:]
    torch.testing.assert_close(stage.weights(), whole.weights(), rtol=0, atol=0)
    assert not torch.equal(whole.weights()["model.norm.weight"], pretrained.weights()["model.norm.weight"])


@pytest.mark.parametrize(("recipe", "before", "after"), [("pretrain", 2, 3), ("sft", 1, 2), ("grpo", 2, 1)])
def test_a_stopped_stage_goes_on_with_other_ranks(tmp_path, recipe, before, after):
    """The model has no dropout, so only the order of sums differs."""
    whole = Stage(tmp_path / "whole", recipe, **ARGUMENTS[recipe]).run()
    stage = Stage(tmp_path / "stopped", recipe, **ARGUMENTS[recipe])
    assert stage.start(before, stopped).join() == [75] * before
    assert not stage.output.exists()
    first = stage.series("grad_norm")
    assert first + stage.run(after).series("grad_norm") == pytest.approx(whole.series("grad_norm"), rel=1e-3)
    assert len(first) == 5


def test_a_template_that_writes_the_date_keeps_the_first_attempts(tmp_path):
    """This one writes microseconds, so each attempt is on another day."""
    (template := tmp_path / "t.jinja").write_text("{{ strftime_now('%f') }}" + PLAIN_TEMPLATE)
    data = write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}])
    stage = Stage(tmp_path, "sft", data=data, chat_template=str(template), **COMMON).run()
    whole = stage.weights()
    for step in (6, 7):
        shutil.rmtree(stage.checkpoints / f"step-{step}")
    assert len(stage.run().series()) == 4
    torch.testing.assert_close(stage.weights(), whole, rtol=0, atol=0)


def stopped_at_once(recipe, arguments):
    Path(os.environ["CAMPAIGN_STOP_FILE"]).touch()
    call(recipe, arguments)


def test_an_evaluation_goes_on_where_it_stopped(tmp_path, pretrained):
    whole, stage = (
        Stage(tmp_path / name, "evaluate", model=pretrained.output, limit=5, batch_size=2, max_new_tokens=2)
        for name in ("whole", "stopped")
    )
    assert stage.start(1, stopped_at_once).join() == [75]
    assert stage.run().metrics() == whole.run().metrics()
    assert "scored 2 of 5" not in stage.job.log()


def test_a_kill_during_the_export_costs_no_training(tmp_path):
    stage = Stage(tmp_path, "sft", steps=2).run()
    exported = stage.weights()
    assert stage.run().series() == []
    torch.testing.assert_close(stage.weights(), exported, rtol=0, atol=0)

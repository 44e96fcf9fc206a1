"""`matrix` and `best`, as a campaign file has them."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.journal.layout import job_name
from campaign.spec.matrix import variant_name
from campaign.spec.requests import warnings

SWEEP = """
stages:
  grpo: {command: x, inputs: {model: {from: tune.hf, best: score.accuracy}}}
  score: {command: x, inputs: {model: tune.hf}, outputs: {scores: metrics}}
  tune: {command: x, matrix: {env.LR: [1e-5, 2e-5]}, outputs: {hf: directory}}
"""
PAGE = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text()


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), ids=lambda _: "page")
def test_the_manuals_examples_load(load, example):
    assert len(load(example).stages["tune"].variants) >= 3


def test_a_reader_runs_for_each_variant_and_best_runs_once(load):
    stages = load(SWEEP).stages
    labels = ("@lr-1e-5", "@lr-2e-5", "")
    assert list(stages) == [*(name + label for name in ("tune", "score") for label in labels), "grpo"]
    assert stages["tune@lr-2e-5"].env == {"LR": "2e-5"}
    assert stages["score@lr-2e-5"].parents == {"tune@lr-2e-5"}
    assert stages["grpo"].parents == {"tune", "score"}


def test_a_recipes_values_are_checked_and_named_by_what_they_mean(load, refusal):
    text = "stages: {t: {recipe: sft, with: {steps: 5}, matrix: {with.lr: [%s], nodes: [2]}}}"
    stages = load(text % "0.00001, 0.5").stages
    assert stages["t"].variants == ("t@nodes-2_lr-1e-05", "t@nodes-2_lr-0p5")
    assert stages["t@nodes-2_lr-0p5"].arguments == {"steps": 5, "lr": 0.5}
    assert "matrix.with.lr[1]" in refusal(text % "1e-5, fast")
    assert "twice" in refusal(text % "1e-5, 0.00001")


def test_inputs_of_one_matrix_go_together_and_those_of_two_are_crossed(load):
    both = "  both: {command: x, inputs: {a: tune.hf, b: score.scores}}\n"
    seeds = "  seeds: {command: x, inputs: {a: tune@10}, matrix: {env.SEED: [1, 2]}}\n"
    one = "  one: {command: x, inputs: {a: tune@lr-2e-5.hf, b: tune@lr-1e-5@7}, after: [score]}\n"
    stages = load(SWEEP + both + seeds + one).stages
    assert [sorted(stages[name].parents) for name in stages["both"].variants] == [
        ["score@lr-1e-5", "tune@lr-1e-5"],
        ["score@lr-2e-5", "tune@lr-2e-5"],
    ]
    assert len(stages["seeds"].variants) == 4
    assert stages["seeds@seed-2_lr-1e-5"].settings == {"seeds.env.SEED": "2", "tune.env.LR": "1e-5"}
    assert stages["one"].parents == {"tune@lr-2e-5", "tune@lr-1e-5", "score"}


def test_set_changes_a_matrix_and_is_never_ignored(load, refusal):
    assert load(SWEEP, "tune.matrix.env.LR=[7, 8]").stages["score"].variants == ("score@lr-7", "score@lr-8")
    assert load(SWEEP, "tune.matrix.env.LR=7").stages["tune"].variants == ("tune@lr-7",)
    assert load(SWEEP, "tune.nodes=3").stages["tune@lr-1e-5"].nodes == 3
    assert list(load(SWEEP, "stages.grpo=null", "tune.matrix.env.LR=null").stages) == ["tune", "score"]
    assert "would have no effect" in refusal(SWEEP, "tune.env.LR=7")


@pytest.mark.parametrize(
    ("best", "goal", "warned"),
    [
        ("score.accuracy", "highest", False),
        ("tune.validation_loss", "lowest", False),
        ("score.eval/valLoss", "lowest", False),
        ("highest score.loss", "highest", False),
        ("min(score.accuracy)", "lowest", False),
        ("lowest score.fid", "lowest", False),
        ("score.fid", "highest", True),
        ("score.error_rate", "lowest", False),
        ("score.reward_std", "highest", True),
        ("score.loss_scale", "lowest", True),
    ],
)
def test_the_goal_is_said_or_shown_by_the_name_or_warned_of(load, best, goal, warned):
    plan = load(SWEEP, f"grpo.inputs.model.best={best}")
    assert plan.stages["grpo"].inputs["model"].best.goal == goal
    assert any(goal.upper() in line for line in warnings(plan)) == warned


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.matrix=[1, 2]", "expected a mapping"),
        ("tune.matrix={lr: [1]}", "write with.lr or, for a command, env.lr"),
        ("tune.matrix={nodes: []}", "needs a list of values"),
        ("tune.matrix={nodes: {}}", "needs a list of values"),
        ("tune.matrix={nodes: [1, 0]}", "must be at least 1"),
        ("tune.matrix={with..lr: [1]}", "expected a key as for --set"),
        ("tune.matrix={checkpoints.kep: [1]}", "did you mean keep"),
        ("tune.matrix={env: [{A: 1}]}", "sets the same key"),
        ("tune.matrix={budget.node_hours: [1]}", "the same for all variants"),
        ("tune.matrix={env.A: [x, X]}", "two variants would be named"),
        ("tune.matrix={outputs.hf: [directory, file]}", "the same outputs"),
        (
            "tune.matrix=" + json.dumps({f"env.V{n}": [1, 2, 3] for n in range(99)}),
            "over a trillion variants",
        ),
        (f"score.matrix.env.S={list(range(129))}", "over 256 variants"),
        ("defaults.matrix={env.A: [1]}", "belongs to one stage"),
        ("tune.checkpoints.path=/scratch/saves", "would both write checkpoints"),
        ("tune.outputs.hf.from=/scratch/final", "would both take outputs"),
        ("tune.matrix=null", "neither has a matrix nor reads one"),
        ("score.matrix.env.S=[1, 2]", "one value for each variant of tune"),
        ("score.inputs.model=tune@every:5", "no stage can depend on it"),
        ("score.inputs.model=tune@lr-3e-5.hf", "tune has no variant tune@lr-3e-5"),
        ("score.after=[grpo]", "cycle"),
        ("grpo.inputs.model.from=tune@10", "no checkpoint or path"),
        ("grpo.inputs.model.best=accuracy", "expected STAGE.METRIC"),
        ("grpo.inputs.model.best=scor.accuracy", "did you mean score"),
        ("grpo.inputs.model.best={min: score.loss}", "best: lowest score.loss"),
        ("grpo.inputs.model.best=score.reward_loss", "`lowest score.reward_loss` or"),
        ("grpo.inputs.model.best=score.neg_loss", "which way is better"),
    ],
    ids=lambda text: text[:40],
)
def test_a_fault_is_named(refusal, override, message):
    assert message in refusal(SWEEP, override)


VALUES = st.one_of(st.text(max_size=40), st.text("ab_-.1", max_size=6), st.floats().map(str))
SETTINGS = st.fixed_dictionaries({"env.A": VALUES, "checkpoints.every": VALUES})


@given(SETTINGS, SETTINGS)
def test_names_are_safe_distinct_and_free_of_order(one, other):
    stage = "s" * 100
    name, twin = (variant_name(stage, {stage: each}) for each in (one, other))
    assert re.fullmatch(r"s+@[a-z][\w-]{1,63}", name, re.ASCII)
    assert name == variant_name(stage, {stage: dict(reversed(one.items()))})
    assert (job_name("c", "tag", name, 1) == job_name("c", "tag", twin, 1)) == (one == other)

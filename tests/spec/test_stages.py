"""A stage's own keys, from a file, from Python and from another stage."""

from datetime import timedelta

import pytest

from campaign.artifacts.types import HFCheckpoint
from campaign.base.errors import BadInput
from campaign.spec.keys import StageKeys
from campaign.spec.load import derive_stage, resolve_stage
from campaign.spec.site import Site
from campaign.spec.stage import Fault, Input, Plan, Stage, WatchdogSettings

TRAINING = """
    stages:
      pretrain: {recipe: pretrain}
      sft:
        recipe: sft
        inputs: {model: pretrain}
        with: {lr: 0.002}
        nodes: 4
        spares: 25%
        signal: usr1
        checkpoints: {path: saves, every: 5m}
        watchdog: {step: off}
        signatures: {pattern: boom, scope: software}
        drill: [10]
      score: {command: [score, 1], inputs: {model: sft}, outputs: {scores: metrics}}
    """


def one(keys):
    return f"stages: {{a: {{command: x, {keys}}}}}"


@pytest.mark.parametrize(
    ("keys", "field", "expected"),
    [
        ("nodes: 512, spares: 2%", "spares", 11),
        ("nodes: 100, spares: 7 %", "spares", 7),
        ("signal: usr1", "signal", "SIGUSR1"),
        ("signal: 15", "signal", "SIGTERM"),
        ("restart: cold, walltime: 90", "walltime", 90),
        ("watchdog: {startup: off, step: 45}", "watchdog", WatchdogSettings(startup=0, step=45)),
        ("watchdog: off", "watchdog", WatchdogSettings(startup=0, step=0, idle=0)),
        ("drill: [5, hang@7]", "drill", (Fault(step=5), Fault(step=7, fault="hang"))),
        ("drill: {at: 9, kind: SIGABRT, host: 0}", "drill", (Fault(step=9, node=0),)),
        ("drill: {freeze: [1]}", "drill", (Fault(step=1, fault="freeze"),)),
        ("drill: {steps: [1, 2]}", "drill", (Fault(step=1), Fault(step=2))),
        ("outputs: {x: file}", "main_output", "x"),
        ("outputs: {x: file, y: file}", "main_output", None),
    ],
)
def test_keys(load, keys, field, expected):
    assert getattr(load(one(keys)).stages["a"], field) == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("recipe: sft", "has both command and recipe"),
        ("with: {lr: 1}", "takes no `with`"),
        ("preload: [train.py]", "not the name of a module"),
        ("guard: {rise: tall}", "such as 10% or 0.1"),
        ("signal: KILL", "cannot catch"),
        ("min_nodes: 2", "more than"),
        ("walltime: 1m, grace: 2m", "shorter than the walltime"),
        ("spares: 0.5", "percentage"),
        ("checkpoints: {every: 50 steps}", "is a time"),
        ("drill: {step: 1, node: 1}", "numbered 0 to 0"),
        ("signatures: {pattern: '(', scope: fabric}", "regular expression"),
        ("outputs: {a-b: file, A_B: file}", "both be CAMPAIGN_OUTPUT_A_B"),
        ("outputs: {x: {type: file, name: ../x}}", "safe file name"),
        ("outputs: {x: model}", "not one of dcp-checkpoint"),
    ],
)
def test_refusals(refusal, keys, cause):
    assert cause in refusal(one(keys))


def test_every_stored_field_can_be_written():
    assert Stage.model_fields.keys() - StageKeys.model_fields.keys() == {"name", "site", "sweep", "variant"}


def test_a_plan_round_trips_as_json(load):
    plan = load(TRAINING)
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


def test_a_recipe_fills_in_the_stage(load):
    sft = load(TRAINING).stages["sft"]
    assert (sft.function, sft.main_output, sft.checkpoints.keep) == ("campaign_recipes.sft:run", "hf", 3)
    assert sft.outputs["hf"].name == "checkpoint-729-hf"
    assert load(TRAINING, "sft.checkpoints.keep=all").stages["sft"].checkpoints.keep is None


def test_recipe_arguments_are_read_as_meant(load):
    plan = load(TRAINING, "sft.with={steps: 1e3, LR: '3e-4', activation-checkpointing: yes, precision: BF16}")
    expected = {"steps": 1000, "lr": 3e-4, "activation_checkpointing": True, "precision": "bf16"}
    assert plan.stages["sft"].arguments == expected


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sft.recipe=stf", "did you mean sft?"),
        ("sft.with.step=3", "did you mean steps?"),
        ("sft.with.steps=true", "integer"),
        ("sft.with.steps=5", "the stage ends at step 5"),
        ("sft.outputs.x=file", "sets its own outputs"),
        ("sft.inputs.modle=pretrain", "did you mean model?"),
        ("pretrain.recipe=evaluate", "needs the input model"),
        ("pretrain.checkpoints.path=saves", "would both write checkpoints"),
    ],
)
def test_recipe_refusals(refusal, override, cause):
    assert cause in refusal(TRAINING, override)


def test_source_lies_beside_the_file(load, refusal, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "a.py").touch()
    assert load(one(""), "source=[./src/, '*.py']").source == ("src", "a.py")
    assert "does not exist" in refusal(one(""), "source=lib")
    assert "outside" in refusal(one(""), "source=..")


def test_python_values_make_a_stage(load, tmp_path):
    keys = {
        "command": ["run", tmp_path, 3],
        "walltime": timedelta(hours=6),
        "queue": None,
        "env": {"N": 1},
        "inputs": {"model": {"from": "sft", "type": HFCheckpoint}, "data": tmp_path},
        "outputs": {"hf": HFCheckpoint},
    }
    stage = resolve_stage("tune", keys, Site(ranks_per_node=4), load(TRAINING).stages, tmp_path)
    assert (stage.command, stage.env) == (("run", str(tmp_path), "3"), {"N": "1"})
    assert (stage.walltime, stage.ranks_per_node, stage.parents) == (21600, 4, {"sft"})
    assert (stage.inputs["data"].location, stage.outputs["hf"].type) == (str(tmp_path), "hf-checkpoint")


def test_python_mistakes_name_the_key(tmp_path):
    with pytest.raises(BadInput, match=r"^tune\.nodez: unknown key; did you mean nodes\?$"):
        resolve_stage("tune", {"command": "x", "nodez": 2}, Site(), {}, tmp_path)
    with pytest.raises(BadInput, match="stored as JSON"):
        resolve_stage("tune", {"function": "os:getcwd", "with": {"x": object()}}, Site(), {}, tmp_path)


def test_a_branch_keeps_all_but_what_it_changes(load, tmp_path):
    known = load(TRAINING).stages
    start = Input(kind="checkpoint", stage="pretrain", step=50, type="dcp-checkpoint")
    branch = derive_stage(known["sft"], "math", ["with.steps=20"], known, tmp_path, {"model": start})
    expected = known["sft"].model_dump()
    expected.update(name="math", drill=(), inputs={"model": start.model_dump()})
    expected["arguments"]["steps"] = 20
    expected["outputs"]["hf"]["name"] = "checkpoint-20-hf"
    expected["checkpoints"]["path"] = None
    assert branch.model_dump() == expected
    copy = derive_stage(known["score"], "again", [], known, tmp_path, {})
    assert copy == known["score"].model_copy(update={"name": "again"})


@pytest.mark.parametrize(
    ("like", "name", "overrides", "cause"),
    [
        ("sft", "new", [], "wrong type"),
        ("score", "new", [], "wrong type"),
        ("sft", "new", ["with.lr=fast"], "--set with.lr=fast"),
        ("sft", "score", [], "already a stage"),
        ("sft", "SFT", [], "only in case"),
    ],
)
def test_branch_refusals(load, tmp_path, like, name, overrides, cause):
    known = load(TRAINING).stages
    scores = Input(kind="output", stage="score", output="scores", type="metrics")
    with pytest.raises(BadInput, match=cause):
        derive_stage(known[like], name, overrides, known, tmp_path, {"model": scores})

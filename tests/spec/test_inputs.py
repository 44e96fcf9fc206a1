"""Inputs, and the graph that they make."""

import pytest

from campaign.spec.stage import Input

FILE = """
    stages:
      reader: {command: x}
      sft: {recipe: sft}
      data: {command: x, outputs: {train: dataset, test: dataset}}
      bare: {command: x}
    """
HF = Input(kind="output", stage="sft", output="hf", type="hf-checkpoint")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sft.hf", HF),
        ("sft", HF),
        ("checkpoint-729-hf", HF),
        ("sft.checkpoint-729-hf", HF),
        ("{from: sft, type: directory}", HF),
        ("sft@729", Input(kind="checkpoint", stage="sft", step=729, type="dcp-checkpoint")),
        ("bare@every:50", Input(kind="every", stage="bare", step=50, type="dcp-checkpoint")),
        (
            "{from: bare@5, type: hf-checkpoint}",
            Input(kind="checkpoint", stage="bare", step=5, type="hf-checkpoint"),
        ),
        ("globus://eagle//a b/data/", Input(kind="globus", location="eagle/a b/data")),
        ("hf://Org/Model-1.5@v2", Input(kind="hub", location="Org/Model-1.5@v2", type="hf-checkpoint")),
    ],
)
def test_forms(load, source, expected):
    assert load(FILE, f"reader.inputs.x={source}").stages["reader"].inputs == {"x": expected}


@pytest.mark.parametrize("site", ["local", "slurm"])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data", "several outputs; choose from data.train, data.test"),
        ("bare", "declares no outputs"),
        ("sft.model", "no output model; choose from sft.hf"),
        ("stf.hf", "did you mean sft.hf?"),
        ("stf@5", "no stage stf"),
        ("checkpoint-728-hf", "did you mean checkpoint-729-hf?"),
        ("sft@730", "ends at step 729"),
        ("sft@every:0", "at least 1"),
        ("sft@latest", "expected sft@STEP"),
        ("{from: data.train, type: hf-checkpoint}", "data.train is dataset"),
        ("{from: sft@5, type: metrics}", "wrong type"),
        ("{from: c.yaml, type: hf-checkpoint}", "has no config.json"),
        ("globus://eagle", "expected globus://COLLECTION/PATH"),
        ("globus://eagle/a/../b", "expected globus://COLLECTION/PATH"),
        ("hf://a/b/c", "expected hf://ORG/MODEL"),
    ],
)
def test_refusals(refusal, site, source, cause):
    assert cause in refusal(FILE, f"site={site}", f"reader.inputs.x={source}")


@pytest.mark.parametrize("path", ["data.jsonl", "./sft", "a b/c@5"])
def test_a_path_that_looks_like_a_stage(load, tmp_path, path):
    (tmp_path / path).mkdir(parents=True)
    source = load(FILE, f"reader.inputs.x={path}").stages["reader"].inputs["x"]
    assert source == Input(kind="path", location=str(tmp_path / path))


def test_a_missing_path_may_be_on_the_cluster(load, refusal):
    assert "/flare/corpus does not exist" in refusal(FILE, "reader.inputs.x=/flare/corpus")
    plan = load(FILE, "site=pbs", "reader.inputs.x=/flare/corpus")
    assert plan.stages["reader"].inputs["x"].location == "/flare/corpus"


def test_an_ambiguous_artifact_gets_the_choices(load, refusal):
    message = refusal(FILE, "stages.again.recipe=sft", "reader.inputs.x=checkpoint-729-hf")
    assert "ambiguous; write one of sft.hf, again.hf" in message
    plan = load(FILE, "stages.again={recipe: sft, inputs: {model: checkpoint-729-hf}}")
    assert plan.stages["again"].inputs["model"] == HF


def test_a_recipe_checks_and_infers_types(load, refusal, tmp_path):
    assert "the recipe sft takes hf-checkpoint" in refusal(FILE, "sft.inputs.model=data.train")
    assert "wrong type" in refusal(FILE, "sft.inputs.data=hf://a/b")
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text("{}")
    (tmp_path / "m/model.safetensors").touch()
    assert load(FILE, "sft.inputs.model=m").stages["sft"].inputs["model"].type == "hf-checkpoint"


def test_every_is_used_once_and_by_a_leaf(refusal):
    assert "only one" in refusal(FILE, "reader.inputs={x: sft@every:5, y: bare@every:5}")
    assert "no stage can depend on it" in refusal(FILE, "reader.inputs.x=sft@every:5", "bare.after=reader")


def test_parents_come_first_and_the_rest_keep_their_order(load):
    assert list(load(FILE, "reader.after=data").stages) == ["sft", "data", "reader", "bare"]


def test_a_cycle_names_its_members(refusal):
    message = refusal(FILE, "reader.inputs.x=sft", "sft.after=bare", "bare.after=reader")
    assert "cycle: reader -> bare -> sft -> reader" in message


def test_a_chain_of_a_thousand_stages(load):
    lines = [f"  s{i}: {{after: s{i + 1}}}" for i in range(999)]
    plan = load("\n".join(["defaults: {command: x}", "stages:", *lines, "  s999:"]))
    assert list(plan.stages) == [f"s{i}" for i in reversed(range(1000))]

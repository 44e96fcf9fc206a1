"""Which input a branch's artifact becomes, and inputs that nothing would load."""

import pytest

from campaign.artifacts.checksums import LOCAL_HASHER
from campaign.artifacts.manifest import seal_outputs
from campaign.artifacts.types import HFCheckpoint
from campaign.base.errors import BadInput
from campaign.chain.stage_run import StageRun
from campaign.job.inputs import InputUnusable, check_inputs, input_paths
from campaign.plan.branch import branch
from campaign.report.preview import preview
from campaign.spec.load import load_plan
from tests.support.plans import freeze, put, taking


@pytest.mark.parametrize(
    ("inputs", "slot"),
    [
        ({}, "start_from"),
        ({"data": {"from": "./rows.jsonl", "type": "dataset"}}, "start_from"),
        ({"corpus": "./rows.jsonl"}, "start_from"),
        ({"train": "./rows.jsonl", "shards": "./shards"}, "start_from"),
        ({"corpus": "./rows.jsonl", "net": "./net"}, "net"),
        ({"base": "./shards"}, "base"),
        ({"start_from": {"from": "./net", "type": "directory"}}, "start_from"),
    ],
)
def test_a_checkpoint_replaces_only_a_model(project, inputs, slot):
    put(project.folder, {"rows.jsonl": "{}", "shards/0.bin": "", "net/model.safetensors": ""})
    state = freeze(project, {"train": {"command": "true", "inputs": inputs}})
    assert branch(state, "train@20", "train", "b")
    like, new = (state.plans.stages[name].stage.inputs for name in ("train", "b"))
    assert (new[slot].stage, new[slot].step) == ("train", 20)
    assert new == like | {slot: new[slot]}
    assert not branch(state, "train@20", "train", "b")
    with pytest.raises(BadInput, match="differs"):
        branch(state, "train@30", "train", "b")


def test_a_branch_keeps_an_adapter_off(project):
    put(project.folder, {"train.py": "print()", "toy.py": ""})
    state = freeze(project, {"train": {"command": "python train.py", "adapter": "off"}})
    with pytest.raises(BadInput, match="nothing in the source reads it"):
        branch(state, "train@20", "train", "b")
    assert branch(state, "train@20", "train", "b", ["adapter=auto"])


@pytest.mark.parametrize(
    ("command", "files", "answer"),
    [
        ("python train.py --lr 1", {}, "refused"),
        ('python train.py --init "$CAMPAIGN_INPUT_START_FROM"', {}, "accepted"),
        ("python train.py", {"train.py": "os.environ['CAMPAIGN_INPUT_START_FROM']"}, "accepted"),
        ("python train.py", {"lib/paths.py": "os.environ[f'CAMPAIGN_{kind}_{name}']"}, "warned"),
        ("python -m installed.train", {}, "warned"),
        ("python train.py && finish", {}, "warned"),
    ],
)
def test_start_from_without_an_adapter(project, command, files, answer):
    put(project.folder, {"train.py": "print()", "toy.py": ""} | files)
    stage = {"command": command, "adapter": "off", "inputs": {"start_from": "a@5"}}
    project.write({"a": {"command": "true"}, "b": stage})
    plan = load_plan(project.folder / "demo.yaml")
    if answer == "refused":
        with pytest.raises(BadInput, match="b: with `adapter: off`"):
            preview(plan, project.dir)
    else:
        assert len(preview(plan, project.dir)["warnings"]) == (answer == "warned")


def test_a_recipe_refuses_a_lora_export_before_it_is_launched(project):
    lora = {"adapter_config.json": "{}", "adapter_model.safetensors": ""}
    put(project.folder / "lora", lora)
    with pytest.raises(BadInput, match=r"inputs\.model: .* is a LoRA export"):
        freeze(project, {"score": {"recipe": "evaluate", "inputs": {"model": "./lora"}}})
    state = freeze(
        project, {"sft": taking("out"), "score": {"recipe": "evaluate", "inputs": {"model": "sft"}}}
    )
    seal_outputs({"hf": HFCheckpoint(project.folder / "lora", "sft")}, state.run.outputs("sft", 1), {})
    run = StageRun(state, state.plans.stages["score"])
    with pytest.raises(InputUnusable, match="is a LoRA export"):
        check_inputs(run, input_paths(run, LOCAL_HASHER), LOCAL_HASHER)
    with pytest.raises(BadInput, match="is a LoRA export"):
        branch(state, "sft.hf", "score", "again")

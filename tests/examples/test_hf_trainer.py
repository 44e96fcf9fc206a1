"""The examples of Hugging Face's Trainer and of TRL, run as their manual says."""

import json
import re
from pathlib import Path

import pytest

from tests.trainers.faults import OFFLINE
from tests.trainers.holding import hold_before_save

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1200)]


def logged(project, stage, name):
    text = project.cli("logs", stage).stdout
    return [float(value) for value in re.findall(rf"'{name}': '?([-+.e\d]+)", text)]


def test_the_bare_script_is_resumed_and_its_branch_starts_from_a_step_that_it_never_saves(project, example):
    example("hf-trainer")
    project.use(OFFLINE)
    hold_before_save(project, "checkpoint-150")
    train, branch = project.json("run", "hf-trainer.yaml")["stages"].values()
    crashed, finished = train["attempts"]
    assert (crashed["action"], finished["action"], train["step"]) == ("relaunch", "finish", 200)
    assert finished["resumed_from"] >= 50
    assert "checkpoint-75" in project.cli("artifacts", "lineage", branch["outputs"]["model"]).stdout
    assert logged(project, "branch", "train_loss")[0] < 3.5  # 4.1 from random weights


def test_trl_tunes_a_model_and_then_trains_a_lora_adapter_on_it(project, example):
    example("trl")
    project.use(OFFLINE | {"HF_HOME": str(project.root / "cache")})
    stages = project.json("run", "trl.yaml")["stages"]
    tuned, lora = Path(stages["sft"]["outputs"]["model"]), Path(stages["dpo"]["outputs"]["lora"])
    assert (stages["sft"]["step"], stages["dpo"]["step"]) == (100, 30)
    assert [*tuned.glob("checkpoint-*"), *lora.glob("checkpoint-*")] == []
    base = json.loads((lora / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(base).samefile(tuned)
    assert logged(project, "sft", "loss")[-1] < logged(project, "sft", "loss")[0]

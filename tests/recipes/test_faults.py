"""Through real campaigns: a replay tells a poisonous batch from a faulty host."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from campaign_recipes.model.source import TINY
from tests.recipes.stages import Stage

pytestmark = [pytest.mark.slow, pytest.mark.torch]

POISON = 200
# The padding token's embedding stays zero, and a norm without an epsilon turns that into NaN.
BRITTLE = TINY | {"pad_token_id": POISON, "rms_norm_eps": 0.0, "tie_word_embeddings": False}

FAULTY_REWARD = """
import os
from pathlib import Path

from campaign_recipes.model.policy import Policy
from campaign_recipes.optimizer import Learner

lemon, begin, log_probs = Path(os.environ["LEMON"]), Learner.begin, Policy.log_probs
if os.environ["RANK"] == "1" and not lemon.exists():
    lemon.write_text(os.environ["CAMPAIGN_HOST"])


def spoiled(*arguments):
    values = log_probs(*arguments)
    values.register_hook(lambda gradient: gradient * float("nan"))  # the loss itself stays finite
    return values


def failing_from_step_four(learner, step):
    if step == 4 and lemon.read_text() == os.environ["CAMPAIGN_HOST"]:
        Policy.log_probs = spoiled
    return begin(learner, step)


Learner.begin = failing_from_step_four


def score(completion):
    return sum(map(ord, completion)) % 7
"""


def rollbacks(project):
    state = project.state()
    return [vars(each.event) for each in state.history.generation(state.plans.stages["train"]).rollbacks]


def test_a_poisonous_batch_is_replayed_and_skipped(project, tmp_path):
    arguments = {"config": BRITTLE, "steps": 8, "batch_size": 2, "seq_len": 31, "save_every": 2}
    tokens = np.random.default_rng(0).integers(1, 100, 8 * 2 * 32, dtype=np.uint16)  # one pass, exactly
    tokens[330] = POISON
    tokens.tofile(tmp_path / "tokens.bin")
    stage = {"recipe": "pretrain", "nodes": 2, "with": arguments}
    project.write({"train": stage | {"inputs": {"data": str(tmp_path / "tokens.bin")}}})
    status = project.run()

    first, second = rollbacks(project)
    step = first["origin_step"]
    assert 2 < step < 8
    assert (first["replay"], first["skip"], second["skip"]) == (True, None, (step, step))
    assert {first["host"], second["host"]} == set(status["stages"]["train"]["attempts"][0]["hosts"])
    assert (status["state"], status["excluded"]) == ("done", [])
    assert f"skipping the batches of steps {step} to {step}" in project.cli("logs", "train").stdout
    lineage = project.json("artifacts", "lineage", "checkpoint-8-hf")
    assert f'"skip": [{step}, {step}]' in json.dumps(lineage)


def test_a_fault_on_one_host_is_blamed_on_it_and_nothing_is_skipped(project, tmp_path):
    (project.folder / "faulty.py").write_text(FAULTY_REWARD)
    arguments = {"steps": 6, "save_every": 2, "batch_size": 2, "group_size": 3, "max_new_tokens": 3}
    stage = {"recipe": "grpo", "nodes": 2, "spares": 1, "env": {"LEMON": str(tmp_path / "lemon")}}
    project.write({"train": stage | {"with": arguments | {"reward": "faulty:score"}}})
    status = project.run()

    lemon, train = (tmp_path / "lemon").read_text(), status["stages"]["train"]
    assert [(each["host"], each["skip"]) for each in rollbacks(project)] == [(lemon, None)] * 2
    assert [attempt["blame"] for attempt in train["attempts"]] == [[], [lemon], []]
    assert status["excluded"] == [lemon]
    sound = Stage(tmp_path / "sound", "grpo", reward="tests.recipes.stages:noisy_reward", **arguments).run(2)
    weights = load_file(f"{train['outputs']['hf']}/model.safetensors")
    torch.testing.assert_close(weights, sound.weights(), rtol=0, atol=0)

"""Through real campaigns: plain FSDP loses a node with its memory."""

import pytest
import torch
from safetensors.torch import load_file

from tests.recipes.stages import Stage

pytestmark = pytest.mark.torch

# The node's agent holds its snapshots, so they die with it.
LOSES_A_NODE = """
import json, os, signal

import psutil

from campaign.train import Checkpointer
from campaign_recipes.optimizer import Learner

begin, host = Learner.begin, os.environ["CAMPAIGN_HOST"]
faults = json.loads(os.environ["FAULTS"])  # by attempt: a step and a rank
step = Checkpointer.step


def step_and_wait(checkpointer, number):
    checkpointer.wait()
    step(checkpointer, number)
    checkpointer.wait()


def begin_or_die(learner, number):
    if faults.get(os.environ["CAMPAIGN_ATTEMPT"]) == [number, int(os.environ["RANK"])]:
        for process in psutil.process_iter(["cmdline", "environ"]):
            is_ours = (process.info["environ"] or {}).get("TRACE") == os.environ["TRACE"]
            if is_ours and "agent" in process.info["cmdline"] and host == process.info["cmdline"][-1]:
                process.kill()
        os.kill(os.getpid(), signal.SIGKILL)
    return begin(learner, number)


Learner.begin, Checkpointer.step = begin_or_die, step_and_wait


def score(completion):
    return sum(map(ord, completion)) % 7
"""
ARGUMENTS = {"steps": 8, "save_every": 4, "batch_size": 2, "group_size": 3, "max_new_tokens": 3}


@pytest.mark.slow
def test_a_node_lost_with_its_memory_resumes_from_the_mirror_with_the_same_bits(project, tmp_path):
    (project.folder / "faulty.py").write_text(LOSES_A_NODE)
    stage = {
        "recipe": "grpo",
        "nodes": 2,
        "spares": 1,
        "checkpoints": {"on_failure": True},
        "env": {"CAMPAIGN_MIRROR_SECONDS": "1e-9", "FAULTS": '{"1": [3, 1], "2": [7, 0]}'},
        "with": ARGUMENTS | {"reward": "faulty:score"},
    }
    project.write({"train": stage})
    train = project.run()["stages"]["train"]

    log = project.cli("logs", "train").stdout
    assert [attempt["resumed_from"] for attempt in train["attempts"]] == [None, 2, 6], log
    assert train["attempts"][0]["hosts"] != train["attempts"][1]["hosts"]
    assert log.count("resumed from the mirror") == 2
    assert "; 0.000 MB came from other nodes" not in log
    state = project.state()
    warnings = state.history.generation(state.plans.stages["train"]).warnings
    assert {topic for topic, text in warnings.items() if text} <= {"mirror"}  # on its cost
    sound = Stage(tmp_path / "sound", "grpo", reward="tests.recipes.stages:noisy_reward", **ARGUMENTS).run(2)
    weights = load_file(f"{train['outputs']['hf']}/model.safetensors")
    torch.testing.assert_close(weights, sound.weights(), rtol=0, atol=0)

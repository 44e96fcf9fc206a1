"""The Trainer's save on failure, with real ranks and real kills. Four steps make an epoch."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.cluster import require
from tests.trainers import faults

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1200)]

OLD_RELEASE = Path(sys.prefix) / "transformers-4.56"
ASKED = {"checkpoints": {"on_failure": True, "every": "1h"}, "limits": {"attempts": 20}}


def stage(keys, **options):
    return {
        "command": f"python hf_struck.py {shlex.quote(json.dumps(options))}",
        "outputs": {"result": "metrics"},
        "restart": "warm",
        "preload": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
        **keys,
    }


def run_beside_one_without_the_adapter(project, keys, struck, ranks=2, **options):
    """Returns the steps that its attempts resumed from."""
    faults.prepare(project, "hf_struck.py", "hf_tiny.py")
    calm = stage({"ranks_per_node": ranks, "adapter": "off", "after": "train"}, **options)
    project.write({"train": stage(keys | ASKED, faults=struck, **options), "calm": calm})
    project.run()
    starts = [attempt["resumed_from"] for attempt in project.stage()["attempts"]]
    assert project.result() == project.result("calm"), starts
    return starts


def test_a_trainer_on_two_nodes_that_never_saves_loses_at_most_one_step(project):
    struck = [
        (1, 2, "between batches", "SIGKILL"),
        (0, 3, "gradients", "SIGKILL"),
        (0, 3, "update", "SIGKILL"),  # before the step's log and evaluation
        (1, 4, "epoch", "SIGKILL"),
        (1, 6, "evaluation", "SIGKILL"),
        (0, 9, "between batches", "SIGKILL"),  # the first of an epoch
        (0, 10, "gradients", "raise"),
        (1, 11, "between batches", "SIGSTOP"),
        (1, 12, "update", "SIGKILL"),  # the last
    ]
    keys = {"nodes": 2, "watchdog": {"step": "10s"}}
    settings = {"eval_strategy": "steps", "eval_steps": 3}
    starts = run_beside_one_without_the_adapter(project, keys, struck, settings=settings)
    assert starts == [None, 1, 2, 3, 4, 6, 8, 9, 10, 12], project.notes()
    assert "has no effect" not in project.cli("logs", "train").stdout


def test_lora_on_three_ranks_with_saves_of_its_own_on_transformers_4_56(project):
    require(OLD_RELEASE.exists(), "`make setup` installs transformers 4.56 beside the current one")
    project.use({"PYTHONPATH": str(OLD_RELEASE)})
    struck = [
        (0, 3, "between batches", "SIGKILL"),
        (0, 4, "save", "SIGKILL"),
        ("all", 7, "gradients", "nan"),
        (2, 8, "update", "SIGKILL"),
        (0, 10, "update", "SIGKILL"),
    ]
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "ddp_find_unused_parameters": False}
    starts = run_beside_one_without_the_adapter(
        project, {"ranks_per_node": 3}, struck, ranks=3, lora=True, settings=settings
    )
    assert starts == [None, 2, 4, 4, 8, 10], project.notes()
    assert "The current step is not saved" in project.cli("logs", "train").stdout
    own_saves = project.dir.glob("stages/train/checkpoints/checkpoint-*/trainer_state.json")
    assert {json.loads(file.read_text())["global_step"] for file in own_saves} == {4, 8, 12}

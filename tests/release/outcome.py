"""How the stored campaigns have to end."""

import array
import json
import struct
from pathlib import Path

import pytest

from tests.release.archive import RECORDED


def stored_stages(project):
    """The one place where these tests use an internal reader."""
    return {name: each.model_dump(mode="json") for name, each in project.state().plans.stages.items()}


def fold(steps, value=0):
    """What `project/trainer.py` ends with."""
    for step in range(1, steps + 1):
        value = (value * 31 + step) % 1_000_003
    return value


def weights(path):
    """The tensors of a safetensors file, each as its float32 values."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    spans = {name: tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__"}
    return {name: list(array.array("f", data[start + a : start + b])) for name, (a, b) in spans.items()}


def check_trainers(project):
    """Each went on from its checkpoint, off the excluded host, and what was pinned or set aside is kept."""
    assert project.result("train") == {"from_step": 40, "step": 60, "value": fold(60)}
    assert project.result("side") == {"from_step": 5, "step": 10, "value": fold(10, fold(35))}
    assert project.result("tune")["value"] == fold(10, fold(50))
    assert project.result("score@60")["value"] == fold(2, fold(60))
    stages = project.json("status", code=None)["stages"]
    assert [len(stages[name]["attempts"]) for name in ("prepare", "score@30", "train")] == [1, 1, 5]
    last = stages["train"]["attempts"][-1]
    assert (last["resumed_from"], "node1" in last["hosts"]) == (40, False)
    pinned = [row for row in project.json("artifacts", "list")["artifacts"] if row["pinned"]]
    assert [row["ref"] for row in pinned] == ["train@25"]
    assert json.loads(Path(pinned[0]["path"], "state.json").read_text())["value"] == fold(25)
    set_aside = {path.parent.name for path in project.dir.glob("stages/train/set-aside/*/state.json")}
    assert set_aside >= {"checkpoint-25", "checkpoint-30", "checkpoint-40"}
    guard = json.loads((project.dir / "stages/train/guard.json").read_text())
    (memory,) = guard["memory"]["losses"].values()
    assert memory["history"]["first_step"] == 1  # it has not begun again at the resume
    journal = "".join(path.read_text() for path in project.dir.glob("journal/train-[23]-*.jsonl"))
    assert '"it was pruned"' in journal  # by which the release's jobs tell that from damage
    assert project.json("artifacts", "verify")["ok"]


def check_recipe(project):
    """It went on from step 6, to the weights that the release reaches from there."""
    stage = project.json("status")["stages"]["pretrain"]
    assert [attempt["resumed_from"] for attempt in stage["attempts"]] == [None, 6]
    lines = project.json("logs", "pretrain")["lines"]
    assert [int(line.split()[1]) for line in lines if line.startswith("step: ")] == list(range(1, 15))
    today = weights(project.dir / "artifacts/pretrain/checkpoint-14-hf/model.safetensors")
    for name, values in weights(RECORDED / "pretrain.safetensors").items():
        assert today[name] == pytest.approx(values, abs=1e-4), name  # a step moves them by about 1e-3

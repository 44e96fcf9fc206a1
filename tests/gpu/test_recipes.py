"""The recipes as a campaign on the device, with a warm restart after a crash."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.torch]

COUNTED = 'import os\nprint(os.getpid(), file=open(os.environ["TRACE"] + ".imports", "a"))\n'


def test_each_recipe_runs_and_a_crashed_one_restarts_warm(project, device, ranks):
    (project.folder / "counted.py").write_text(COUNTED)
    shape = {"ranks_per_node": ranks}
    pretrain = {
        "recipe": "pretrain",
        "with": {"steps": 300, "save_every": 20, "log_every": 1},
        "preload": ["counted"],
        "drill": [{"step": 100, "fault": "abort"}],
    }
    project.write(
        {
            "pretrain": shape | pretrain,
            "sft": shape | {"recipe": "sft", "inputs": {"model": "pretrain.hf"}, "with": {"steps": 10}},
            "grpo": shape | {"recipe": "grpo", "inputs": {"model": "sft.hf"}, "with": {"steps": 2}},
            "score": shape | {"recipe": "evaluate", "inputs": {"model": "grpo.hf"}},
        }
    )
    stages = project.run()["stages"]
    log = next(project.dir.glob("stages/pretrain/logs/*.log")).read_text()
    first, second = stages["pretrain"]["attempts"]
    assert 0 < second["resumed_from"] <= first["step"]
    assert len((project.root / "trace.imports").read_text().split()) == 1
    assert "cold" not in log
    assert f"on {ranks} {device} rank" in log
    assert "attention: torch's" in log
    assert "math kernel" not in log or device == "xpu"
    assert stages["pretrain"]["loss"] < 3
    assert json.loads(Path(stages["score"]["outputs"]["metrics"]).read_text())["rows"] > 0

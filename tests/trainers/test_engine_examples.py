"""The DeepSpeed and Accelerate examples, as they are."""

import shutil
from pathlib import Path

import pytest

from tests.trainers.faults import OFFLINE
from tests.trainers.holding import hold_before_save

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("name", "output", "late_save"),
    [("deepspeed", "weights", "global_step100"), ("accelerate", "model", "step_100")],
    ids=["deepspeed", "accelerate"],
)
def test_the_example_resumes_after_its_drill(project, name, output, late_save):
    for file in ("train.py", f"{name}.yaml"):
        shutil.copy(Path(__file__).parents[2] / "examples" / name / file, project.folder)
    project.dir = project.folder / "runs" / name
    project.use(OFFLINE)
    hold_before_save(project, late_save)
    stage = project.json("run", f"{name}.yaml")["stages"]["train"]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["relaunch", "finish"]
    assert stage["attempts"][1]["resumed_from"] >= 20
    assert (stage["source"], stage["step"], stage["checkpoint"]["step"]) == (name, 120, 120)
    assert float(stage["loss"]) < 1  # it begins near 4
    assert Path(stage["outputs"][output]).exists()

"""An unchanged trainer on the device is made to save, killed, and resumed."""

import shutil
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.trainers]

HERE = Path(__file__).parent


@pytest.mark.parametrize(("framework", "package"), [("hf", "accelerate"), ("lightning", "lightning")])
def test_it_resumes_from_an_ordered_save(project, device, framework, package):
    pytest.importorskip(package)
    if (framework, device) == ("lightning", "xpu"):
        pytest.skip("Lightning has no XPU accelerator")
    for name in ("hf_tiny.py", "lightning_tiny.py", "inject.py"):
        shutil.copy(HERE.parent / "trainers" / name, project.folder)
    shutil.copy(HERE / "scripts.py", project.folder)
    stage = {
        "command": f"python scripts.py {framework}",
        "checkpoints": {"every": "1s"},
        "drill": [{"step": 250, "fault": "abort"}],
    }
    project.write({"train": stage})
    done = project.run()["stages"]["train"]
    first, second = done["attempts"]
    assert (done["state"], done["source"]) == ("done", framework)
    assert 0 < second["resumed_from"] <= first["step"]
    assert f"finished on {device} after 400" in project.cli("logs", "train").stdout

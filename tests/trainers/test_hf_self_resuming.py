"""A Trainer script that is told where to save and export, and resumes by itself."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from campaign.spec.load import load_plan

pytestmark = pytest.mark.trainers


# A pipe in a file's place holds the trainer in the middle of writing it. It is laid only as the save
# begins, since Trainer would try to resume from a folder that was there at its start.
TRAP = """
import os, sys

laid = os.environ.get("CAMPAIGN_ATTEMPT") != "1"

def lay(event, arguments):
    global laid
    if event == "os.mkdir" and not laid and str(arguments[0]).endswith("checkpoint-100"):
        laid = True
        os.mkdir(arguments[0])
        os.mkfifo(os.path.join(arguments[0], "optimizer.pt"))

sys.addaudithook(lay)
"""


def kill_while_it_writes(project, file):
    """Returns what it had written."""
    project.wait(file.is_fifo, "the save to begin")
    [process] = (p for p in project.processes() if (p.info["cmdline"] or [])[1:2] == ["train.py"])
    with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        written = project.wait(lambda: pipe.read(4096), f"the trainer to write {file.name}")
        file.unlink()
        file.write_bytes(written)
        process.kill()
    return written


def weights(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def test_it_resumes_from_a_kill_in_a_save_and_its_branch_outlives_save_total_limit(project):
    shutil.copytree(Path(__file__).with_name("hf-self-resuming"), project.folder, dirs_exist_ok=True)
    project.dir = project.folder / "runs/hf-trainer"
    project.use({"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
    (project.root / "sitecustomize.py").write_text(TRAP)
    # The branch is held back until Trainer has deleted the checkpoint that it starts from.
    changes = ("--set", "branch.after=train", "--set", f"train.env.PYTHONPATH={project.root}")
    project.cli("run", "hf-trainer.yaml", "--detach", *changes)
    optimizer = project.dir / "stages/train/checkpoints/checkpoint-100/optimizer.pt"
    written = kill_while_it_writes(project, optimizer)
    project.wait(lambda: project.stage()["state"] in ("done", "failed"), "the training to end", timeout=300)
    status = project.until_settled()
    assert status["state"] == "done", project.notes()

    train, branch = status["stages"]["train"], status["stages"]["branch"]
    assert [attempt["action"] for attempt in train["attempts"]] == ["relaunch", "finish"]
    torn = project.dir / "stages/train/set-aside/checkpoint-100"
    assert (torn / "optimizer.pt").read_bytes() == written
    assert (torn / "model.safetensors").exists()
    assert not (torn / "trainer_state.json").exists()
    log = project.cli("logs", "train").stdout
    assert (log.count("'epoch': '0.3125'"), log.count("'epoch': '1.875'")) == (1, 2)  # steps 10 and 60

    alone = project.root / "alone"
    places = {"CAMPAIGN_CHECKPOINTS": str(alone), "CAMPAIGN_OUTPUT_MODEL": str(alone / "final")}
    command = load_plan(Path("hf-trainer.yaml")).stages["train"].command + " --save_total_limit 4"
    subprocess.run(["bash", "-c", command], env=os.environ | places, check=True, capture_output=True)
    assert weights(train["outputs"]["model"]) == weights(alone / "final")

    state = project.state()
    kept = state.run.checkpoint_folder(state.plans.stages["train"]).iterdir()
    assert sorted(path.name for path in kept) == ["checkpoint-150", "checkpoint-200"]
    assert weights(state.run.held_copy("train", 1, 50)) == weights(alone / "checkpoint-50")
    assert "checkpoint-50" in project.cli("artifacts", "lineage", branch["outputs"]["model"]).stdout

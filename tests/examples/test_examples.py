"""The examples, run as their manual says."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers.holding import hold_before_save

ROOT = Path(__file__).parents[2]
CAMPAIGN_FILES = [
    path
    for path in sorted(ROOT.glob("examples/*/*.yaml"))
    if re.search(r"^stages:", path.read_text(), re.MULTILINE)
]


def logged_steps(project):
    return [int(step) for step in re.findall(r"step: (\d+)/", project.cli("logs", "train").stdout)]


def run_alone(project, monkeypatch):
    """The plain script's result with no campaign around it."""
    alone = project.root / "alone"
    alone.mkdir()
    places = {"RESUME": "", "CHECKPOINTS": alone, "STOP_FILE": alone / "stop", "OUTPUT_RESULT": alone / "out"}
    with monkeypatch.context() as patch:
        for name, place in places.items():
            patch.setenv(f"CAMPAIGN_{name}", str(place))
        subprocess.run([sys.executable, "-S", "train.py"], check=True, capture_output=True)
    return json.loads((alone / "out").read_text())


@pytest.mark.parametrize("file", CAMPAIGN_FILES, ids=lambda file: file.parent.name)
def test_the_campaign_file_checks(project, file):
    assert " is valid: " in project.cli("check", file).stdout


def test_the_manual_names_every_example_and_quotes_the_plain_script():
    manual = (ROOT / "docs/examples.md").read_text()
    assert [path.name for path in ROOT.glob("examples/*/") if f"examples/{path.name}" not in manual] == []
    for name in ("train.py", "plain-script.yaml"):
        assert (ROOT / "examples/plain-script" / name).read_text() in manual


@pytest.mark.slow
def test_the_plain_script_resumes_after_its_drill(project, example, monkeypatch):
    example("plain-script")
    hold_before_save(project, "step-90")
    stage = project.json("run", "plain-script.yaml")["stages"]["train"]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["relaunch", "finish"]
    assert logged_steps(project).count(1) == 1
    assert project.result() == run_alone(project, monkeypatch)
    assert project.result()["weight"] == pytest.approx(3, abs=0.1)


@pytest.mark.slow
def test_the_plain_script_saves_when_it_is_stopped_and_repeats_no_step(project, example):
    example("plain-script")
    script = project.folder / "train.py"
    until_asked = 'while state["step"] == 13 and not os.path.exists(os.environ["CAMPAIGN_STOP_FILE"]): '
    waiting = until_asked + 'print("waiting to be stopped"); time.sleep(0.03)'
    script.write_text(script.read_text().replace("time.sleep(0.03)", waiting))
    run = ("run", "plain-script.yaml", "--set", "train.drill=null")
    project.cli(*run, "--detach")
    project.wait(lambda: "waiting to be stopped" in project.cli("logs", "train").stdout, "step 13")
    project.cli("stop")
    assert project.until_settled()["state"] == "stopped"
    assert project.stage()["checkpoint"]["step"] == 13
    project.cli(*run)
    assert logged_steps(project) == list(range(1, 101))


@pytest.mark.slow
def test_the_parsl_sweep_picks_the_lowest_loss_and_reattaches(project, example):
    example("parsl", "sweep")

    def sweep():
        done = subprocess.run([sys.executable, "sweep.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, {name: stage["jobs"] for name, stage in project.until_settled()["stages"].items()}

    said, jobs = sweep()
    assert set(jobs) == {"pretrain", "tune-low", "tune-middle", "tune-high"}
    # From the base's slope of 3, each step multiplies the distance to 4 by 1 - 2 * lr.
    assert said == f"tune-middle is best, with a loss of {(1 - 2 * 0.1) ** 20:.4f}\n"
    assert sweep() == (said, jobs)

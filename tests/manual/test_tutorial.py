"""Follows the tutorial: its files and commands are read from the page, and must print what it shows."""

from pathlib import Path

import pytest

from tests.cluster.test_slurm import slurm  # noqa: F401
from tests.manual.pages import ROOT, commands, page, run, write_files
from tests.trainers.faults import OFFLINE

TUTORIAL = page("tutorial.md")
(ON_CLUSTER,) = (section for section in TUTORIAL.split("\n## ") if "# cluster.yaml" in section)


def test_the_example_folder_holds_the_files_of_the_page(tmp_path):
    names = write_files(TUTORIAL, tmp_path)
    assert sorted(names) == ["cluster.yaml", "train.py", "tutorial.yaml"]
    for name in names:
        assert (tmp_path / name).read_text() == f"# {name}\n" + (
            ROOT / "examples/tutorial" / name
        ).read_text()


@pytest.mark.trainers
@pytest.mark.timeout(1500)
def test_on_a_laptop_it_survives_a_crash_and_a_walltime_and_is_branched(project):
    project.use(OFFLINE)
    project.dir = project.folder / "runs/tutorial"
    write_files(TUTORIAL, project.folder)
    for command in commands(TUTORIAL.replace(ON_CLUSTER, "")):
        if "--attempt 1" in command.line:  # on a slow machine, a walltime comes before the drill
            crashed = next(each for each in project.stage()["attempts"] if each["scope"] == "hardware")
            command = command._replace(line=command.line.replace("1", str(crashed["number"])))
        run(project, command)

    train, branch = project.stage("train"), project.stage("low-lr")
    assert (train["state"], train["step"], branch["state"], branch["step"]) == ("done", 800, "done", 50)
    assert train["attempts"][-1]["resumed_from"] >= 50
    assert branch["loss"] < 3  # 4.1 from random weights
    assert "low-lr" in Path("runs/tutorial/report.html").read_text()


@pytest.mark.slurm
@pytest.mark.trainers
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("slurm")
def test_on_slurm_it_passes_the_doctor_trains_on_two_nodes_and_saves_when_stopped(project):
    project.use(OFFLINE)
    project.dir = project.folder / "runs/on-cluster"
    write_files(TUTORIAL.replace("MyProject", "project"), project.folder)  # the test cluster's account
    for command in commands(ON_CLUSTER):
        if command.line == "campaign status":
            project.wait(lambda: project.stage()["checkpoint"], "a checkpoint", timeout=400)
        run(project, command)

    stage = project.stage()
    assert (stage["state"], len(stage["attempts"][0]["hosts"])) == ("stopped", 2)
    assert stage["checkpoint"]["step"] == stage["step"]
    assert project.live_jobs() == []

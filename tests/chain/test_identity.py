"""Campaigns that are copied, moved or edited, or that share a checkpoint folder."""

import json
import os
import shutil

import pytest

from tests.support.campaigns import toy
from tests.support.toy import expected

FAILS_TWICE = "--fault raise:13 --fault raise:13:attempt=2"


def endless(project, **keys):
    return toy(f"--pace 0.05 --until {project.gate}", **keys)


def test_a_copy_of_the_run_directory_leaves_the_originals_jobs_alone(project):
    project.start({"train": endless(project)})
    project.until_saved()
    jobs = project.live_jobs()
    copy = project.root / "copy"
    scratch = shutil.ignore_patterns(".*.*", "checkpoints", "*.sock")
    shutil.copytree(project.dir, copy, symlinks=True, ignore=scratch)
    assert project.json("status", "--dir", copy, code=1)["state"] == "stalled"
    project.cli("stop", "--now", "--dir", copy)
    assert project.live_jobs() == jobs


@pytest.mark.slow
def test_a_moved_project_goes_on_where_it_was(project, monkeypatch):
    (project.folder / "data.txt").write_text("x")
    inputs = {"data": "./data.txt"}
    train = toy(FAILS_TWICE, inputs=inputs, limits={"repeats": 1}, checkpoints={"path": "saved"})
    project.write({"first": toy(inputs=inputs), "train": train | {"after": "first"}})
    project.run(code=1)
    project.folder = project.folder.rename(project.root / "elsewhere")
    project.dir = project.folder / "runs/demo"
    monkeypatch.chdir(project.folder)
    stages = project.run()["stages"]
    assert [attempt["resumed_from"] for attempt in stages["train"]["attempts"]] == [None, 10, 10]
    assert len(stages["first"]["attempts"]) == 1


@pytest.mark.slow
def test_a_stage_that_is_removed_and_put_back_keeps_its_checkpoints(project):
    stages = {"other": toy(), "train": toy(FAILS_TWICE, limits={"repeats": 1})}
    project.write(stages)
    project.run(code=1)
    project.write({"other": toy()})
    project.run("--update")
    project.write(stages | {"train": stages["train"] | {"checkpoints": {"path": "new"}}})
    assert "move them there" in project.cli("run", "demo.yaml", "--update", code=2).stderr
    project.write(stages)
    assert "train goes on from step 10" in project.cli("run", "demo.yaml", "--update").stdout
    assert project.trace("start", stage="train")[-1]["step"] == 10


@pytest.mark.slow
def test_one_stage_at_a_time_writes_to_a_named_checkpoint_folder(project):
    shared = {"checkpoints": {"path": str(project.root / "saved")}}
    project.start({"train": endless(project, **shared)})
    project.until_saved()
    other = project.folder.with_name("other.yaml")
    other.write_text(json.dumps({"name": "other", "source": [], "stages": {"train": toy(**shared)}}))
    assert "stop it, or choose another" in project.cli("run", other, code=2).stderr

    project.write({"renamed": endless(project, **shared)})
    project.run("--update", "--detach")
    resumed = project.until_saved(name="renamed")
    (old,) = project.state().history.stage("train").attempts
    assert (old.ended <= resumed.started, resumed.resumed_from) == (True, old.step)


def test_an_edit_to_the_source_reaches_a_stage_that_is_running(project):
    project.start({"train": endless(project)})
    project.until_saved()
    script = project.folder / "toy.py"
    script.write_text(script.read_text().replace("os.path.exists(options.until)", "True"))
    first, second = project.run("--update")["stages"]["train"]["attempts"]
    assert (first["reason"], first["job"]) == ("The source was updated.", second["job"])
    assert project.result()["value"] == expected(project.result()["step"])


def test_an_output_of_the_old_version_is_not_committed_after_an_update(project):
    def stage(word):
        wait = f"until [ -e {project.gate} ]; do sleep 0.05; done"
        return {
            "command": f'{wait}; echo {word} > "$CAMPAIGN_OUTPUT_RESULT"',
            "outputs": {"result": "metrics"},
        }

    project.start({"train": stage(1)})
    project.wait(lambda: project.stage()["attempts"], "the launch")
    project.write({"train": stage(2)})
    project.run("--update", "--detach")
    project.gate.touch()
    project.until_settled()
    assert project.result() == 2


def test_a_teams_folder_lets_the_team_give_orders(project):
    project.folder.chmod(0o2775)
    before = os.umask(0o022)
    try:
        project.start({"train": toy()})
    finally:
        os.umask(before)
    assert (project.dir / "orders").stat().st_mode & 0o070 == 0o070

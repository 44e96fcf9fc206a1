"""We delete only what this stage wrote and nothing needs, and free all else of ours. With real jobs."""

import json
import os
import shutil
from pathlib import Path

import pytest

from campaign.checkpoints import held_copies
from tests.checkpoints.test_store import reader, saved_steps
from tests.support.campaigns import toy
from tests.support.toy import expected


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def run_other(project, stage, *arguments, code=0):
    (project.folder / "other.yaml").write_text(json.dumps({"name": "other", "stages": {"train": stage}}))
    return project.cli("run", "other.yaml", "--json", *arguments, code=code)


@pytest.mark.slow
def test_another_campaigns_folder_inside_ours_is_left_alone(project):
    project.write({"train": toy("--steps 30", checkpoints={"path": "out/run1"})})
    project.run()
    status = json.loads(run_other(project, toy("--steps 60", checkpoints={"path": "out", "keep": 1})).stdout)
    assert status["stages"]["train"]["attempts"][0]["resumed_from"] is None
    assert (steps_in(project.folder / "out"), steps_in(project.folder / "out/run1")) == (
        [5, 60],
        [*range(5, 31, 5)],
    )


def test_a_folder_in_which_a_live_campaign_saves_from_above_is_refused(project):
    command = (
        f'CAMPAIGN_CHECKPOINTS="$CAMPAIGN_CHECKPOINTS/a" python toy.py --pace 0.1 --until {project.gate}'
    )
    (project.folder / "out/a").mkdir(parents=True)
    project.start({"train": toy(checkpoints={"path": "out"}) | {"command": command}})
    project.until_saved()
    assert "writes to" in run_other(project, toy(checkpoints={"path": "out/a"}), code=2).stderr


@pytest.mark.slow
def test_adopted_checkpoints_are_resumed_from_and_never_pruned_by_either_campaign(project):
    project.write({"train": toy(checkpoints={"path": "out"})})
    project.run()
    status = json.loads(run_other(project, toy("--steps 40", checkpoints={"path": "out", "keep": 1})).stdout)
    assert "adopted the checkpoints" in status["warnings"][0]
    assert status["stages"]["train"]["attempts"][0]["resumed_from"] == 20
    assert json.loads(Path(status["stages"]["train"]["outputs"]["result"]).read_text())["value"] == expected(
        40
    )
    for directory in (status["dir"], project.dir):
        assert project.json("artifacts", "prune", "--keep", "1", "--dir", directory)["pruned"] == []
    assert steps_in(project.folder / "out") == [5, 10, 15, 20, 40]


@pytest.mark.slow
def test_a_checkpoint_that_somebody_copies_in_between_jobs_is_not_ours(project):
    project.write(
        {
            "train": toy(
                "--steps 40 --fault raise:12 --fault raise:11:attempt=2",
                limits={"repeats": 1},
                checkpoints={"keep": 1},
            )
        }
    )
    project.run(code=1)
    folder = project.dir / "stages/train/checkpoints"
    (folder / "step-17").mkdir()
    (folder / "step-17/state.json").write_text(json.dumps({"step": 17, "value": expected(17)}))
    (folder / "step-17/.complete").touch()
    project.run()
    assert (project.trace("start")[-1]["step"], saved_steps(project)) == (17, [5, 17, 40])


@pytest.mark.slow
def test_prune_waits_while_the_guard_doubts(project):
    script = (project.folder / "toy.py").read_text().replace("1 + 1 / step +", "1 + 3 * (step > 300) +")
    (project.folder / "toy.py").write_text(script)
    project.start(
        {"train": toy(f"--every 100 --pace 0.005 --until {project.gate}", guard={"patience": 99999})}
    )
    project.wait(lambda: (project.stage()["checkpoint"] or {"step": 0})["step"] >= 700, "a save in the rise")
    for _ in ("while it runs", "and once it is stopped"):
        done = project.cli("artifacts", "prune", "--keep", "1", "--json")
        assert (json.loads(done.stdout)["pruned"], "in doubt" in done.stderr) == ([], True)
        project.cli("stop")
    assert 300 in saved_steps(project)


def test_prune_keeps_the_older_ones_when_the_newest_is_damaged(project):
    project.write({"train": toy()})
    project.run()
    assert project.json("artifacts", "prune", "--keep", "1", "--dry-run")["pruned"] == [
        "train@10",
        "train@15",
    ]
    (project.dir / "stages/train/checkpoints/step-20/state.json").unlink()
    assert project.json("artifacts", "prune", "--keep", "1")["pruned"] == []


@pytest.mark.slow
def test_a_copy_goes_when_its_reader_is_done_unless_it_is_pinned(project):
    project.write({"train": toy(checkpoints={"keep": 1}), "score": reader("train@every:10")})
    project.run()
    assert not list(project.dir.glob("held/*"))
    project.cli("artifacts", "pin", "train@20")
    assert project.json("artifacts", "prune")["copies"] == []
    project.cli("artifacts", "pin", "train@20", "--remove")
    assert project.json("artifacts", "prune")["copies"] == ["train@20"]
    assert not list(project.dir.glob("held/*"))


@pytest.mark.slow
def test_what_kills_leave_behind_is_put_back_or_freed(project, monkeypatch):
    stage = toy("--fault exit:7 --fault exit:12:attempt=2 --fault exit:17:attempt=3")
    stage["command"] = f'mkdir "$CAMPAIGN_STAGING/.partial-1"; {stage["command"]}'
    project.write({"train": stage})
    project.run()
    assert not list(project.dir.glob("stages/train/leases/*/abandoned-*"))
    folder = project.dir / "stages/train/checkpoints"
    os.rename(folder / "step-10", folder / ".pruning.step-10")
    for leftover in (
        folder / ".pruned.0123456789ab",
        folder / ".pruning.step-7",
        project.dir / "held/.train@5.0a",
    ):
        shutil.copytree(folder / "step-5", leftover)
    project.cli("artifacts", "prune")
    assert sorted(path.name for path in folder.iterdir()) == ["step-10", "step-15", "step-20", "step-5"]
    assert (project.dir / "held/.train@5.0a").exists()  # it may still be growing
    monkeypatch.setattr(held_copies, "ABANDONED_SECONDS", -1)
    held_copies.clear_unfinished_copies(project.state())
    assert not list(project.dir.glob("held/*"))


@pytest.mark.slow
def test_a_rollback_to_the_start_before_any_job_does_not_stall_the_chain(project):
    project.start(
        {
            "first": {"command": f"until [ -e {project.gate} ]; do sleep 0.1; done"},
            "train": toy(after=["first"], ahead=2),
        }
    )
    project.cli("rollback", "train", "--to", "0")
    project.gate.touch()
    assert project.until_settled()["state"] == "done"
    assert "An earlier job" not in project.notes()

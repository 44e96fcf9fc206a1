"""Trainers that number, name and keep their checkpoints in ways of their own."""

import json
import textwrap
from pathlib import Path

import pytest

from campaign.guard.numbering import Numbering

HEAD = """
import json, math, os, shutil, sys, time
from pathlib import Path
root, resume = Path(os.environ["CAMPAIGN_CHECKPOINTS"]), os.environ["CAMPAIGN_RESUME"]
first = os.environ["CAMPAIGN_ATTEMPT"] == "1"
manifests = Path(os.environ["CAMPAIGN_DIR"], "stages/train/manifests")

def save(name, state, complete=True):
    (root / name).mkdir(parents=True)
    (root / name / "state").write_text(json.dumps(state))
    if complete:
        (root / name / ".complete").touch()

def until(condition):
    while not condition():
        time.sleep(0.02)

def finish(value):
    Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(str(value)))
"""


def trainer(project, body, **keys):
    (project.folder / "own.py").write_text(HEAD + textwrap.dedent(body))
    return {"command": "python own.py", "outputs": {"result": "metrics"}, **keys}


def test_keep_leaves_the_trainers_copy_of_its_best_checkpoint(project):
    body = """
        for step in range(1, 7):
            save(f"step-{step}", step)
            if step == 3:
                shutil.copytree(root / "step-3", root / "best/step-3")
            until((manifests / f"step-{step}.json").exists)
        finish(6)
    """
    project.write({"train": trainer(project, body, checkpoints={"keep": 1})})
    project.run()
    folder = project.dir / "stages/train/checkpoints"
    kept = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("step-*"))
    assert kept == ["best/step-3", "step-1", "step-6"]


def test_a_trainer_that_marks_nothing_is_not_restarted_from_step_0(project):
    body = """
        save("step-1", 1, complete=False)
        save("step-2", 2, complete=False)
        log = next(root.parent.glob("logs/*.log"))
        until(lambda: "has become whole" in log.read_text())
        shutil.rmtree(root / "step-1")
        os._exit(1)
    """
    project.write({"train": trainer(project, body)})
    stage = project.run(code=1)["stages"]["train"]
    assert ("write `.complete` last" in stage["reason"], len(stage["attempts"])) == (True, 1)
    assert (project.dir / "stages/train/checkpoints/step-2").is_dir()


def test_status_says_when_a_stage_had_to_start_over(project):
    body = "print('step: 7 loss: 1.0'); first and os._exit(1); until(lambda: False)"
    project.start({"train": trainer(project, body)})
    (warning,) = project.wait(lambda: project.status()["warnings"], "a warning")
    assert "started again from step 0 in attempt 2, after it had reached step 7" in warning


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("step: {(step - 1) % 10 + 1} loss: {loss}", "{step}"),
        ("loss: {loss}\\nloss: {loss}\\nloss: {loss}", "{step}"),
        ("step: {step} loss: {loss}", "{step // 10}"),
    ],
    ids=["steps within an epoch", "no steps", "checkpoints by epoch"],
)
def test_a_rollback_finds_the_last_good_checkpoint_whatever_is_counted(project, line, name):
    body = f"""
        def guard_saved_at():  # the job saves the guard's memory once it knows of a commit
            return [file.stat().st_mtime_ns for file in root.parent.glob("guard.json")]
        start, loss = json.loads(Path(resume, "state").read_text()) if resume else (0, 1.0)
        for step in range(start + 1, 61):
            loss = math.nan if first and step == 35 else loss
            print(f"{line}")
            if step % 10 == 0:
                before = guard_saved_at()
                save(f"step-{name}", [step, loss])
                until(lambda: not first or guard_saved_at() != before)
        finish((start, loss))
    """
    project.write({"train": trainer(project, body)})
    project.run()
    assert project.result() == "(30, 1.0)"


def test_numbers_that_agree_are_taken_at_their_word():
    numbering = Numbering(resumed_from=100)
    for step in (101, 103, 102, 104):
        assert numbering.take(step, 100) == step
    assert numbering.agrees(100)
    numbering.take(1, 104)
    assert not numbering.agrees(104)
    assert (numbering.checkpoint_before(0), Numbering(100).checkpoint_before(0)) == (100, 100)


def test_a_rollback_also_replaces_last_ckpt(project):
    body = """
        last = root / "last.ckpt"
        start, loss = json.loads(last.read_text()) if last.exists() else (0, 1.0)
        for step in range(start + 1, 21):
            loss = math.nan if first and step == 13 else loss
            if step % 5 == 0:
                for file in (root / f"epoch=0-step={step}.ckpt", last):
                    file.write_text(json.dumps([step, loss]))
            print(f"step: {step} loss: {loss}")
        finish((start, loss))
    """
    project.write({"train": trainer(project, body)})
    project.run()
    assert project.result() == "(10, 1.0)"


def test_a_trainer_that_ignores_the_rollback_does_not_finish(project):
    body = "first and print('step: 1 loss: 1.0\\nstep: 2 loss: nan'); finish(math.nan)"
    project.write({"train": trainer(project, body)})
    assert "did not go back to CAMPAIGN_RESUME" in project.run(code=1)["stages"]["train"]["reason"]


def test_rollbacks_without_progress_count_against_the_retry_limits(project):
    body = """
        onset = 10 ** (int(os.environ["CAMPAIGN_ATTEMPT"]) % 2 + 1)
        print(f"step: {onset} loss: 1.0\\nstep: {onset + 1} loss: nan")
        finish(0)
    """
    project.write({"train": trainer(project, body, limits={"attempts": 3}, guard={"rollbacks": 50})})
    assert "3 attempts in a row made no progress" in project.run(code=1)["stages"]["train"]["reason"]


def test_an_awaited_checkpoint_outlives_the_guards_doubt_and_the_trainers_clean_up(project):
    body = """
        def train(steps, loss):
            print("\\n".join(f"step: {step} loss: {loss + step % 3 / 100}" for step in steps))
        train(range(1, 501), 2)
        train(range(501, 521), 9)
        curve = root.parent / "curves/attempt-000001.csv"
        until(lambda: curve.exists() and ",520," in curve.read_text())
        save("step-520", 520)
        until(Path(os.environ["CAMPAIGN_DIR"], "held/train@520").exists)
        shutil.rmtree(root / "step-520")
        save("step-521", 521)
        until(Path(os.environ["GATE"]).exists)
        train(range(521, 1000), 2)
        until(Path(os.environ["CAMPAIGN_DIR"], "artifacts/tune").exists)
        finish(0)
    """
    copy = 'cp "$CAMPAIGN_INPUT_MODEL/state" "$CAMPAIGN_OUTPUT_RESULT"'
    tune = {"command": copy, "inputs": {"model": "train@520"}, "outputs": {"result": "metrics"}}
    project.start({"train": trainer(project, body, env={"GATE": str(project.gate)}), "tune": tune})
    project.wait(lambda: (project.stage()["checkpoint"] or {}).get("step") == 521, "the next checkpoint")
    assert project.stage("tune")["state"] == "waiting"
    project.gate.touch()
    assert (project.until_settled()["state"], project.result("tune")) == ("done", 520)


@pytest.mark.slow
def test_another_campaign_reads_a_copy_of_what_the_trainer_may_delete(project):
    saved = project.root / "saved"
    project.write(
        {"train": trainer(project, "save('step-5', 5); finish(5)", checkpoints={"path": str(saved)})}
    )
    project.run()
    tune = {
        "command": 'cp "$CAMPAIGN_INPUT_MODEL/state" "$CAMPAIGN_OUTPUT_RESULT"',
        "inputs": {"model": str(saved / "step-5")},
        "outputs": {"result": "metrics"},
        "after": "clean",
    }
    stages = {"clean": {"command": ["rm", "-r", str(saved / "step-5")]}, "tune": tune}
    (project.root / "other.yaml").write_text(json.dumps({"name": "other", "source": [], "stages": stages}))
    status = project.json("run", project.root / "other.yaml")
    assert Path(status["stages"]["tune"]["outputs"]["result"]).read_text() == "5"

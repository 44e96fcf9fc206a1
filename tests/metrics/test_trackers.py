"""Real campaigns whose metrics reach the report, TensorBoard and, offline, W&B."""

import json
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from campaign.job.tracking.rows import TrackedAttempt
from campaign.job.tracking.tensorboard_run import TensorBoardRun
from campaign.journal.layout import RunDir
from campaign.journal.metrics import MetricWriter
from tests.support.python_startup import startup_variables
from tests.support.waiting import wait_for

WANDB = Path(sys.prefix, "wandb")  # where `make setup` puts it

# Attempt 1 is killed with its job after step 30, attempt 2 meets NaN after step 55, and attempt 3 ends.
SCRIPT = """
import json, os, time
from pathlib import Path
from campaign.node.trainer.link import report

attempt, resume = int(os.environ["CAMPAIGN_ATTEMPT"]), os.environ.get("CAMPAIGN_RESUME")
last = int(os.environ.get("STEPS", 100))
for step in range(int(resume.rpartition("-")[2]) + 1 if resume else 1, last + 1):
    loss = "nan" if attempt == 2 and step > 55 else 2 + 1 / step
    print(f"step: {step}  loss: {loss}  made_by: {attempt}", flush=True)
    values = {"reward": 0.8 * (step < 70), "_step": 1, "odd \\ud800": float("inf"), "text": "x"}
    report({"kind": "metrics", "step": step, "values": values})
    if step in (20, 40):
        folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}")
        folder.mkdir()
        (folder / "state").write_text("x")
        (folder / ".complete").touch()
    while (attempt, step) == (1, 30) or (attempt, step) == (2, 50) and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.1)
    if attempt == 2 and step > 80:
        time.sleep(600)
"""
KEPT = [(step, 1 + (step > 20) + (step > 40)) for step in range(1, 101)]

# A busy machine may take longer to start and close W&B than a job waits for a tracker.
PATIENT_JOB = """
import sys

if "campaign.chain.job" in sys.orig_argv:
    from campaign.job.tracking import trackers

    trackers.CLOSE_SECONDS = 120
"""

READ_WANDB = """
import json, struct, sys
from wandb.proto.wandb_internal_pb2 import Record

for path in sys.argv[1:]:
    data, at, whole = open(path, "rb").read(), 7, b""
    while at + 7 <= len(data):  # a LevelDB log
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            if record.HasField("run"):
                print(json.dumps({"id": record.run.run_id, "project": record.run.project}))
            if items := record.history.item:
                print(json.dumps({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}))
"""


def scalars(folder, tag):
    """As TensorBoard's own reader has them."""
    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload() if folder.exists() else None
    events = reader.Tensors(tag) if reader and tag in reader.Tags()["tensors"] else []
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


@pytest.fixture
def scripted(project):
    (project.folder / "train.py").write_text(SCRIPT)
    project.use({"GATE": str(project.gate)})
    return {"command": "python train.py", "notify": {"command": f"cat >> {project.root}/told"}}


def warnings_told(project):
    lines = (project.root / "told").read_text().replace("}{", "}\n{").splitlines()
    return sorted(each["topic"] for each in map(json.loads, lines) if each["event"] == "warning")


@pytest.mark.slow
def test_one_run_holds_the_kept_steps_across_a_killed_job_and_a_rollback(project, scripted, monkeypatch):
    monkeypatch.delenv("CAMPAIGN_TENSORBOARD")
    project.start({"train": scripted})
    board = project.dir / "tensorboard" / "train"
    project.until_saved()
    project.wait(lambda: len(scalars(board, "made_by")) == 30, "TensorBoard to follow the running attempt")
    project.supervisor().kill()
    project.until_saved(attempt=2)
    project.gate.touch()
    status = project.until_settled()
    assert status["stages"]["train"]["state"] == "done"
    assert scalars(board, "made_by") == KEPT
    assert scalars(board, "loss") == [(step, pytest.approx(2 + 1 / step)) for step, _ in KEPT]
    assert [step for step, _ in scalars(board, "odd ?")] == [step for step, _ in KEPT]

    report = project.json("report")
    stage = report["stages"]["train"]
    assert (len(stage["attempts"]), report["incidents"]["rollback"]) == (3, 1)
    assert list(stage["metrics"])[:2] == ["reward", "loss"]
    assert stage["metrics"]["made_by"] == {"step": 100, "last": 3}
    for told in (status, report):
        assert sum("The reward has collapsed from 0.8" in each for each in told["warnings"]) == 1
    assert "reward" in warnings_told(project)


@pytest.mark.trainers
def test_wandb_gets_each_kept_step_once_and_stays_offline(project, scripted):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        address = f"http://127.0.0.1:{outside.getsockname()[1]}"
        project.use(dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY", "WANDB_BASE_URL"), address))
        project.use({f"WANDB_{name}_DIR": str(project.root / name) for name in ("CACHE", "CONFIG", "DATA")})
        project.use({"PYTHONPATH": str(WANDB), "WANDB_MODE": "offline"})
        project.use(startup_variables(project.root / "site", PATIENT_JOB))
        project.start({"train": scripted | {"wandb": {"project": "mine", "mode": "offline"}, "grace": "1s"}})
        project.until_saved()
        project.wait(lambda: project.stage()["step"] == 30, "step 30")
        project.cli("stop", "--no-wait")  # with --now the job would be cancelled while W&B starts
        project.until_settled()
        project.run("--detach")
        project.until_saved(attempt=2)
        project.gate.touch()
        project.until_settled()
        assert not select.select([outside], [], [], 0)[0]
    files = sorted(project.dir.glob("wandb/train/wandb/offline-run-*/*.wandb"))
    output = subprocess.check_output([sys.executable, "-c", READ_WANDB, *files], text=True)
    rows = list(map(json.loads, output.splitlines()))
    runs = [(row["id"], row["project"]) for row in rows if "id" in row]
    assert (len(files), {project for _, project in runs}, len(set(runs))) == (2, {"mine"}, 1)
    assert [(row["step"], row["made_by"]) for row in rows if "made_by" in row] == KEPT
    assert any(row.get("live/step") == 30 for row in rows)
    counted = [row["_step"] for row in rows if "_step" in row]
    assert counted == list(range(len(counted)))
    assert "wandb" not in warnings_told(project)


BROKEN = {
    "missing": (None, "wandb is not installed"),
    "raising": ("raise RuntimeError('no key')", "RuntimeError: no key"),
    "dying": ("import os; os._exit(1)", "its process has died"),
    "hanging": ("import time; time.sleep(600)", "had not caught up"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_tracker_is_said_once_and_harms_nothing(project, scripted, fault):
    source, said = BROKEN[fault]
    if source:
        (site := project.root / "site").mkdir()
        (site / "wandb.py").write_text(source)
        project.use({"PYTHONPATH": str(site)})
    project.start({"train": scripted | {"wandb": "offline", "env": {"STEPS": "10"}}})
    status = project.until_settled()
    assert (status["state"], len(status["stages"]["train"]["attempts"])) == ("done", 1)
    wait_for(lambda: not project.processes(), "the job and its tracker to leave")
    assert [said in each for each in project.status()["warnings"] if "W&B" in each] == [True]
    assert warnings_told(project).count("wandb") == project.notes().count("W&B does not get") == 1


def test_tensorboard_drops_what_a_later_rollback_has_lost_and_survives_a_torn_file(tmp_path):
    run, board = RunDir.create(tmp_path / "run", "it"), tmp_path / "board"
    board.mkdir()
    for attempt, steps in ((1, range(1, 9)), (2, range(4, 6))):
        writer = MetricWriter(run.metrics("train", attempt))
        for step in steps:
            writer.add(step, {"by": attempt} | ({"rare": 1e300} if step % 2 else {}))
        writer.flush()
    TensorBoardRun(run, "train", board).sync([TrackedAttempt(1, 0, float("inf"), False, True)], 0)
    [first] = board.glob("events.*")
    first.write_bytes(first.read_bytes()[:-5])
    TensorBoardRun(run, "train", board).sync([TrackedAttempt(1, 0, float("inf"), True, True)], 0)
    assert scalars(board, "by") == [(step, 1) for step in range(1, 9)]
    attempts = [TrackedAttempt(1, 0, 3, True, True), TrackedAttempt(2, 3, float("inf"), True, True)]
    TensorBoardRun(run, "train", board).sync(attempts, 0)
    assert scalars(board, "by") == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2)]
    assert [step for step, _ in scalars(board, "rare")] == [1, 3, 5]


def test_tensorboard_keeps_its_steps_when_an_attempt_dies_before_its_first(tmp_path):
    """Such an attempt may have validated, and nothing tells where a trainer's own resume had taken it."""
    run = RunDir.create(tmp_path / "run", "it")
    for attempt, name, steps in ((1, "by", (1, 2)), (2, "val_loss", (0,)), (3, "by", (3,))):
        writer = MetricWriter(run.metrics("train", attempt))
        for step in steps:
            writer.add(step, {name: attempt})
        writer.flush()
    kept = [(1, 0, 2, True, True), (2, -1, 2, True, False), (3, 2, float("inf"), True, True)]
    TensorBoardRun(run, "train", tmp_path).sync([TrackedAttempt(*each) for each in kept], 0)
    assert scalars(tmp_path, "by") == [(1, 1), (2, 1), (3, 3)]

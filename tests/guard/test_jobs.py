"""Odd but healthy trainers, in real jobs."""

import json

import pytest

from tests.support.campaigns import toy

TRAINER = """
import os, sys
from pathlib import Path
loss, resume = eval(f"lambda step: {sys.argv[1]}"), os.environ["CAMPAIGN_RESUME"]
for step in range(int(resume.rpartition("-")[2] or 0) + 100, 2001, 100):
    print("\\n".join(f"step: {s} loss: {loss(s)}" for s in range(step - 90, step + 1, 10)), flush=True)
    if step % 500 == 0:
        folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}")
        folder.mkdir()
        (folder / "state").write_text(str(step))
        (folder / ".complete").touch()
Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text("{}")
"""
BAR = """
import sys, time
print("step: 1 loss: 2", flush=True)
for done in range(1, 41):
    time.sleep(0.2)
    done = done if sys.argv[1] == "moves" else 1
    print(f"\\rEvaluating: 1%|#  | {done}/40 [00:01<00:01, 5it/s]", end="", flush=True)
print("\\nstep: 2 loss: 2", flush=True)
"""


def run(project, loss, code=0):
    (project.folder / "trainer.py").write_text(TRAINER)
    stage = toy(notify={"command": f"cat >> {project.root}/told"})
    project.write({"train": stage | {"command": ["python", "trainer.py", loss]}})
    attempts = project.run(code=code)["stages"]["train"]["attempts"]
    return [(attempt["resumed_from"], attempt["action"]) for attempt in attempts]


def until_told(project, event):
    def events():
        told = project.root / "told"
        return (
            [json.loads(line)["event"] for line in told.read_text().split("\n")[:-1]] if told.exists() else []
        )

    project.wait(lambda: event in events(), f"the notification {event}", timeout=20)


def test_a_change_of_mixture_costs_one_rollback_and_is_notified(project):
    assert run(project, "2.5 if step > 1200 else 2") == [(None, "rollback"), (1000, "finish")]
    assert "training goes on" in project.cli("status").stdout
    until_told(project, "accepted")


def test_a_moderate_rise_before_the_first_checkpoint_is_trained_through(project):
    assert run(project, "2.5 if step > 300 else 2") == [(None, "finish")]
    until_told(project, "accepted")


@pytest.mark.slow
def test_a_severe_rise_before_the_first_checkpoint_stops_the_stage_until_it_is_run_again(project):
    assert run(project, "9 if step > 300 else 2", code=1) == [(None, "stop")]
    until_told(project, "failed")
    resumed_from, action = run(project, "9 if step > 300 else 2")[-1]
    assert (resumed_from >= 500, action) == (True, "finish")


@pytest.mark.slow
def test_an_idle_evaluation_outlasts_the_step_limit_only_if_its_bar_moves(project):
    (project.folder / "bar.py").write_text(BAR)
    keys = {"watchdog": {"step": 3}, "limits": {"attempts": 1}}
    project.write({kind: {"command": f"python bar.py {kind}", **keys} for kind in ("moves", "stands")})
    stages = project.run(code=1)["stages"]
    assert [attempt["action"] for attempt in stages["moves"]["attempts"]] == ["finish"]
    assert "no progress" in stages["stands"]["attempts"][0]["reason"]

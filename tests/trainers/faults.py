"""Drives one campaign of a real trainer through every fault of the table in docs/adapters.md.

The trainer runs for `STEPS` steps, saves by itself every `SAVE_EVERY`, and calls `inject.py`. A module's
fixture calls `meet_faults` once, and each of its tests calls one check of the `FaultedCampaign`.
"""

import contextlib
import json
import shutil
import time
from pathlib import Path

import pytest

from campaign.chain import control
from tests.support.campaigns import Project

STEPS, SAVE_EVERY = 44, 10
FAULTS = {"kill": 13, "kill_in_save": 20, "hang": 23, "stop": 25, "walltime": 33}
BRANCH_AT, BAD_BATCH = 10, 14
PATIENCE = 900  # seconds, for a machine that is busy with other tests
OFFLINE = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}


@contextlib.contextmanager
def module_project(tmp_path_factory):
    """The `project` fixture, for a fixture of a wider scope."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        project = Project(tmp_path_factory.mktemp("trainer"), monkeypatch)
        try:
            yield project
        finally:
            project.close()


def prepare(project, *files):
    project.use(OFFLINE)
    for file in ("inject.py", *files):
        shutil.copy(Path(__file__).parent / file, project.folder)


def with_faults(stage, **faults):
    return stage | {"env": stage.get("env", {}) | {"FAULTS": json.dumps(faults)}}


def until_ended(project, name):
    ends = ("done", "failed", "stopped")
    project.wait(lambda: project.stage(name)["state"] in ends, f"{name} to end", PATIENCE)


def until_traced(project, event, stage="train"):
    def traced():
        assert project.stage(stage)["state"] not in ("done", "failed"), project.notes()
        return project.trace(event, stage=stage)

    return project.wait(traced, event, PATIENCE)


def meet_faults(project, stage):
    """`stage(name)` gives the keys of a stage that runs the trainer. Stages run one after the other."""
    stages = {
        "train": with_faults(stage("train"), **FAULTS) | {"walltime": "1h", "watchdog": {"step": "20s"}},
        "branch": with_faults(stage("branch"), bad_batch=BAD_BATCH)
        | {"after": "train", "inputs": {"start_from": f"train@{BRANCH_AT}"}},
        "undisturbed": stage("undisturbed") | {"after": "branch", "adapter": "off"},
    }
    began = time.monotonic()
    project.start(stages)
    until_traced(project, "step")
    start_up = time.monotonic() - began

    until_traced(project, "stop")
    running = project.wait(lambda: (seen := project.stage())["loss"] is not None and seen, "a loss")
    control.stop(project.state(), ["train"], now=False)  # the command could start too slowly for the watchdog
    project.wait(lambda: not project.live_jobs(), "the queue to empty")
    stopped = project.stage()

    # The next job is just long enough to reach the step at which the trainer waits for its deadline.
    short = {"walltime": round(1.5 * start_up) + 40, "grace": 20, "watchdog": {"step": "off"}}
    project.write(stages | {"train": stages["train"] | short | {"limits": {"walltimes": 9, "jobs": 9}}})
    project.run("--detach", "--update")
    for name in stages:
        until_ended(project, name)
        assert project.stage(name)["state"] == "done", project.notes()
    return FaultedCampaign(project, running, stopped)


class FaultedCampaign:
    def __init__(self, project, running, stopped):
        self.project, self.running, self.stopped = project, running, stopped

    def steps(self, stage="train", **wanted):
        return [row["step"] for row in self.project.trace("step", stage=stage, **wanted)]

    def weights_before(self, step, stage="train"):
        return self.project.trace("step", stage=stage, step=step)[-1]["weights"]

    def around(self, fault):
        """The attempt that met the fault, its last step, and the first step that was trained after it."""
        [met] = self.project.trace(fault, stage="train")
        [attempt] = (each for each in self.project.stage()["attempts"] if each["number"] == met["attempt"])
        later = (row for row in self.project.trace("step", stage="train") if row["attempt"] > met["attempt"])
        return attempt, self.steps(attempt=met["attempt"])[-1], next(later)["step"]

    def check_progress(self, ranks=2):
        assert self.running["total_steps"] == STEPS
        assert SAVE_EVERY < self.running["step"] < FAULTS["stop"]
        assert self.project.stage()["step"] == STEPS
        assert {row["ranks"] for row in self.project.trace("step")} == {ranks}

    def check_kill(self):
        attempt, _, first = self.around("kill")
        assert (attempt["action"], first) == ("relaunch", SAVE_EVERY + 1)

    def check_kill_in_save(self):
        attempt, last, first = self.around("kill_in_save")
        assert (attempt["action"], last, first) == ("relaunch", 2 * SAVE_EVERY, SAVE_EVERY + 1)

    def check_hang(self):
        attempt, _, first = self.around("hang")
        assert (attempt["action"], first) == ("relaunch", 2 * SAVE_EVERY + 1)

    def check_stop(self):
        _, last, first = self.around("stop")
        assert (self.stopped["state"], self.stopped["outputs"]) == ("stopped", {})
        assert (self.stopped["checkpoint"]["step"], first) == (last, last + 1)
        assert last % SAVE_EVERY, "the trainer would have saved this step anyway"

    def check_walltime(self):
        attempt, last, first = self.around("walltime")
        assert (attempt["action"], first) == ("handover", last + 1)
        assert last % SAVE_EVERY, "the trainer would have saved this step anyway"

    def check_same_as_undisturbed(self):
        ours = [self.weights_before(step) for step in range(1, STEPS + 1)]
        assert ours == [self.weights_before(step, "undisturbed") for step in range(1, STEPS + 1)]
        assert len(set(ours)) > STEPS / 2
        assert self.steps()[-1] == STEPS

    def check_branch(self):
        assert self.weights_before(1, "branch") == self.weights_before(BRANCH_AT + 1)
        assert self.weights_before(1, "branch") != self.weights_before(1)

    def check_bad_batch(self):
        attempts = self.project.stage("branch")["attempts"]
        assert [attempt["resumed_from"] for attempt in attempts[1:]] == [SAVE_EVERY] * (len(attempts) - 1)
        assert "rollback" in [attempt["action"] for attempt in attempts]
        before, after, last = (self.weights_before(at, "branch") for at in (BAD_BATCH, BAD_BATCH + 1, STEPS))
        assert before == after != last != self.weights_before(STEPS - 1, "branch")

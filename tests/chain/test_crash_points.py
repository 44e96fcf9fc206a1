"""SIGKILL at every point between intent, action and record, for `run`, `stop` and a job.

The scheduler is a folder of files, and each actor is a forked child that runs the real code.
"""

import itertools
import os
import random
import signal
import threading
from pathlib import Path

import pytest

from campaign.artifacts.checksums import find_damage
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.chain import control, job_status
from campaign.chain.reconcile import reconcile
from campaign.job import main as job
from campaign.job import retry_loop
from campaign.journal.catalog import entries
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan
from campaign.spec.load import load_plan
from campaign.supervisor.attempt import Outcome
from tests.support.folder_scheduler import FolderScheduler

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class World(FolderScheduler):
    def __init__(self, root, monkeypatch):
        super().__init__(root / "queue")
        self.root, self.run_dir = root, root / "run"
        (root / "c.yaml").write_text(
            "name: c\nsource: []\ndefaults: {command: x, outputs: {out: file}, limits: {jobs: 99}}\n"
            "stages: {a: {}, b: {inputs: {x: a}}}"
        )
        self.plan = load_plan(root / "c.yaml")
        self.countdown = None
        monkeypatch.setattr(job_status, "scheduler_client", lambda *_: self)

    def point(self):
        if self.countdown is not None and threading.current_thread() is threading.main_thread():
            self.countdown -= 1
            if self.countdown < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def act(self, work, die_at=None):
        """True if the actor was killed."""
        if not (pid := os.fork()):
            code = 1
            try:
                self.countdown = die_at
                rename, replace = os.rename, os.replace
                os.rename = lambda *paths: (rename(*paths), self.point())
                os.replace = lambda *paths: (replace(*paths), self.point())
                os.fsync = lambda _: None
                append = State.record
                State.record = lambda *given, **fields: (append(*given, **fields), self.point())
                work()
                code = 0
            finally:
                os._exit(code)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    def run(self):
        state = State(RunDir.create(self.run_dir, "c"))
        declare(state, propose_plan(self.plan, self.root / "c.yaml", self.run_dir), update=False)
        reconcile(state)

    def state(self):
        return State(RunDir(self.run_dir))

    def next_job(self, die_at=None):
        """Runs the first job that may start. None if there is none."""
        id = self.startable()
        if id is None:
            return None
        self.own_job = id
        self.put(id, state="running")
        killed = self.act(lambda: job.main(*self.jobs()[id]["arguments"]), die_at)
        self.put(id, state="ended")
        return killed

    def committed(self):
        found = entries(self.state()) if is_run_directory(self.run_dir) else []
        assert not any(find_damage(entry.path, entry.manifest()["files"]) for entry in found)
        return {entry.path: entry.manifest()["id"] for entry in found}

    def repair_and_check(self):
        before = self.committed()
        self.act(self.run)
        state, queued = self.state(), self.jobs("queued")
        for name in state.plans.stages:
            waiting = [slot for slot in state.slots(name) if slot.job in queued and slot.outcome is None]
            assert len(waiting) == (state.status(name).state == "ready"), name
        assert len(queued) <= 1
        assert before.items() <= self.committed().items()

    def finish(self):
        before = self.committed()
        while self.next_job() is not None:
            pass
        state = self.state()
        assert [state.status(name).state for name in "ab"] == ["done", "done"]
        assert not self.jobs("queued", "running")
        assert before.items() <= self.committed().items()


class InstantAttempt:
    def __init__(self, assignment, *_):
        self.env = assignment.env

    def run(self):
        saved = Path(self.env["CAMPAIGN_CHECKPOINTS"], "step-1")
        if not saved.exists():
            saved.mkdir()
            (saved / ".complete").touch()
        Path(self.env["CAMPAIGN_OUTPUT_OUT"]).write_text(self.env["CAMPAIGN_JOB"])
        return Outcome(0, Diagnosis("none", Cause.NONE, ""))


@pytest.fixture
def worlds(tmp_path, monkeypatch):
    monkeypatch.setattr(job_status, "SECOND_LOOK_SECONDS", 0)
    monkeypatch.setattr(retry_loop, "AttemptRunner", InstantAttempt)
    monkeypatch.setattr(job.AgentPool, "fence_seconds", 0)
    monkeypatch.setattr(job.AgentPool, "start_agents", lambda *_: [])
    warm = World(tmp_path / "warm", monkeypatch)  # so that the children find everything imported
    warm.run()
    return (World(tmp_path / str(number), monkeypatch) for number in itertools.count())


def test_a_run_killed_at_any_point(worlds):
    for point, world in enumerate(worlds):
        killed = world.act(world.run, point)
        world.repair_and_check()
        world.finish()
        if not killed:
            break
    assert point >= 10


@pytest.mark.slow
def test_a_job_killed_at_any_point(worlds):
    for point, world in enumerate(worlds):
        world.act(world.run)
        killed = world.next_job(point)
        if point % 2 or not world.jobs("queued"):
            world.repair_and_check()  # and otherwise the successor alone has to mend it
        world.finish()
        if not killed:
            break
    assert point >= 25


def test_a_stop_killed_at_any_point_holds_once_it_is_recorded(worlds):
    for point, world in enumerate(worlds):
        world.act(world.run)
        killed = world.act(lambda world=world: control.stop(world.state(), None, now=True), point)
        if world.state().commands.stop("a"):
            while world.next_job() is not None:
                pass
            assert not world.state().history.stage("a").attempts
        world.repair_and_check()
        if not killed:
            break
    assert point >= 5


@pytest.mark.parametrize("seed", range(4))
def test_kills_upon_kills(worlds, seed):
    world, dice = next(worlds), random.Random(seed)
    for _ in range(12):
        if dice.random() < 0.4 or world.next_job(dice.randrange(30)) is None:
            world.act(world.run, dice.randrange(12))
    world.repair_and_check()
    world.finish()

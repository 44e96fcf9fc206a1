"""A campaign's whole life, with one file-system call of one job made to fail.

The first job starts, commits, prunes, copies a checkpoint for a reader, rolls back, and hands over at its
walltime. The second takes over and finishes. The third is the reader's. Each is a forked child that runs the
real code on all of its threads. The scheduler is a folder of files. The trainer is a script in the child,
or with `real_ranks` a real process under real agents.
"""

import contextlib
import functools
import gc
import importlib
import json
import math
import os
import shutil
import sys
import threading
import time
import traceback
import zipfile
from pathlib import Path

from campaign.artifacts.checksums import find_damage
from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.chain import job_status, notify
from campaign.chain.reconcile import reconcile
from campaign.frameworks import registry
from campaign.job import main as job
from campaign.job import retry_loop
from campaign.journal import events, provenance
from campaign.journal.catalog import entries
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.logs.progress import Reading
from campaign.plan.apply import declare, propose_plan
from campaign.policy.attention import SHORTEST_DEFAULT_SECONDS
from campaign.spec.load import load_plan
from campaign.spec.stage import Stage
from campaign.supervisor.attempt import Outcome
from campaign.supervisor.watch import TrainingProgress
from tests.storage.failing_calls import FailingCalls, SkippingClock
from tests.support.campaigns import TOY
from tests.support.folder_scheduler import FolderScheduler
from tests.support.toy import expected, fold

WALLTIME = SHORTEST_DEFAULT_SECONDS // 2  # the clock jumps to its end, which must not count as a stall
STRIDE, SAVE_EVERY, POISONED, HANDOVER, TOTAL = 100, 400, 1700, 2000, 2400

SCRIPTED = {
    "train": {"command": "x", "checkpoints": {"path": "saved", "keep": 1}, "walltime": WALLTIME},
    "score": {"command": "x", "inputs": {"model": f"train@every:{HANDOVER}"}},
}
REAL = {
    "train": {"command": f"{sys.executable} {TOY} --steps 10 --pace 0 --fault exit:7", "walltime": WALLTIME}
}


class ScriptedTrainer:
    """In place of `AttemptRunner`. Like a real trainer, it dies if it meets an outage."""

    life = None

    def __init__(self, spec, agents, job_log, hooks, on_cold_start):
        self.env, self.hooks, self.progress = spec.env, hooks, TrainingProgress(total=TOTAL)

    def run(self):
        try:
            return self.train() if self.env["CAMPAIGN_STAGE"] == "train" else self.score()
        except TrainerCrashed as crash:  # a message that would cost a host, were there no outage
            return Outcome(1, Diagnosis("hardware", Cause.BAD_HOST, str(crash), ("n1",)), None, self.progress)

    @contextlib.contextmanager
    def own_calls(self):
        try:
            with self.life.failing.uncounted():
                yield
        except OSError as error:
            raise TrainerCrashed(error) from None

    def leave(self, code, interruption=None):
        return Outcome(code, Diagnosis("none", Cause.NONE, ""), interruption, self.progress)

    def score(self):
        with self.own_calls():
            state = Path(self.env["CAMPAIGN_INPUT_MODEL"], "state.json").read_text()
            Path(self.env["CAMPAIGN_OUTPUT_RESULT"]).write_text(state)
        return self.leave(0)

    def train(self):
        step, value = 0, 0
        if resume := self.env["CAMPAIGN_RESUME"]:
            with self.own_calls():
                step, value = json.loads(Path(resume, "state.json").read_text()).values()
        while step < TOTAL:
            step += STRIDE
            value = fold(value, step // STRIDE)
            if step == POISONED and self.life.first_time("poison"):
                self.save(step, math.nan)
                for later in range(step, step + 20):
                    self.log(later, math.nan)
            self.log(step, 1 + 1 / step)
            if step % SAVE_EVERY == 0:
                self.save(step, value)
            if step == HANDOVER and self.life.first_time("handover"):
                self.life.clock.ahead = float(self.env["CAMPAIGN_DEADLINE"]) - clock.now() - 500
            self.hooks.poll(self.progress)
            if interruption := self.hooks.interruption(self.progress):
                return self.leave(1 if interruption.urgent else 75, interruption)
        with self.own_calls():
            Path(self.env["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps({"step": step, "value": value}))
        return self.leave(0)

    def log(self, step, loss):
        self.progress.step, self.progress.first_step = step, self.progress.first_step or step
        self.hooks.take_reading(Reading(step, loss, None, TOTAL))

    def save(self, step, value):
        """Waits for the commit, so that the calls come in nearly the same order each time."""
        folder, before = (
            Path(self.env["CAMPAIGN_CHECKPOINTS"], f"step-{step}"),
            self.hooks.checkpoints_committed,
        )
        with self.own_calls():
            folder.mkdir()
            (folder / "state.json").write_text(json.dumps({"step": step, "value": value}))
            with zipfile.ZipFile(folder / "model.pt", "w") as archive:
                archive.writestr("data", "weights")
            (folder / ".complete").touch()
        self.life.note("saved", step)
        self.hooks._committer.expect_save()
        give_up = time.monotonic() + 60
        while self.hooks.checkpoints_committed == before:
            assert time.monotonic() < give_up, f"step {step} was never committed"
            time.sleep(0.001)


@functools.cache
def warm_up():
    """Do here what every child would do again for itself."""
    importlib.import_module("ClusterShell.NodeSet")
    provenance._versions()
    registry.layouts()
    for kind in events.KINDS:
        events._adapter(kind)
    StageVersion(stage=Stage(name="a"), origin="file", folder="", workdir="").model_dump()
    gc.freeze()


class TrainerCrashed(Exception):
    pass


class Life(FolderScheduler):
    def __init__(self, root, real_ranks=False, stages=None, prepare=lambda: None):
        """`prepare` is called in each job's child, before the job."""
        warm_up()
        shutil.rmtree(root, ignore_errors=True)
        super().__init__(root / "queue")
        self.root, self.real_ranks, self.storage = root, real_ranks, root / "storage"
        self.directory = self.storage / "run"
        self.storage.mkdir()
        defaults = {"outputs": {"result": "metrics"}, "notify": {"command": "x"}}
        file = self.storage / "c.yaml"
        stages = stages or (REAL if real_ranks else SCRIPTED)
        file.write_text(json.dumps({"name": "c", "source": [], "defaults": defaults, "stages": stages}))
        self.plan, self._prepare = load_plan(file), prepare

    def note(self, kind, value):
        with open(self.root / kind, "a") as file:
            print(json.dumps(value), file=file)

    def notes(self, kind):
        path = self.root / kind
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def first_time(self, what):
        if self.notes(what):
            return False
        self.note(what, True)
        return True

    def put(self, id, **fields):
        """By a rename, since another thread may be reading the queue."""
        (self.root / "next").write_text(json.dumps(self.jobs().get(id, {}) | fields))
        os.replace(self.root / "next", self.queue / id)

    def _tell(self, run, version, message):
        self.note("told", message.get("topic", message["event"]))

    def _in_child(self, work):
        if not (pid := os.fork()):
            code = 99
            try:
                os.fsync = lambda _: None
                job_status.scheduler_client = lambda *_: self
                notify._run_command = self._tell
                code = work() or 0
                for thread in threading.enumerate():
                    if not thread.daemon and thread is not threading.current_thread():
                        thread.join()
            except BaseException:
                self.note("crashes", traceback.format_exc())
            finally:
                os._exit(code)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _start(self):
        state = State(RunDir.create(self.directory, "c"))
        declare(state, propose_plan(self.plan, self.storage / "c.yaml", self.directory), update=False)
        reconcile(state)

    def _job(self, failing):
        self.failing, ScriptedTrainer.life = failing, self
        if not self.real_ranks:
            retry_loop.AttemptRunner = ScriptedTrainer
            job.AgentPool.start_agents = lambda *_: []
        self._prepare()
        failing.install()
        self.clock = SkippingClock()
        with clock.replaced_by(self.clock):
            code = job.main(*self.jobs()[self.own_job]["arguments"])
        self.note("calls", failing.calls)
        return code

    def run(self, in_job=None, exit_codes=(0,), **fault):
        """Returns each job's calls. What comes before the job `in_job` is run once, and then copied."""
        before = self.root.with_name(f"before-{in_job}-{self.real_ranks}")
        if before.exists():
            shutil.rmtree(self.root)
            shutil.copytree(before, self.root, symlinks=True)
        else:
            assert self._in_child(self._start) == 0, self.notes("crashes")
        for number in range(in_job if before.exists() else 0, 9):
            if number == in_job and not before.exists():
                shutil.copytree(self.root, before, symlinks=True)
            self.own_job = self.startable()
            if self.own_job is None:
                break
            self.put(self.own_job, state="running")
            failing = FailingCalls(self.storage, **(fault if in_job in (None, number) else {}))
            code = self._in_child(lambda failing=failing: self._job(failing))
            self.put(self.own_job, state="ended")
            assert code in exit_codes, (self.notes("crashes"), self.logs())
            waiting = [each["arguments"][1] for each in self.jobs("queued").values()]
            assert len(waiting) == len(set(waiting)), "a stage has two chains"
        return self.notes("calls")

    def logs(self):
        return "".join(path.read_text() for path in sorted(self.directory.glob("stages/*/logs/*.log")))

    def check(self):
        state = State(RunDir(self.directory))
        stages, history = state.plans.stages, state.history
        assert {state.status(name).state for name in stages} == {"done"}, self.logs()
        assert not self.jobs("queued", "running")
        assert "Traceback" not in self.logs(), self.logs()
        assert not history.host_incidents, "a host was blamed"
        assert not [entry for entry in entries(state) if find_damage(entry.path, entry.manifest()["files"])]
        attempts = history.attempts(stages["train"])
        assert sum(attempt.counts for attempt in attempts) <= 1, "a retry was charged"
        result = state.run.committed_outputs(stages["train"])["result"].read()
        if self.real_ranks:
            assert (result["value"], attempts[-1].resumed_from, attempts[-1].slot) == (expected(10), 5, 1)
            return
        assert result["value"] == expected(TOTAL // STRIDE)
        assert state.run.committed_outputs(stages[f"score@{HANDOVER}"])["result"].read()["step"] == HANDOVER
        assert {attempt.slot for attempt in attempts} == {1, 2}, "an allocation was lost"
        generation, saved = history.generation(stages["train"]), self.notes("saved")
        assert len(saved) == len(set(saved)), "a saved step was trained again"
        set_aside = [path.name for path in self.storage.glob("saved/.set-aside/*/.complete")]
        assert len(set_aside) == (POISONED in saved), "a good checkpoint was set aside"
        assert all(loss.pruned for loss in generation.lost.values()), generation.lost
        assert generation.checkpoints.keys() >= {HANDOVER, TOTAL}
        assert SAVE_EVERY in generation.lost, "nothing was pruned"
        started_over = attempts[0].step is not None and attempts[1].resumed_from is None
        due = ["finished"] * 2 + ["resume"] * started_over + ["rollback"] * (POISONED in saved)
        assert sorted(self.notes("told")) == due, self.logs()

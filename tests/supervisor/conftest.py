"""Real agents, shims and trainers under the supervisor, with a stand-in for the job around it."""

import logging
import os
import sys
from pathlib import Path

import pytest

from campaign import node
from campaign.base.job_log import JobLog
from campaign.node import threads
from campaign.policy.watchdog import Watchdog
from campaign.spec.stage import Stage
from campaign.supervisor import agent_launches
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec
from campaign.supervisor.attempt_runner import AttemptRunner
from campaign.supervisor.launching import Machine
from tests.support.trainer_reports import settings

ROOT = str(Path(node.__file__).parents[2])


class Hooks:
    checkpoints_committed, saving, grew_at = 0, False, None

    def __init__(self, rig):
        self.readings, self.stalls, self.drills, self.metrics = [], [], [], []
        self.each_turn = lambda progress: None  # may return an interruption
        self._rig = rig

    def poll(self, progress):
        self._rig.agents.confirm_lease()

    def interruption(self, progress):
        return self.each_turn(progress)

    def scheduler_answers(self):
        return True

    def take_reading(self, reading):
        self.readings.append(reading.step)

    def take_metrics(self, step, values):
        self.metrics.append((step, values))

    def start_over(self):
        self.readings.clear()

    def take_mirror_step(self, step):
        raise AssertionError(step)

    def take_stall(self, seconds):
        self.stalls.append(seconds)

    def record_drill(self, index, host):
        self.drills.append(host)

    def record_straggler(self, host, reason):
        raise AssertionError(reason)


class Rig:
    def __init__(self, folder, monkeypatch):
        self.folder, self.hooks, self.agents = folder, Hooks(self), None
        self.job_log = JobLog(folder / "log")
        self._monkeypatch, self._attempts = monkeypatch, 0

    def start_agents(self, nodes=1, prelude=None):
        """`prelude` is Python that runs in each agent before it starts."""
        if prelude:
            code = f"import sys; sys.path.append({ROOT!r})\n{prelude}\n"
            code += "from campaign.node import agent; agent.main(*sys.argv[2:])"
            self._monkeypatch.setattr(
                agent_launches, "node_command", lambda *rest: (sys.executable, "-IS", "-c", code, *rest)
            )
        machine = Machine.of([f"n{number + 1}" for number in range(nodes)], Stage(name="a").site)
        self.agents = AgentPool(machine, self.folder / "agents", node_limit=2)
        self.agents.silence_limit = 60  # the beats stay quick, but a stalled agent is no dead node
        assert self.agents.start_agents(machine.hosts, lambda: False) == []
        return self.agents

    def run(self, command, faults=(), **keys):
        stage = Stage(name="a", command=command, **keys)
        agents = self.agents or self.start_agents(stage.nodes)
        self._attempts += 1
        self.lease = self.folder / f"lease-{self._attempts}"
        spec = AttemptSpec(
            number=self._attempts,
            stage=stage,
            hosts=agents.machine.hosts,
            argv=("bash", "-c", command) if isinstance(command, str) else command,
            env={
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "PYTHONUNBUFFERED": "1",
                **settings(),
            },
            cwd=self.folder,
            folder=self.lease,
            next_lease=self.folder / "next-lease",
            watchdog=Watchdog(stage.watchdog),
            faults=faults,
        )
        return AttemptRunner(spec, agents, self.job_log, self.hooks, lambda _: None).run()

    def write(self, **scripts):
        for name, text in scripts.items():
            (self.folder / f"{name}.py").write_text(f"import os, signal, subprocess, sys, time\n{text}\n")

    @property
    def output(self):
        return (self.folder / "log").read_text()

    @property
    def agents_log(self):
        return (self.folder / "agents/agents.log").read_text()


@pytest.fixture
def rig(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "campaign")
    monkeypatch.setattr(threads, "_logged", set())
    rig = Rig(tmp_path, monkeypatch)
    yield rig
    if rig.agents:
        rig.agents.close()

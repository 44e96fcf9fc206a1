"""Four stages behind a routing queue that takes one job, with history off, and mended only by a timer."""

import contextlib
import itertools
import json
import os
import threading

import pytest

from tests.support.campaigns import toy
from tests.support.pbs import stand_in
from tests.support.team import team_project
from tests.support.toy import expected
from tests.support.users import ALICE, BOB, TEAM

NO_FUNDS = "No active allocation found for project demo"


class StandInFaults:
    """What befalls the cluster. For a real PBS, pass `play` an object that does the same there."""

    def __init__(self, cluster):
        self.cluster = cluster

    def kill_node(self, host):
        self.cluster.server.lose(host)

    def set_outage(self, is_down):
        self.cluster.outage = is_down

    def set_refusal(self, message):
        self.cluster.refusal = message


@contextlib.contextmanager
def timer(project, user):
    """Repairs again and again. Yields the exit code of each repair so far."""
    codes, over = [], threading.Event()

    def repeat():
        while not over.wait(3):
            codes.append(project.cli("run", "demo.yaml", "--repair", code=None, user=user).returncode)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield codes
    finally:
        over.set()
        thread.join()


def play(project, faults):
    def saved_in_a_new_job():
        seen = max((attempt.slot for attempt in attempts()), default=0)
        return lambda: project.wait(
            lambda: next((a for a in attempts() if a.slot > seen and a.progressed), None), "a new job", 600
        )

    def attempts():
        return project.state().history.stage("train").attempts

    def successor():
        def waiting():
            return next((s for s in project.state().slots("train")[-1:] if s.job and not s.outcome), None)

        return project.wait(waiting, "a successor").job

    def qdel(*jobs):
        assert project.command("qdel", *jobs).returncode == 0

    def refused_repairs():
        slots = project.state().slots("train")
        return [s for s in slots if NO_FUNDS in (s.error or "") and not s.intent["claimer"]["link"]]

    env = {"TRACE": str(project.root / "trace")}
    stages = {
        "prepare": toy("--steps 2", env=env),
        "train": toy(
            f"--pace 0.2 --until {project.gate}", after="prepare", nodes=3, checkpoints={"keep": 2}, env=env
        ),
        "tune": toy("--steps 3", after="train", env=env),
        "score": toy("--steps 4", after="train", env=env),
    }
    project.start(stages, site="pbs")
    with timer(project, ALICE) as repairs:
        last = project.until_saved()

        until_next = saved_in_a_new_job()
        queued = successor()
        qdel(last.job)
        last = until_next()
        assert last.job == queued  # the routing queue has not dropped it

        until_next = saved_in_a_new_job()
        qdel(successor(), last.job)
        last = until_next()

        until_next, dead = saved_in_a_new_job(), last.hosts[-1]
        faults.kill_node(dead)
        last = until_next()
        assert (len(last.hosts), dead in last.hosts) == (3, False)

        queued, done = successor(), len(repairs)
        faults.set_outage(True)
        project.wait(lambda: len(repairs) > done + 1, "a repair during the outage")
        faults.set_outage(False)
        assert (attempts()[-1].job, attempts()[-1].ended, successor()) == (last.job, None, queued)

        until_next = saved_in_a_new_job()
        faults.set_refusal(NO_FUNDS)
        qdel(queued, last.job)
        project.wait(refused_repairs, "a repair to be refused", 600)
        faults.set_refusal(None)
        last = until_next()

        project.user = BOB
        assert project.status()["state"] == "running"
        assert "step: " in project.cli("logs", "train").stdout
        project.cli("report", "--output", project.root / "report.html")
        project.cli("stop")
        assert project.status()["state"] == "stopped"

    alices = set((project.dir / "stages/train/checkpoints").glob("step-*"))
    until_next = saved_in_a_new_job()
    project.run("--detach")
    with timer(project, BOB):
        last = until_next()
        assert os.stat(project.state().run.log("train", last.slot)).st_uid == BOB
        project.wait(lambda: not all(path.exists() for path in alices), "Bob's job to prune")
        project.gate.touch()
        project.wait(lambda: all(project.stage(name)["state"] == "done" for name in stages), "the end", 600)
        project.wait(lambda: not project.command("qselect").stdout, "the queue to empty")

    for name in stages:
        assert project.result(name)["value"] == expected(project.result(name)["step"])
    starts = project.trace("start", stage="train", rank=0)
    assert [start["step"] > 0 for start in starts] == [False, *[True] * (len(starts) - 1)]
    assert all(old.ended <= new.started for old, new in itertools.pairwise(attempts()))
    assert json.loads(project.cli("status", "--json", user=ALICE).stdout)["state"] == "done"


@pytest.mark.slow
def test_a_campaign_needs_only_a_timer_and_a_teammate_takes_it_over(monkeypatch):
    with (
        team_project(monkeypatch) as project,
        stand_in(project.root, TEAM, routing=True, max_queued=1, history=False) as cluster,
    ):
        project.use(cluster.env)
        play(project, StandInFaults(cluster))

"""Whole campaigns on a real Slurm with its default node timeout, and real node faults."""

import errno
import os
import signal

import pytest

from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster
from tests.support.toy import expected

pytestmark = pytest.mark.slurm

QUICK = {"node": "6s"}  # the default of 15 s is measured in benchmarks/


@pytest.fixture
def slurm(project, request):
    with slurm_cluster(CLUSTER_SLURMD_TIMEOUT=getattr(request, "param", "300")) as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


def train(project, flags="", **keys):
    project.start({"train": toy(f"--pace 0.1 --until {project.gate} {flags}", **keys)}, site="slurm")
    return project.until_saved()


def trainers(project):
    return [p for p in project.processes() if "toy.py" in (p.info["cmdline"] or [])[1:2]]


def finish(project):
    project.gate.touch()
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    assert project.result()["value"] == expected(project.result()["step"])
    return status


def test_the_successor_waits_resumes_after_scancel_and_the_queue_ends_empty(project, slurm):
    stages = {
        "train": toy(f"--pace 0.1 --until {project.gate}", nodes=2),
        "next": toy("--steps 1", nodes=3, after="train"),
    }
    project.start(stages, site="slurm")
    first = project.until_saved()
    assert [state for _, state, _ in slurm.queue()] == ["RUNNING", "PENDING"]
    slurm.client("scancel", first.job)
    second = project.until_saved(attempt=2)
    assert (second.job != first.job, second.resumed_from >= 5) == (True, True)
    status = finish(project)
    assert status["stages"]["train"]["attempts"][0]["scope"] == "scheduler"
    assert sorted(row["host"] for row in project.trace("end", stage="next")) == ["sl1", "sl2", "sl3"]
    assert (slurm.queue(), status["excluded"]) == ([], [])


def test_nothing_is_relaunched_in_the_grace_time_of_a_preemption(project):
    conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
    conf += "PartitionName=urgent Nodes=ALL PriorityTier=10"
    with slurm_cluster(1, CLUSTER_EXTRA_CONF=conf) as slurm:
        project.use(slurm.env)
        slurm.client("scontrol", "update", "PartitionName=main", "GraceTime=60")
        first = train(project)
        slurm.client("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap", "true")
        assert project.until_saved(attempt=2).job != first.job
        assert finish(project)["stages"]["train"]["attempts"][0]["scope"] == "scheduler"
    project.close = lambda: None


def test_stop_leaves_a_strangers_job_of_the_same_name(project, slurm):
    train(project, ahead=2)
    ours = slurm.queue()
    assert len(ours) == 3
    stranger = slurm.client("sbatch", "--parsable", "--hold", "-J", ours[1][2], "--wrap", "true").strip()
    project.cli("stop")
    assert [job for job, _, _ in slurm.queue()] == [stranger]


def test_a_successor_that_starts_early_gives_way(project, slurm):
    first = train(project, ahead=2)
    slurm.client("scancel", slurm.queue()[1][0])
    project.wait(lambda: "still running" in project.notes(), "the third job to leave")
    assert [attempt["job"] for attempt in finish(project)["stages"]["train"]["attempts"]] == [first.job]


def test_an_outage_and_a_submission_that_timed_out_cause_no_second_chain(project, slurm):
    project.write({"train": toy(f"--pace 0.1 --until {project.gate}")}, site="slurm")
    controller = slurm.controller()
    controller.send_signal(signal.SIGSTOP)
    try:
        assert project.run("--detach")["state"] == "unknown"
    finally:
        controller.send_signal(signal.SIGCONT)
    project.run("--repair")
    project.until_saved()
    before = slurm.queue()
    assert len(before) == 2
    slurm.do("stop-controller")
    assert project.run("--repair")["state"] == "unknown"
    slurm.do("start-controller")
    assert project.run("--repair")["state"] == "running"
    assert slurm.queue() == before
    assert len(finish(project)["stages"]["train"]["attempts"]) == 1


def test_a_crash_while_the_controller_restarts_is_recovered_from_in_the_same_job(project, slurm):
    first = train(project, nodes=2, limits={"repeats": 1})
    slurm.do("stop-controller")
    trainers(project)[0].kill()
    project.wait(lambda: "Attempt 2 on" in project.notes(), "the relaunch")
    slurm.do("start-controller")
    project.wait(lambda: len(project.trace("start")) > 2 or project.stage()["state"] == "failed", "new ranks")
    assert finish(project)["stages"]["train"]["attempts"][-1]["job"] == first.job


@pytest.mark.torch
@pytest.mark.parametrize("fault", ["kill-node", "freeze-node", "cut-node"])
def test_a_lost_node_is_swapped_within_the_job(project, slurm, fault):
    first = train(project, "--gloo", nodes=3, spares=1, watchdog=QUICK)
    slurm.do(fault, "sl2")
    second = project.until_saved(attempt=2)
    assert (second.job, second.hosts) == (first.job, ("sl1", "sl3", "sl4"))
    assert project.stage()["attempts"][0]["blame"] == ["sl2"]
    assert finish(project)["excluded"] == ["sl2"]


def test_two_nodes_that_die_together_are_both_replaced(project, slurm):
    first = train(project, nodes=2, spares=2, watchdog=QUICK)
    for host in ("sl2", "sl3"):
        slurm.do("kill-node", host)
    second = project.until_saved(attempt=2)
    assert (second.job, second.hosts) == (first.job, ("sl1", "sl4"))
    assert finish(project)["excluded"] == ["sl2", "sl3"]


def test_an_outage_that_fails_a_save_costs_neither_the_job_nor_the_chain(project, slurm, storage):
    first = train(project, limits={"repeats": 1})
    queue = slurm.queue()
    with storage.failing(operations=["open", "stat", "list"]):
        project.wait(lambda: "Storage fails" in project.notes(), "the job to wait")
        project.wait(lambda: not trainers(project), "the trainer's save to fail")
        calls = storage.count
        project.wait(lambda: storage.count > calls + 20, "the job to try again")
    assert (project.until_saved(attempt=2).job, slurm.queue()) == (first.job, queue)
    assert finish(project)["excluded"] == []
    assert not project.state().history.generation(project.state().plans.stages["train"]).set_aside


def test_stale_handles_on_all_nodes_but_the_head_exclude_none(project, slurm, storage):
    first = train(project, nodes=4)
    with storage.failing(errno.ESTALE, host="!sl1"):
        next(p for p in trainers(project) if p.info["environ"].get("RANK") == "0").kill()
        project.wait(lambda: "Checking sl2, sl3, sl4 again" in project.notes(), "the probes to fail")
        storage.record_calls()
        project.wait(lambda: sum(call.host == "sl2" for call in storage.calls()) > 3, "more probes")
    assert project.until_saved(attempt=2).job == first.job
    assert finish(project)["excluded"] == []
    assert set(project.state().history.host_incidents) <= {"sl1"}  # whose rank was killed


def test_a_successor_that_starts_in_an_outage_waits_for_it_to_end(project, slurm, storage):
    first = train(project)
    successor = slurm.queue("PENDING")[0][0]
    with storage.failing(path="/runs/"):
        slurm.client("scancel", first.job)
        project.wait(
            lambda: any(p.info["cmdline"] == ["sleep", "2"] for p in project.processes()), "its wait"
        )
    assert project.until_saved(attempt=2).job == successor
    assert finish(project)["excluded"] == []


def test_without_a_spare_the_successor_runs_without_the_lost_node(project, slurm):
    first = train(project, nodes=3, watchdog=QUICK)
    slurm.do("freeze-node", "sl2")
    second = project.until_saved(attempt=2)
    assert (second.job != first.job, second.hosts) == (True, ("sl1", "sl3", "sl4"))
    finish(project)


def test_another_node_ends_a_job_whose_head_has_lost_power(project, slurm):
    first = train(project, nodes=3, spares=1, watchdog=QUICK)
    slurm.do("kill-node", "sl1")
    second = project.until_saved(attempt=2)
    assert (second.job != first.job, second.hosts) == (True, ("sl2", "sl3", "sl4"))
    assert finish(project)["excluded"] == ["sl1"]


@pytest.mark.parametrize("slurm", ["10"], indirect=True)
def test_a_cut_off_job_is_ended_before_its_successor_writes_and_commits_nothing(project, slurm):
    """The supervisor is frozen too, so that only the node's own look at the lease can end the old rank."""
    first = train(project, "--deaf")
    supervisor = project.supervisor()
    old_rank = next(p for p in project.processes() if "toy.py" in p.info["cmdline"])
    slurm.do("cut-node", "sl1")
    os.kill(supervisor.pid, signal.SIGSTOP)
    project.wait(lambda: project.trace("start", attempt="2"), "the successor")
    assert not old_rank.is_running() or old_rank.status() == "zombie"
    project.gate.touch()
    project.until_settled()
    os.kill(supervisor.pid, signal.SIGCONT)
    supervisor.wait(60)
    assert "taken over" in project.notes()
    assert [row["job"] != first.job for row in project.trace("end")] == [True]
    project.cli("artifacts", "verify")


def test_doctor_and_launch(project, slurm):
    report = project.json("doctor", "--nodes", "2")
    assert (report["site"], report["ok"], slurm.queue()) == ("slurm", True, [])
    trainer = "python toy.py --pace 0.1 --fault kill:8:host=sl2:attempt=any"
    launch = f"python -m campaign launch --auto-retry --nhosts 2 -- {trainer}"
    slurm.client("sbatch", "--wait", "-N3", "--wrap", launch)
    assert sorted(row["host"] for row in project.trace("end", attempt="2")) == ["sl1", "sl3"]

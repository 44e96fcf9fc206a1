"""Whole campaigns on the PBS stand-in, or on the real PBS on PATH with CAMPAIGN_TEST_REAL_PBS=1."""

import time

import pytest

from campaign.chain.stage_run import StageRun
from campaign.journal.events import JobLeft
from tests.support.campaigns import toy
from tests.support.pbs import pbs_cluster
from tests.support.toy import expected


@pytest.fixture
def pbs(project):
    with pbs_cluster(project.root) as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


def held(project, flags="", **keys):
    return toy(
        f"--pace 0.1 --until {project.gate} {flags}", env={"TRACE": str(project.root / "trace")}, **keys
    )


@pytest.mark.slow
def test_a_campaign_swaps_a_host_survives_qdel_and_leaves_no_job(project, pbs):
    awkward = "a b,'c' \"d\" $HOME\n1."
    echo = {
        "command": 'printf %s "$ODD" > "$CAMPAIGN_OUTPUT_OUT"',
        "env": {"ODD": awkward},
        "outputs": {"out": "file"},
    }
    stages = {
        "train": held(project, "--fault abort:3:rank=1", nodes=2, spares=1),
        "next": echo | {"after": "train"},
    }
    project.start(stages, site="pbs")
    second = project.until_saved(attempt=2)
    assert [state for _, state, _ in pbs.queue()] == ["R", "H"]
    pbs.client("qdel", second.job)
    project.until_saved(attempt=3)
    project.gate.touch()
    status = project.until_settled()
    attempts = status["stages"]["train"]["attempts"]
    assert [attempt["action"] for attempt in attempts] == ["swap", "handover", "finish"]
    assert attempts[0]["blame"] == attempts[0]["hosts"][1:]
    assert project.result()["value"] == expected(project.result()["step"])
    assert (project.dir / "artifacts/next/out").read_text() == awkward
    assert pbs.queue() == []


@pytest.mark.slow
def test_an_excluded_host_is_left_out_of_a_successor_that_asks_for_one_more(project, pbs):
    project.start({"train": held(project, nodes=2)}, site="pbs")
    first = project.until_saved()
    project.cli("hosts", "exclude", first.hosts[0])
    pbs.client("qdel", first.job)
    second = project.until_saved(attempt=2)
    assert (len(second.hosts), first.hosts[0] in second.hosts) == (2, False)
    project.cli("stop")
    assert pbs.queue() == []


@pytest.mark.slow
def test_under_a_queue_limit_training_goes_on_and_the_successor_follows_later(project, pbs):
    pbs.max_queued = 1
    project.start({"train": held(project)}, site="pbs")
    project.until_saved()
    assert "per-user limit" in project.status()["stages"]["train"]["reason"]
    pbs.max_queued = 2
    project.wait(lambda: len(pbs.queue()) == 2, "the retry")


def test_a_finishing_job_makes_room_for_the_next_stage(project, pbs):
    pbs.max_queued = 2
    project.start({"train": toy("--steps 1"), "next": toy("--steps 1", after="train")}, site="pbs")
    assert project.until_settled()["state"] == "done"


@pytest.mark.slow
def test_with_no_client_on_the_nodes_jobs_are_queued_ahead_and_repaired(project, pbs):
    pbs.clients_on_nodes = False
    project.start({"train": held(project, ahead=1), "next": toy("--steps 1", after="train")}, site="pbs")
    pbs.client("qdel", project.until_saved().job)
    project.until_saved(attempt=2)
    project.gate.touch()
    project.wait(lambda: project.status()["state"] == "stalled", "the chain to run out")
    project.run("--repair")
    assert project.until_settled()["state"] == "done"


@pytest.mark.slow
def test_doctor_says_when_a_job_cannot_queue_its_successor(project, pbs):
    pbs.max_queued = 1
    checks = {check["name"]: check for check in project.json("doctor", "--site", "pbs", code=1)["checks"]}
    assert [name for name, check in checks.items() if not check["ok"]] == ["a job can queue its successor"]
    assert "per-user limit" in checks["a job can queue its successor"]["detail"]


def test_on_aurora_oneccl_is_set_by_how_a_stages_ranks_start(project, pbs):
    if pbs.real:
        pytest.skip("it needs PALS, which the stand-in imitates")
    say = 'echo $CCL_PROCESS_LAUNCHER $CCL_ATL_TRANSPORT $CCL_KVS_MODE >"$TRACE.$CAMPAIGN_STAGE"'
    stage = {"command": say, "ranks_per_node": 2, "env": {"TRACE": str(project.root / "trace")}}
    lacking = dict.fromkeys(("modules", "queues", "filesystems"))  # on this machine
    (module := project.root / "module.sh").write_text("export CCL_PROCESS_LAUNCHER=pmix")
    site = {"name": "aurora", "account": "P", **lacking, "setup": [f"source {module}"]}
    project.start({"ranks": stage, "nodes": stage | {"launch": "nodes"}}, site=site)
    assert project.until_settled()["state"] == "done", project.notes()
    assert (project.root / "trace.ranks").read_text() == "pmix mpi pmi\n"
    assert (project.root / "trace.nodes").read_text() == "none ofi pmi\n"


def pretend_to_run(project, number, hosts=()):
    """Marks a slot as started, although the stand-in keeps its job waiting."""
    slot = project.state().slots("train")[number - 1]
    slot.set_outcome("started", job=slot.job, order=0, time=time.time(), deadline=None, hosts=hosts)
    return slot


def test_a_repair_sizes_the_successor_by_the_hosts_that_are_alive(project, pbs):
    def size_after_repair():
        project.run("--repair")
        return pbs.server.jobs["2.pbs-01"].nodes

    pbs.maintenance = time.time()
    project.start({"train": held(project, nodes=3)}, site="pbs")
    hosts = pbs.server.switches.hosts
    first = pretend_to_run(project, 1, hosts[:3])
    project.cli("hosts", "exclude", hosts[2])
    assert size_after_repair() == 4
    pbs.down = hosts[2:3]
    assert size_after_repair() == 3
    pbs.down = ()
    assert size_after_repair() == 4
    first.record_lost_hosts(hosts[2:3])  # which PBS has not noticed
    assert size_after_repair() == 3


def test_a_job_that_gave_way_is_not_waited_for_in_place_of_the_one_that_works(project, pbs):
    pbs.maintenance = time.time()
    project.start({"train": held(project, ahead=1)}, site="pbs")
    working, early = pretend_to_run(project, 1), pretend_to_run(project, 2)
    state = project.state()
    StageRun(state, state.plans.stages["train"], 2, early.job).record(JobLeft(kind="yielded", reason=""))
    project.run("--repair")
    assert pbs.server.jobs["3.pbs-01"].after == working.job

"""Whole campaigns on a real Slurm with accounting, which preempts them and changes and enforces limits."""

import json
from dataclasses import replace

import pytest

from campaign_providers.slurm import client as slurm_client
from campaign_providers.slurm.client import SlurmScheduler
from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster
from tests.support.toy import expected

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-limits")]

CONF = """
PreemptType=preempt/qos
PreemptMode=CANCEL
PreemptParameters=send_user_signal
"""
ACCOUNT, QOS = ("account", "project"), ("qos", "normal")


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster(2, accounting=True, CLUSTER_EXTRA_CONF=CONF, CLUSTER_SLURMD_TIMEOUT="300") as cluster:
        cluster.client("sacctmgr", "-i", "add", "qos", "urgent", "Preempt=normal", "Priority=10")
        cluster.client("sacctmgr", "-i", "modify", "user", "root", "set", "qos+=urgent")
        yield cluster


@pytest.fixture
def slurm(project, cluster):
    project.use(cluster.env)
    yield cluster
    project.close()
    project.close = lambda: None
    limit(cluster, QOS, "MaxSubmitJobsPerUser=-1", "MaxJobsPerUser=-1", "MaxWall=-1", "GraceTime=0")
    limit(cluster, QOS, "MaxTRESPerUser=node=-1", "GrpTRES=node=-1")
    limit(cluster, ACCOUNT, "GrpTRESMins=cpu=-1", "GrpTRES=node=-1")
    project.wait(lambda: not cluster.queue("PENDING,RUNNING,COMPLETING"), "the queue to empty")


def limit(slurm, entity, *settings):
    slurm.client(
        "sh",
        "-c",
        'sacctmgr -i modify "$@" | grep "Modified\\|Nothing modified"',
        "-",
        *entity,
        "set",
        *settings,
    )


def trainer(project, flags="", **keys):
    return toy(f"--pace 0.1 --until {project.gate} {flags}", **keys)


def start(project, stages, site="slurm"):
    project.start(stages, site=site, notify={"command": f"cat >> {project.root}/told", "on": ["stalled"]})


def stalls(project):
    told = project.root / "told"
    return [json.loads(line)["reason"] for line in told.read_text().splitlines()] if told.exists() else []


def until_training(project, attempt):
    def is_training():
        latest = project.stage()["attempts"][attempt - 1 :]
        return latest and project.trace("start", attempt=str(attempt)) and latest[0]["job"]

    return project.wait(is_training, f"attempt {attempt} to train")


def preempt(slurm):
    slurm.client("sbatch", "--qos=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap", "true")


def finish(project):
    project.gate.touch()
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    assert project.result()["value"] == expected(project.result()["step"])
    return status["stages"]["train"]["attempts"]


@pytest.mark.parametrize(("mode", "grace"), [("cancel", 60), ("requeue", 60), ("cancel", 0)])
def test_preemption_is_no_crash_and_costs_no_retry(project, slurm, mode, grace):
    limit(slurm, QOS, f"PreemptMode={mode}", f"GraceTime={grace}")
    limits = {"repeats": 1, "attempts": 1, "jobs": 1}
    start(project, {"train": trainer(project, "--every 0", limits=limits)})
    jobs = []
    for attempt in (1, 2):
        jobs.append(until_training(project, attempt))
        preempt(slurm)
    jobs.append(until_training(project, 3))
    attempts = finish(project)
    assert ([attempt["job"] for attempt in attempts], len(set(jobs))) == (jobs, 3)
    assert [(each["scope"], each["reason"]) for each in attempts[:2]] == 2 * [
        ("scheduler", "The job is being preempted.")
    ]


@pytest.mark.parametrize(
    ("command", "directives"),
    [("{} --outlive-sigterm", []), ("{} --outlive-sigterm && true", []), ("{}", ["--signal=B:USR1@0"])],
    ids=["warned through its steps", "behind a shell", "warned alone"],
)
def test_a_preemptions_warning_triggers_a_save(project, slurm, command, directives):
    limit(slurm, QOS, "PreemptMode=cancel", "GraceTime=300")
    stage = trainer(project, "--every 0")
    stage["command"] = command.format(stage["command"])
    start(project, {"train": stage}, site={"name": "slurm", "directives": directives})
    until_training(project, 1)
    project.wait(lambda: project.stage()["step"], "a step")
    preempt(slurm)
    until_training(project, 2)
    first, second = finish(project)
    assert (first["scope"], second["resumed_from"]) == ("scheduler", first["step"])
    assert second["job"] != first["job"]


def test_a_chain_that_is_always_preempted_stops_and_says_why(project, slurm):
    limit(slurm, QOS, "PreemptMode=cancel", "GraceTime=60")
    start(project, {"train": trainer(project, "--every 0", limits={"preemptions": 2})})
    for attempt in (1, 2):
        until_training(project, attempt)
        preempt(slurm)
    stage = project.until_settled()["stages"]["train"]
    assert (stage["state"], len(stage["attempts"])) == ("failed", 2)
    assert "preempted or shortened 2 jobs" in stage["reason"]


def test_a_limit_that_is_shortened_brings_a_save_and_is_named(project, slurm):
    start(project, {"train": trainer(project, "--every 0", walltime="1h", grace="30s")})
    job = until_training(project, 1)
    slurm.client("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    until_training(project, 2)
    first, second = finish(project)
    assert "walltime, which the scheduler has set to" in first["reason"]
    assert second["resumed_from"] == first["step"] > 0


def test_a_limit_that_is_lengthened_is_used(project, slurm):
    start(project, {"train": trainer(project, walltime="1m", grace="30s")})
    job = until_training(project, 1)
    slurm.client("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    project.wait(lambda: (project.stage()["step"] or 0) > 300, "30 s of steps, past the old request to save")
    assert "Asking the command to save" not in project.notes()
    assert {attempt["job"] for attempt in finish(project)} == {job}


def test_a_job_starts_shortened_before_maintenance_and_knows_its_deadline(project, slurm):
    maintenance = ("StartTime=now+30minutes", "Duration=60", "Nodes=ALL", "Users=root", "Flags=maint")
    slurm.client("scontrol", "create", "reservation", "ReservationName=maintenance", *maintenance)
    try:
        start(project, {"train": trainer(project, walltime="12h", min_walltime="10m")})
        project.until_saved()
        assert project.json("status")["attention"] == []
        assert "The scheduler gives this job" in project.notes()
        finish(project)
    finally:
        slurm.client("scontrol", "delete", "ReservationName=maintenance")


def test_a_limit_on_running_jobs_passes_and_alarms_nobody(project, slurm):
    limit(slurm, QOS, "MaxJobsPerUser=1")
    start(project, {"train": trainer(project), "other": trainer(project)})
    project.wait(lambda: "QOSMaxJobsPerUserLimit" in slurm.client("squeue", "-o", "%r"), "the limit to bind")
    assert project.json("status")["attention"] == []
    finish(project)
    assert stalls(project) == []


def test_a_queue_with_room_for_one_job_stalls_the_chain_until_it_is_repaired(project, slurm):
    limit(slurm, QOS, "MaxSubmitJobsPerUser=1")
    start(project, {"train": trainer(project)})
    first = project.until_saved()
    assert (project.json("status")["attention"], len(slurm.queue())) == ([], 1)
    slurm.client("scancel", "--batch", "--signal=USR1", first.job)  # it leaves, as at its walltime
    project.wait(lambda: stalls(project) and not slurm.queue("RUNNING,COMPLETING"), "the job's last word")
    assert len(project.json("status", code=1)["attention"]) == 1
    project.run("--repair")
    assert project.until_saved(attempt=2).resumed_from
    finish(project)
    assert ["QOSMaxSubmitJobPerUserLimit" in reason for reason in stalls(project)] == [True]


@pytest.mark.parametrize(
    ("entity", "setting", "lifted", "reason"),
    [
        (QOS, "MaxWall=10", "MaxWall=-1", "QOSMaxWallDurationPerJobLimit"),
        (ACCOUNT, "GrpTRESMins=cpu=5", "GrpTRESMins=cpu=1000000", "AssocGrpCPUMinutesLimit"),
    ],
    ids=["a QOS that forbids the job", "a spent allocation"],
)
def test_a_limit_that_does_not_pass_is_told_once_and_the_chain_goes_on_when_it_is_lifted(
    project, slurm, entity, setting, lifted, reason
):
    start(project, {"train": trainer(project, walltime="1h")})
    first = project.until_saved()
    limit(slurm, entity, setting)
    slurm.client("scancel", first.job)
    for _ in range(2):
        project.wait(
            lambda: slurm.client("squeue", "-h", "-o", "%r").split() == [reason], "the limit to bind"
        )
        assert reason in json.dumps(project.json("status", code=1)["attention"])
        project.run("--repair", code=None)
    project.wait(lambda: stalls(project), "the alarm")
    limit(slurm, entity, lifted)
    assert project.until_saved(attempt=2).resumed_from
    assert project.json("status")["attention"] == []
    finish(project)
    assert [reason in each for each in stalls(project)] == [True]


@pytest.mark.parametrize(
    ("entity", "setting"), [(QOS, "MaxTRESPerUser"), (QOS, "GrpTRES"), (ACCOUNT, "GrpTRES")]
)
def test_a_job_that_alone_exceeds_a_limit_on_what_runs_at_once_is_blocked(
    project, slurm, monkeypatch, entity, setting
):
    def submit(nodes):
        return slurm.client(
            "sbatch", "--parsable", f"-N{nodes}", "-o/dev/null", "--wrap", "sleep 600"
        ).strip()

    monkeypatch.setattr(slurm_client, "_REVIEW_SECONDS", 0)
    limit(slurm, entity, f"{setting}=node=1")
    client, large = SlurmScheduler(project.root), submit(2)
    project.wait(lambda: client.status([large])[large].blocked, "the limit to block it")
    small = submit(1)
    project.wait(lambda: client.status([small])[small].state == "running", "the other job to start")
    assert not client.status([large])[large].blocked  # nothing shows that it is not the other's doing
    slurm.client("scancel", large, small)


def test_a_job_that_the_controller_has_forgotten_is_found_in_the_accounts(project, slurm, monkeypatch):
    job = slurm.client(
        "sbatch", "--parsable", "-N2", "-Ja|b", "-o/dev/null", "--wrap", "sleep 1; exit 3"
    ).strip()
    client = SlurmScheduler(project.root)
    project.wait(lambda: client.status([job])[job].exit_code is not None, "its end")
    listed = client.status([job])[job]
    monkeypatch.setattr(client, "_list", lambda ids: {})
    project.wait(lambda: client.status([job])[job].ending, "the database")
    assert client.status([job])[job] == replace(listed, reason="")


def test_a_failed_jobs_exit_code_is_read(project, slurm):
    job = slurm.client("sbatch", "--parsable", "--output=/dev/null", "--wrap", "exit 3").strip()
    client = SlurmScheduler(project.root)
    project.wait(lambda: client.status([job])[job].exit_code is not None, "its end")
    assert client.status([job])[job].exit_code == 3

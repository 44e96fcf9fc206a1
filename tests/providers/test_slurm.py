"""Traps of Slurm, on a real one."""

from dataclasses import replace

import pytest

from campaign_providers.jobs import Deferred, Refused, Unanswered
from tests.providers.bench import on
from tests.support.waiting import wait_for

pytestmark = on("slurm")


def show(bench, job):
    return bench.cluster.client("scontrol", "show", "job", job).split()


def test_nothing_of_the_submitting_job_leaks(bench, monkeypatch):
    leaks = {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "1",
        "SLURM_MEM_PER_CPU": "10",
        "SLURM_MEM_PER_NODE": "100",
        "SBATCH_PARTITION": "nosuch",
        "SBATCH_EXPORT": "NONE",
        "SQUEUE_PARTITION": "nosuch",
        "CUDA_VISIBLE_DEVICES": "3",
        "TMPDIR": "/scratch/job_77",
        "CAMPAIGN_LOCAL_JOB": "1:x",
    }
    for name, value in (leaks | {"MINE": "kept"}).items():
        monkeypatch.setenv(name, value)
    job = bench.submit("srun printenv MINE; echo $CUDA_VISIBLE_DEVICES$CAMPAIGN_LOCAL_JOB", nodes=2)
    assert bench.ended(job).ending == "completed"
    assert bench.log(job).split() == ["kept", "kept"]


def test_jobs_get_whole_nodes_and_are_not_requeued(bench):
    whole = bench.start_gated(directives=("--requeue", "--comment='a b'"), walltime=61)
    assert {"Requeue=0", "NumCPUs=4", "TimeLimit=00:02:00"} <= set(show(bench, whole))
    assert "NumCPUs=1" in show(bench, bench.start_gated(directives=("--oversubscribe",)))


@pytest.mark.parametrize("name", ["a %j\nb", "c\\d %j"])
def test_slurms_own_messages_reach_a_log_with_an_odd_name(bench, name):
    job = bench.start_gated(log=bench.folder / name)
    bench.cancel(job)
    wait_for(lambda: "CANCELLED AT" in bench.log(job), "Slurm's message")


def test_exclusions_respect_the_pool_that_directives_leave(bench):
    first = bench.start_gated()
    narrow = {"nodes": 2, "after": first, "directives": ("--exclude=sl4",)}
    submitted = bench.submit(exclude=("sl1", "sl2"), **narrow)
    altered = bench.submit(**narrow)
    bench.client.exclude(altered, replace(bench.requests[altered], exclude=("sl1", "sl2")))
    for job in (submitted, altered):
        assert "ExcNodeList=sl[1,4]" in show(bench, job) or "ExcNodeList=sl4,sl1" in show(bench, job)
    assert [info.id for info in bench.client.find(bench.requests[submitted].name)] == [submitted]
    bench.client.exclude(altered, replace(bench.requests[altered], directives=()))
    assert "ExcNodeList=(null)" in show(bench, altered)


def test_jobs_that_will_never_start_are_stuck_or_refused(bench):
    bench.cluster.client("scontrol", "update", "PartitionName=main", "MaxNodes=3")
    try:
        too_large, held = bench.submit(nodes=4), bench.submit(directives=("--hold",))
        wait_for(lambda: bench.info(too_large).stuck, "Slurm to give its reason")
        assert (bench.info(too_large).held, bench.info(held).held) == (False, True)
        assert (bench.info(too_large).blocked, bench.info(held).blocked) == (True, False)
    finally:
        bench.cluster.client("scontrol", "update", "PartitionName=main", "MaxNodes=UNLIMITED")
    with pytest.raises(Refused, match="partition"):
        bench.submit(queue="nosuch")


def test_an_outage_is_not_an_ending(bench):
    job = bench.start_gated()
    with bench.cluster.outage():
        assert bench.info(job).state == "unknown"
        with pytest.raises(Unanswered):
            bench.client.find("name")
        with pytest.raises(Deferred):
            bench.submit()
    assert bench.info(job).state == "running"


def test_a_job_tells_its_size_and_times_and_a_changed_limit(bench):
    job = bench.start_gated(nodes=2, walltime=600)
    info = bench.info(job)
    assert (info.nodes, info.deadline - info.started, info.preempted) == (2, 600, False)
    assert info.submitted <= info.started
    bench.cluster.client("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    assert bench.info(job).deadline - info.started == 1200
    bench.cancel(job)
    assert bench.ended(job).ended >= info.started


def test_before_maintenance_a_job_with_a_least_walltime_starts_shortened(bench):
    maintenance = ("StartTime=now+30minutes", "Duration=60", "Nodes=ALL", "Users=root", "Flags=maint")
    bench.cluster.client("scontrol", "create", "reservation", "ReservationName=maintenance", *maintenance)
    try:
        whole = bench.submit(walltime=7200)
        info = bench.info(bench.start_gated(walltime=7200, min_walltime=600))
        assert 600 <= info.deadline - info.started <= 1800
        wait_for(lambda: bench.info(whole).expected_start, "Slurm's estimate")
        waiting = bench.info(whole)
        assert (waiting.state, waiting.blocked, waiting.stuck) == ("queued", False, False)
        assert waiting.expected_start > info.deadline
    finally:
        bench.cluster.client("scontrol", "delete", "ReservationName=maintenance")


def test_a_waiting_job_shrinks_and_grows_with_the_nodes_in_service(bench):
    job = bench.submit(nodes=4, fewest_nodes=2, after=bench.start_gated())
    bench.cluster.client("scontrol", "update", "NodeName=sl4", "State=DRAIN", "Reason=test")
    try:
        bench.client.exclude(job, bench.requests[job])
        assert bench.info(job).nodes == 3
    finally:
        bench.cluster.client("scontrol", "update", "NodeName=sl4", "State=RESUME")
    wait_for(
        lambda: bench.client.exclude(job, bench.requests[job]) or bench.info(job).nodes == 4, "its spare"
    )

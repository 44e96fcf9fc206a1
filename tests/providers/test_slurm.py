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
    wait_for(lambda: "CANCELLED AT" in bench.log(job), "Slurm's message", 20)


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
    too_large, held = bench.submit(nodes=5), bench.submit(directives=("--hold",))
    wait_for(lambda: bench.info(too_large).stuck, "Slurm to give its reason")
    assert (bench.info(too_large).held, bench.info(held).held) == (False, True)
    with pytest.raises(Refused, match="partition"):
        bench.submit(queue="nosuch")


def test_an_outage_is_not_an_ending(bench):
    job = bench.start_gated()
    bench.cluster.do("stop-controller")
    try:
        assert bench.info(job).state == "unknown"
        with pytest.raises(Unanswered):
            bench.client.find("name")
        with pytest.raises(Deferred):
            bench.submit()
    finally:
        bench.cluster.do("start-controller")
    assert bench.info(job).state == "running"

"""Traps of PBS. Those that need no switch also run against a real server."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from campaign_providers import commands
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import Deferred, Refused, Unanswered
from tests.providers.bench import fake_client, on
from tests.support.waiting import wait_for

pytestmark = on("pbs")


def test_walltime_ends_a_job_and_its_successor_runs(bench):
    first = bench.submit("sleep 300", walltime=1)
    assert bench.ended(bench.submit(after=first)).ending == "completed"
    assert bench.ended(first).ending == "walltime"


def test_a_hold_is_stuck_only_when_nothing_will_lift_it(bench):
    parent = bench.submit(directives=("-h",))
    child = bench.submit(after=parent)
    assert (bench.info(parent).held, bench.info(child).stuck) == (True, False)
    assert [row[:2] for row in bench.cluster.queue()] == sorted([(parent, "H"), (child, "H")])
    bench.cancel(parent)
    stranded = bench.info(child)
    assert (stranded.state, stranded.stuck, stranded.held) == ("queued", True, False)


def test_deleting_a_waiting_successor_takes_those_behind_it(bench):
    second = bench.submit(after=bench.start_gated())
    fourth = bench.submit(after=bench.submit(after=second))
    bench.cancel(second)
    assert bench.ended(fourth).ending == "cancelled"


def test_site_directives_choose_the_placement_but_cannot_undo_the_chain(bench):
    job = bench.start_gated(directives=("-r y", "-l place=scatter"))
    listing = bench.cluster.client("qstat", "-f", job)
    assert "Rerunable = False" in listing
    assert "place = scatter\n" in listing
    with pytest.raises(Refused, match="cannot set walltime"):
        bench.submit(directives=("-l filesystems=home,walltime=00:00:30",))


def test_without_history_live_jobs_are_seen_and_dependencies_still_work(bench):
    bench.cluster.history = False
    first = bench.start_gated()
    assert bench.info(first).state == "running"
    bench.open_gate()
    wait_for(lambda: bench.info(first).state == "ended", "the job to be forgotten")
    second = bench.submit("echo ran", after=first)
    wait_for(lambda: not bench.cluster.queue(), "the successor to end")
    assert bench.log(second) == "ran\n"


def test_a_parent_that_is_forgotten_during_the_submission_loses_no_job(bench, monkeypatch):
    bench.cluster.history = False
    first = bench.start_gated()
    end_parent = f"touch gate; while qstat -f {first} >/dev/null 2>&1; do sleep 0.05; done"
    fake_client(bench.folder, monkeypatch, "qsub", f'{end_parent}; exec {shutil.which("qsub")} "$@"')
    second = bench.submit("echo ran", after=first)
    wait_for(lambda: not bench.cluster.queue(), "the successor to end")
    assert bench.log(second) == "ran\n"


def test_extra_nodes_stay_within_the_queue_and_the_machine(bench):
    def size(job):
        return bench.cluster.server.jobs[job].nodes

    bench.cluster.max_nodes = None
    first, hosts = bench.start_gated(), tuple("abcdef")
    assert size(bench.submit(after=first, nodes=2, exclude=hosts)) == 4
    assert size(bench.submit(after=first, nodes=2, exclude=hosts, max_nodes=3)) == 3
    bench.cluster.max_nodes = 3
    job = bench.submit(after=first, nodes=2, exclude=hosts)
    assert size(job) == 3

    client = scheduler_client("pbs", bench.folder, account="Project")
    client.exclude(job, replace(bench.requests[job], exclude=(), select="system=polaris"))
    assert bench.cluster.server.calls[-1] == ["qalter", "-A", "Project", "-l", "select=2:system=polaris", job]
    client.exclude(job, bench.requests[job])
    assert size(job) == 3


def test_a_queue_limit_defers(bench):
    bench.cluster.max_queued = 1
    with pytest.raises(Deferred, match="per-user limit"):
        bench.submit(after=bench.start_gated())


def test_an_outage_is_not_an_ending(bench):
    job = bench.start_gated()
    bench.cluster.outage = True
    assert bench.info(job).state == "unknown"
    with pytest.raises(Unanswered):
        bench.client.find(bench.requests[job].name)
    with pytest.raises(Unanswered):
        bench.cancel(job)
    with pytest.raises(Deferred):
        bench.submit()
    bench.cluster.outage = False
    assert bench.info(job).state == "running"


def test_a_submission_that_timed_out_is_found_by_name(bench, monkeypatch):
    collect = commands._collect

    def once_it_has_arrived(client, deadline):
        wait_for(bench.cluster.queue, "the server to take the job")
        return collect(client, deadline)

    bench.cluster.frozen = True
    with monkeypatch.context() as patch:
        patch.setattr(commands, "_collect", once_it_has_arrived)
        patch.setenv("CAMPAIGN_SCHEDULER_TIMEOUT", "1")
        with pytest.raises(Unanswered):
            bench.submit("sleep 300", name="late")
    bench.cluster.frozen = False
    (row,) = bench.cluster.queue()
    assert [info.id for info in bench.client.find("late")] == [row[0]]
    fake_client(bench.folder, monkeypatch, "qselect", "exit 127")
    assert [info.id for info in bench.client.find("late")] == [row[0]]


def test_a_job_without_clients_still_knows_its_hosts(bench):
    bench.cluster.clients_on_nodes = False
    bench.cluster.hosts = ("a.hsn.example.test", "b.hsn.example.test")
    job = bench.submit_reporter(nodes=2)
    assert bench.report(job) == {
        "pbs": {"job": job, "hosts": ["a.hsn.example.test", "b.hsn.example.test"], "deadline": None}
    }


def test_a_job_tells_its_size_and_times_and_qalter_moves_its_deadline(bench):
    before = int(time.time())
    job = bench.start_gated(nodes=2, walltime=600, min_walltime=60)
    info = wait_for(lambda: (info := bench.info(job)).started and info, "the start to be on record")
    assert before <= info.submitted <= info.started <= time.time()
    assert (info.nodes, info.deadline, info.ended) == (2, info.started + 600, None)
    bench.cluster.client("qalter", "-l", "walltime=00:05:00", job)
    assert bench.info(job).deadline == info.started + 300
    bench.open_gate()
    wait_for(lambda: not bench.cluster.queue("RE"), "the job to end")
    last = bench.info(job)
    assert last.deadline is None
    assert info.started <= last.ended <= time.time()


def test_before_maintenance_a_job_shrinks_to_fit_and_knows_its_deadline(bench):
    bench.cluster.maintenance = begins = time.time() + 1800
    waiting = bench.submit(walltime=3600)
    job = bench.submit_reporter(walltime=3600, min_walltime=600)
    assert begins - 5 < bench.report(job)["pbs"]["deadline"] <= begins
    assert (bench.info(waiting).state, bench.info(waiting).blocked) == ("queued", False)


@pytest.mark.parametrize("mask", [0o002, 0o027])
def test_a_job_has_its_submitters_umask(bench, mask):
    before = os.umask(mask)
    try:
        job = bench.submit("umask")
    finally:
        os.umask(before)
    bench.ended(job)
    assert bench.log(job) == f"{mask:04o}\n"


def behind_a_full_queue(bench):
    bench.cluster.routing, bench.cluster.max_queued, bench.cluster.history = True, 1, False
    return bench.start_gated()


def test_a_successor_in_a_routing_queue_outlives_a_parent_that_is_forgotten(bench):
    second = bench.submit("echo ran", after=behind_a_full_queue(bench))
    assert bench.log(second) == ""
    bench.open_gate()
    wait_for(lambda: not bench.cluster.queue(), "the successor to end")
    assert bench.log(second) == "ran\n"


def test_only_the_parent_frees_its_successor_and_ties_it_again_once_it_is_routed(bench, monkeypatch):
    first = behind_a_full_queue(bench)
    monkeypatch.setenv("PBS_JOBID", "99.pbs-01")
    second = bench.submit(after=first, nodes=4)
    successor = bench.cluster.server.jobs[second]
    assert successor.after == first
    monkeypatch.setenv("PBS_JOBID", first)
    bench.client.exclude(second, bench.requests[second])
    assert successor.after is None
    bench.cluster.max_queued = 2
    wait_for(lambda: successor.is_routed, "the routing")
    bench.client.exclude(second, bench.requests[second])
    assert (successor.state, successor.after) == ("H", first)

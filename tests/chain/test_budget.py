"""Budgets in the real reconciler, against a scheduler whose jobs run on a fake clock."""

import json
import shutil
import threading
from dataclasses import replace

import pytest

from campaign.base import clock
from campaign.chain import budget, job_status
from campaign.chain.reconcile import reconcile
from campaign.job.budget_limit import BudgetLimit
from campaign.journal.events import HostIncident, JobLeft
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import PlanChanged, declare, propose_plan
from campaign.report.status import ask_scheduler, current_status
from campaign.spec.load import load_plan
from campaign_providers.jobs import JobInfo

HOUR = 3600


class Site:
    """A campaign and its scheduler. With `forgets`, that says nothing of a job once it has ended."""

    def __init__(self, root, monkeypatch):
        self.file, self.dir = root / "c.yaml", root / "run"
        self.jobs, self.requests, self.told, self.forgets = {}, {}, [], False
        self.lock = threading.Lock()
        monkeypatch.setattr(job_status, "scheduler_client", lambda *_: self)
        monkeypatch.setattr(budget, "notify", lambda run, version, name, details: self.told.append(name))

    def submit(self, request):
        with self.lock:
            job = str(len(self.jobs) + 1)
            self.jobs[job] = JobInfo(job, "queued", request.name, nodes=request.nodes)
            self.requests[job] = request
        return job

    def status(self, ids):
        gone = {job for job in ids if self.forgets and self.jobs[job].state == "ended"}
        return {job: JobInfo(job, "ended") if job in gone else self.jobs[job] for job in ids}

    def find(self, name):
        return [job for job in list(self.jobs.values()) if job.name == name and job.state != "ended"]

    def cancel(self, job, name):
        self.end(job)

    def exclude(self, job, request):
        self.requests[job] = request

    def state(self):
        return State(RunDir.create(self.dir, "c"))

    def declare(self, node_hours, stages, update=True, site="slurm", rerun=()):
        defaults = {"command": "x", "walltime": "10h", "notify": {"command": "true"}}
        top = {"site": site, "source": [], "budget": node_hours, "defaults": defaults}
        self.file.write_text(json.dumps({**top, "stages": stages}))
        declare(self.state(), propose_plan(load_plan(self.file), self.file, self.dir, rerun), update)

    def run(self, *arguments, **keys):
        self.declare(*arguments, **keys)
        reconcile(self.state())

    def slot(self, job):
        stage, number = self.requests[job].command[-2:]
        return self.state().own_slot(stage, int(number))

    def start(self, job, set_up=0.0):
        """`set_up=None` is a job that never gets past its set-up lines."""
        request, now = self.requests[job], clock.now()
        deadline = now + request.walltime
        self.jobs[job] = replace(self.jobs[job], state="running", started=now, deadline=deadline)
        request.log.touch()
        if set_up is not None:
            clock.sleep(set_up)
            hosts = [f"n{index}" for index in range(request.nodes)]
            self.slot(job).set_outcome("started", job=job, time=clock.now(), deadline=deadline, hosts=hosts)
            reconcile(self.state(), own=self.slot(job))

    def leave(self, job, kind="budget"):
        state, slot = self.state(), self.slot(job)
        state.record(state.plans.stages[slot.stage], JobLeft(kind=kind, reason="It left.", slot=slot.number))
        reconcile(state, own=slot)
        self.end(job)

    def end(self, job):
        self.jobs[job] = replace(self.jobs[job], state="ended", ended=clock.now(), deadline=None)

    def queue(self):
        """The stage and the hours of each job that has not ended."""
        live = [self.requests[job] for job, info in self.jobs.items() if info.state != "ended"]
        return [(request.command[-2], round(request.walltime / HOUR, 1)) for request in live]

    def report(self):
        return current_status(self.state())

    def spent(self):
        return self.report()["node_hours"]["spent"]


@pytest.fixture
def site(tmp_path, monkeypatch, fake_clock):
    return Site(tmp_path, monkeypatch)


def test_jobs_queued_ahead_fit_and_a_lowered_budget_withdraws_them(site):
    stages = {"a": {"nodes": 3, "spares": 1, "ahead": 5}}
    site.run(100, stages)
    assert site.queue() == [("a", 10), ("a", 10), ("a", 5)]
    site.run(60, stages)
    assert site.queue() == [("a", 10), ("a", 5)]
    assert site.jobs["1"].state == "queued"  # it has kept its place


def test_only_an_update_lifts_a_spent_budget_and_it_is_told_once(site):
    stages = {"a": {}, "b": {}}
    site.run(10, stages)
    assert site.queue() == [("a", 5), ("b", 5)]
    site.start("1")
    site.start("2")
    clock.sleep(4.9 * HOUR)
    site.leave("1")
    site.leave("2")
    site.run(10, stages, update=False)
    report = site.report()
    assert (report["state"], site.queue(), site.told) == ("stopped", [], ["budget"])
    assert [each["stage"] for each in report["attention"]] == ["a", "b"]
    for other in (30, "off"):
        with pytest.raises(PlanChanged, match=r"budget\.node_hours: 10 -> "):
            site.run(other, stages, update=False)
    site.run(30, stages)
    assert (site.queue(), site.report()["attention"]) == ([("a", 10), ("b", 10)], [])
    assert {version.generation for version in site.state().plans.stages.values()} == {1}


def test_a_standby_continues_the_chain_when_the_last_job_is_killed(site):
    site.run(8, {"a": {}})
    site.start("1")
    assert site.requests["2"].walltime == 120
    clock.sleep(HOUR)
    site.end("1")
    slot = site.slot("2")
    assert BudgetLimit(site.state(), slot).reason_not_to_train().kind == "budget"
    site.start("2", set_up=None)
    slot.set_outcome("started", job="2", time=clock.now())
    site.leave("2")
    assert site.queue() == [("a", 7)]


def test_a_cut_successor_grows_when_its_predecessor_leaves_early(site):
    site.run(12.02, {"a": {}})
    site.start("1")
    assert site.queue() == [("a", 10), ("a", 2)]
    clock.sleep(HOUR)
    site.leave("1", "short")
    assert site.queue() == [("a", 10)]


def test_a_new_stage_displaces_a_successor_and_otherwise_waits_without_an_alarm(site):
    site.run(15, {"a": {}})
    site.start("1")
    site.run(15, {"a": {}, "b": {"walltime": "1h"}})
    reconcile(site.state())
    assert site.queue() == [("a", 10), ("b", 1), ("a", 4)]
    site.run(15, {"a": {}, "b": {"walltime": "1h"}, "c": {}})
    site.run(15, {"a": {}, "b": {"walltime": "1h"}, "c": {}, "d": {}})
    clock.sleep(HOUR)
    report = site.report()
    assert (report["attention"], report["stages"]["d"]["state"], site.told) == ([], "waiting", [])
    assert "budget" in report["stages"]["d"]["reason"]
    site.leave("1", "short")
    assert "d" in dict(site.queue())


def test_processes_that_submit_at_once_do_not_pass_the_budget_together(site, monkeypatch):
    site.declare(10, {"a": {}, "b": {}})
    together, waited = threading.Barrier(2, timeout=60), set()

    def take_all(keeper, stage, charges=None):
        if stage.name in waited:
            return next_job(keeper, stage, charges)
        waited.add(stage.name)
        together.wait()
        return budget.Grant(1, 9 * HOUR)

    next_job = budget.BudgetKeeper.next_job
    monkeypatch.setattr(budget.BudgetKeeper, "next_job", take_all)
    threads = [threading.Thread(target=reconcile, args=(site.state(), [name])) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 0 < sum(hours for _, hours in site.queue()) <= 10


def test_set_up_lines_earlier_generations_and_removed_stages_count(site):
    site.run(None, {"a": {"nodes": 2}, "b": {"nodes": 3}})
    site.start("2", set_up=None)
    site.start("1", set_up=HOUR)
    clock.sleep(HOUR)
    site.end("1")
    site.end("2")
    site.run(1000, {"a": {"nodes": 2}}, rerun=["a"])
    report = site.report()
    assert set(site.slot("1").ending) == {"ending", "exit_code", "reason"}  # the first release takes no more
    assert report["node_hours"] == {"spent": 10, "budget": 1000}
    assert report["stages"]["a"]["node_hours"] == {"spent": 4, "budget": None}


def test_a_scheduler_that_forgets_makes_the_count_high_but_not_for_a_job_that_never_ran(site):
    site.forgets = True
    site.run(1000, {"killed": {}, "unready": {}, "cancelled": {}, "left": {}})
    site.start("2", set_up=None)
    site.start("1")
    site.start("4")
    clock.sleep(HOUR)
    site.leave("4", "short")
    for job in "123":
        site.end(job)
    clock.sleep(HOUR)
    reconcile(site.state())
    clock.sleep(HOUR)
    spent = {name: stage["node_hours"]["spent"] for name, stage in site.report()["stages"].items()}
    assert spent == pytest.approx({"killed": 2, "unready": 2, "cancelled": 0, "left": 1 + 1 / 60})


def test_a_job_whose_records_are_purged_counts_in_full(site):
    site.forgets = True
    site.run(1000, {"a": {}})
    site.start("1")
    clock.sleep(HOUR)
    site.leave("1", "short")
    clock.sleep(30 * 24 * HOUR)
    shutil.rmtree(site.slot("1").folder)
    assert site.spent() == 10


def test_a_stage_that_only_a_lost_plan_named_still_counts(site):
    site.run(None, {"gone": {"nodes": 3}})
    site.start("1")
    clock.sleep(HOUR)
    site.leave("1", "short")
    shutil.rmtree(site.dir / "plans" / "000001")
    site.run(1000, {"a": {}})
    assert site.spent() == 3


def test_a_job_that_the_scheduler_ran_again_counts_from_its_first_start(site):
    site.run(1000, {"a": {}})
    site.start("1")
    clock.sleep(30 * HOUR)
    site.start("1", set_up=None)
    site.leave("1", "signalled")
    assert site.spent() == 10


def test_pbs_may_not_grow_a_job_past_the_nodes_that_it_reserved(site):
    site.run(1000, {"a": {"nodes": 4}}, site="pbs")
    site.start("1")
    state = site.state()
    state.record(state.plans.stages["a"], HostIncident(host="n9", verdict="exclude", reason="It is bad."))
    reconcile(state)
    assert [request.max_nodes for request in site.requests.values()] == [4, 4, 5]
    assert site.jobs["2"].state == "ended"


def test_many_excluded_hosts_do_not_use_up_a_small_stages_budget(site):
    site.declare(1000, {"a": {"walltime": "2h", "budget": {"node_hours": 5}}}, site="pbs")
    state = site.state()
    for number in range(60):
        state.record(
            state.plans.stages["a"], HostIncident(host=f"n{number}", verdict="exclude", reason="Bad.")
        )
    reconcile(state)
    assert (site.requests["1"].walltime, site.requests["1"].max_nodes) == (7200, 2)


def test_a_lengthened_time_limit_ends_at_the_budget_and_takes_the_successors_share(site):
    site.run(15, {"a": {}})
    site.start("1")
    site.jobs["1"] = replace(site.jobs["1"], deadline=clock.now() + 48 * HOUR)
    state = site.state()
    limit = BudgetLimit(state, site.slot("1"))
    limit.update(ask_scheduler(state))
    assert limit.limit().deadline == pytest.approx(clock.now() + 15 * HOUR, abs=2)
    reconcile(state)
    assert site.queue() == [("a", 10)]


def test_jobs_that_the_budget_cut_use_up_no_retry_limit(site):
    stages = {"a": {"limits": {"jobs": 1, "walltimes": 1}}}
    site.run(5, stages)
    site.start("1")
    clock.sleep(4.96 * HOUR)
    site.end("1")
    site.jobs["1"] = replace(site.jobs["1"], ending="walltime")
    reconcile(site.state())
    assert (site.report()["stages"]["a"]["state"], site.told) == ("stopped", ["budget"])


def test_status_tells_how_long_a_job_has_waited_and_when_it_may_start(site):
    site.run(None, {"a": {}})
    clock.sleep(HOUR)
    site.start("1")
    site.jobs["2"] = replace(site.jobs["2"], expected_start=clock.now() + 11 * HOUR)
    clock.sleep(60)
    jobs = site.report()["stages"]["a"]["job_times"].values()
    assert [(job["queued_s"], job["expected_start"]) for job in jobs] == [
        (HOUR, None),
        (60, site.jobs["2"].expected_start),
    ]

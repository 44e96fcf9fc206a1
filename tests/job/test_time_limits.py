"""A scheduler that changes its mind, on a fake clock."""

import random
import threading
import types

import pytest

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.job import allocation_watcher
from campaign.job.allocation_watcher import AllocationWatcher
from campaign.job.exit_conditions import ExitConditions
from campaign.job.late_interruption import interruption_in_hindsight
from campaign.journal.commands import OperatorCommands
from campaign.journal.events import JobLeft
from campaign.policy.job_exit import JobExit
from campaign.policy.retry_limits import no_progress_job, retry_limit_reached
from campaign.policy.time_limit import TimeLimit, limit_at_start
from campaign.spec.stage import Stage
from campaign.supervisor.attempt import Interruption, Outcome
from campaign_providers.jobs import Allocation, JobInfo
from campaign_providers.pbs import replies as pbs

HOUR = 3600
STAGE = Stage(name="a", walltime=12 * HOUR)


class Job:
    """A job of `STAGE`, and its scheduler. Times are seconds since its start."""

    def __init__(self, clock, given=12 * HOUR):
        self.clock, self.began = clock, clock.now()
        self.questions = self.agent_signals = 0
        self.signalled = threading.Event()
        self.say(deadline=given)
        allocation = Allocation("7", ("n1",), self.began + given)
        self.watcher = AllocationWatcher(
            self, allocation, self.began, STAGE.walltime, lambda: self.agent_signals + self.signalled.is_set()
        )
        self.conditions = ExitConditions(self.watcher, self.signalled)

    def say(self, state="running", deadline=None, **fields):
        self.info = JobInfo("7", state, deadline=deadline and self.began + deadline, **fields)

    def status(self, ids):
        self.questions += 1
        return {"7": self.info}

    def check(self):
        return self.conditions.check(STAGE, OperatorCommands())

    def run_until(self, seconds=None, urgent=False):
        """To that time, or else to the first interruption. Returns the time."""
        while self.clock.now() - self.began != seconds:
            if seconds is None and (found := self.check()) and (found.urgent or not urgent):
                break
            self.check()
            self.clock.sleep(1)
        return self.clock.now() - self.began

    def hindsight(self, code, known=None, told=12 * HOUR, step=5):
        outcome = Outcome(code, Diagnosis("none", Cause.NONE, ""), known and Interruption(known, ""))
        outcome.progress.step = step
        run = types.SimpleNamespace(stage=STAGE, state=types.SimpleNamespace(commands=OperatorCommands()))
        warned = bool(self.agent_signals)
        found = interruption_in_hindsight(run, outcome, self.conditions, self.began + told, warned)
        return found and found.kind


@pytest.fixture
def job(fake_clock, monkeypatch):
    monkeypatch.setattr(allocation_watcher, "start_thread", lambda name, work: work())
    return Job(fake_clock)


def test_the_scheduler_is_asked_once_a_minute_and_its_silence_moves_nothing(job):
    job.say("unknown")
    job.run_until(HOUR)
    assert 60 <= job.questions <= 70
    assert job.conditions.deadline == job.began + 12 * HOUR


@pytest.mark.parametrize(("limit", "grace"), [(HOUR, 360), (13 * HOUR, 600)])
def test_a_changed_limit_moves_the_deadline_and_the_grace(job, limit, grace):
    job.run_until(100)
    job.say(deadline=limit)
    job.run_until(200)
    job.clock.sleep(limit - 1000)
    assert job.run_until() == limit - grace + 1
    assert (job.check().kind, "instead of 12h" in job.check().reason) == ("walltime", True)
    assert job.run_until(urgent=True) == limit - 29
    assert job.watcher.with_time_given(JobExit("walltime", "")).seconds == limit


def test_a_limit_that_is_lengthened_at_the_last_moment_is_seen_in_time(job):
    job.clock.sleep(12 * HOUR - 630)
    job.run_until(12 * HOUR - 610)
    job.say(deadline=13 * HOUR)
    assert job.run_until() == 13 * HOUR - 599


def test_a_limit_that_is_cut_to_nothing_leaves_time_to_try_a_save(job):
    job.run_until(HOUR)
    job.say(deadline=HOUR)
    asked = job.run_until()
    assert asked <= HOUR + 60
    assert job.run_until(urgent=True) == asked + 21


def test_a_kill_for_a_limit_that_went_unseen_is_named_so(job):
    job.run_until(HOUR)
    job.say("ended", ending="walltime")
    job.signalled.set()
    assert (job.check().kind, job.conditions.is_being_killed) == ("walltime", True)
    assert job.watcher.with_time_given(JobExit("walltime", "")).seconds == HOUR


@pytest.mark.parametrize("warned", ["agents", "job"])
def test_a_preemptions_grace_time_is_seen_at_once_and_used(job, warned):
    job.run_until(HOUR)
    job.say(deadline=HOUR + 120, preempted=True)
    if warned == "job":
        job.signalled.set()
    else:
        job.agent_signals += 1
    assert job.run_until() == HOUR
    assert (job.check().kind, job.conditions.is_being_killed) == ("preempted", False)
    assert job.run_until(urgent=True) == HOUR + 97


def test_a_pbs_job_that_the_scheduler_deletes_is_preempted_and_one_that_a_person_deletes_is_not(job):
    for by, kind in [("alice@login", "signalled"), ("Scheduler@server", "preempted")]:
        attributes = {"job_state": "R", "comment": f"Job run at 9:00 on (n1) and terminated by {by}"}
        job.info = pbs.job_info("7", attributes)
        job.signalled.set()
        assert (job.hindsight(143, "signalled"), job.conditions.is_being_killed) == (kind, True)


def test_the_earliest_of_several_limits_holds(job):
    limit = TimeLimit(job.began + 1000, reason="Mine.", walltime=1000)
    job.conditions = ExitConditions(job.watcher, job.signalled, budget_limit=lambda: limit)
    assert (job.conditions.deadline, job.run_until(), job.check().reason) == (job.began + 1000, 901, "Mine.")


def test_a_job_keeps_to_what_it_asked_for_unless_it_was_given_another_length():
    assert limit_at_start(0, 20, 59) == limit_at_start(0, 20, None) == TimeLimit(20)
    assert limit_at_start(0, HOUR, HOUR - 200) == TimeLimit(HOUR - 200)
    for given in (600, 2 * HOUR):
        limit = limit_at_start(0, HOUR, given)
        assert (limit.deadline, limit.walltime) == (given, given)


@pytest.mark.parametrize("code", [0, 1, 75, 143])
def test_however_the_ranks_end_on_a_warning_it_is_a_preemption(job, code):
    job.say(deadline=100, preempted=True)
    job.agent_signals += 1
    assert job.hindsight(code) == "preempted"


def test_a_plain_crash_does_not_wait_for_the_scheduler(job):
    assert (job.hindsight(1), job.questions) == (None, 0)
    assert (job.hindsight(143), job.questions) == (None, 1)


def test_a_trainer_that_leaves_for_the_old_deadline_is_neither_done_nor_the_jobs_end(job):
    job.say(deadline=24 * HOUR)
    assert job.hindsight(0) is None
    job.clock.sleep(12 * HOUR - 100)
    assert [job.hindsight(0), job.hindsight(75, "walltime")] == ["extended", "extended"]
    assert [job.hindsight(1, "walltime"), job.hindsight(0, step=None)] == [None, None]
    job.clock.sleep(HOUR)
    assert job.hindsight(0) is None


def left(kind, seconds=None):
    return no_progress_job(JobLeft(kind=kind, reason="", seconds=seconds), JobInfo("7", "ended"), "why")


def test_jobs_that_were_cut_short_cost_no_retry_and_have_limits_of_their_own():
    def verdict(*jobs):
        return retry_limit_reached(jobs, STAGE)

    brief = [left("preempted", 60), left("walltime", HOUR)] * 5
    assert verdict(*brief[:9], left("signalled"), left("signalled")) is None
    assert "preempted or shortened 10 jobs" in verdict(*brief)
    assert verdict(*[left("walltime", 6 * HOUR)] * 3) is None
    assert "of running brought no new checkpoint" in verdict(*[left("walltime", 6 * HOUR)] * 4)
    assert "cannot save within one walltime" in verdict(left("walltime"), left("walltime", 13 * HOUR))


def test_the_scheduler_tells_of_a_job_that_was_killed_before_it_could():
    job = no_progress_job(None, JobInfo("7", "ended", ending="preempted", started=100, ended=160), "why")
    assert (job.preempted, job.seconds) == (True, 60)


def test_no_chain_without_progress_goes_on_for_long():
    chance = random.Random(0)
    for _ in range(200):
        jobs = []
        while retry_limit_reached(jobs, STAGE) is None:
            jobs.append(left(chance.choice(["preempted", "walltime"]), chance.random() ** 3 * STAGE.walltime))
        assert len(jobs) <= 11
        assert sum(job.seconds for job in jobs) < 3 * STAGE.walltime

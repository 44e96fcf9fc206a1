"""What needs a person is listed and told once; what mends itself is not. The queue is in memory."""

import json
import os
import threading
from dataclasses import replace

import pytest

from campaign.base import clock
from campaign.chain import control, job_status, notify
from campaign.chain.last_round import last_round
from campaign.chain.reconcile import reconcile
from campaign.journal.events import AttemptStarted, JobLeft, StageFailure
from campaign.journal.progress_file import ProgressReport, write_progress
from campaign.journal.state import State
from campaign.report.status import ask_and_report, describe
from campaign_providers.commands import Reply
from campaign_providers.jobs import Deferred, JobInfo, QueueFull, Refused
from campaign_providers.pbs import replies
from campaign_providers.slurm import reasons
from tests.support.plans import freeze

HOUR = 3600


class World:
    """Plays the scheduler, the hooks, and the part of a job that deals with the queue."""

    def __init__(self, project, monkeypatch):
        self.project, self.jobs, self.told = project, {}, []
        self.room, self.error, self.hook_error = 99, None, None
        monkeypatch.setattr(job_status, "scheduler_client", lambda *_: self)
        monkeypatch.setattr(notify, "_run_command", self.hook)
        monkeypatch.setattr(os, "fsync", lambda _: None)

    def declare(self, names, update=False, site="local", **keys):
        stage = {"command": "true", **keys, "notify": {"command": "true", **keys.get("notify", {})}}
        self.state = freeze(self.project, dict.fromkeys(names, stage), update, site=site)

    def hook(self, run, version, message):
        if self.hook_error:
            raise self.hook_error
        self.told.append((message["event"], message["stage"]))

    def heard(self):
        for thread in threading.enumerate():
            if thread.name == "notification":
                thread.join()
        return self.told

    def live(self):
        return [job for job in self.jobs.values() if job.state != "ended"]

    def submit(self, request):
        if self.error or len(self.live()) >= self.room:
            raise self.error or QueueFull("would exceed the per-user limit")
        id = str(len(self.jobs) + 1)
        self.jobs[id] = JobInfo(id, "queued", request.name)
        return id

    def status(self, ids):
        return {id: self.jobs[id] for id in ids}

    def cancel(self, id, name):
        self.change(id, state="ended")

    def change(self, id, **fields):
        self.jobs[id] = replace(self.jobs[id], **fields)

    def slot(self, id):
        return next(s for name in self.state.plans.stages for s in self.state.slots(name) if s.job == id)

    def start(self, id):
        self.change(id, state="running")
        self.slot(id).set_outcome("started", job=id, order=self.state.commands.last, time=clock.now())
        self.round(id)

    def round(self, id):
        reconcile(self.state, own=self.slot(id), patient=True)

    def leave(self, id):
        slot = self.slot(id)
        self.state.record(
            self.state.plans.stages[slot.stage], JobLeft(kind="yielded", reason="", slot=slot.number)
        )
        last_round(self.state, slot)
        self.change(id, state="ended")

    def step(self, id, **fields):
        slot, now = self.slot(id), clock.now()
        version = self.state.plans.stages[slot.stage]
        if not self.state.history.attempts(version):
            hosts = {"hosts": ("n",), "spares": (), "without_heartbeat": 0}
            started = AttemptStarted(attempt=1, revision=1, resumed_from=None, slot=slot.number, **hosts)
            self.state.record(version, started)
        report = ProgressReport(**{"attempt": 1, "time": now, "step": 5, "stepped_at": now, **fields})
        write_progress(self.state.run.progress_file(slot.stage), report)

    def repair(self):
        return reconcile(State(self.state.run), repair=True)

    def look(self):
        """As `status` does."""
        state = State(self.state.run)
        self.report = describe(state, ask_and_report(state))
        self.heard()
        return {each["stage"]: each["reason"] for each in self.report["attention"]}


@pytest.fixture
def world(project, monkeypatch, fake_clock):
    world = World(project, monkeypatch)
    yield world
    world.heard()


def begin(world, names="a", **keys):
    world.declare(names, **keys)
    reconcile(world.state)
    world.start("1")


def test_a_stage_with_no_job_beside_one_that_runs_is_told_once_for_each_episode(world):
    begin(world, "ab")
    for episode in (1, 2):
        assert world.look() == {}
        world.change(world.state.slots("b")[-1].job, state="ended")
        assert "--repair" in world.look()["b"]
        assert (list(world.look()), world.report["state"]) == (["b"], "running")
        assert world.heard() == [("stalled", "b")] * episode
        world.repair()


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"stuck": True, "held": True}, "Release it"),
        ({"blocked": True}, "allocation"),
        ({"stuck": True}, "can never start"),
        ({"stuck": True, "blocked": True}, "can never start"),
    ],
)
def test_a_successor_that_cannot_start_is_one_episode_however_many_see_it(world, fields, advice):
    begin(world)
    world.change("2", reason="Why", **fields)
    world.round("1")
    assert world.heard() == [("stalled", "a")]
    assert advice in world.look()["a"]
    world.change("1", state="ended")
    assert "(Why)" in world.look()["a"]
    assert (world.report["state"], len(world.heard())) == ("stalled", 1)


def test_a_replacement_that_cannot_start_either_is_the_same_episode(world):
    world.declare("a")
    reconcile(world.state)
    for id in "12":
        world.change(id, stuck=True)
        assert world.look()
        world.repair()
        assert world.look() == {}
    assert world.heard() == [("stalled", "a")]


def test_a_job_that_a_limit_blocks_is_replaced_once_and_then_waits_for_the_limit_to_go(world):
    world.declare("a")
    reconcile(world.state)
    for _ in range(5):
        world.change(world.live()[0].id, stuck=True, blocked=True)
        world.repair()
    assert (list(world.jobs), list(world.look())) == (["1", "2"], ["a"])
    world.change("2", stuck=False, blocked=False)
    assert (world.look(), world.report["state"]) == ({}, "running")


def test_nothing_is_amiss_before_the_first_job_between_jobs_or_after_a_stop(world, fake_clock):
    world.declare("ab")
    assert world.look() == {}
    reconcile(world.state)
    fake_clock.sleep(30 * 24 * HOUR)
    assert world.look() == {}
    world.start("1")
    world.change("3", state="ended")  # its successor, which it will replace
    assert world.look() == {}
    world.state.record(world.state.plans.stages["a"], JobLeft(kind="yielded", reason="", slot=1))
    assert world.look() == {}
    world.leave("1")
    control.stop(world.state, ["b"], now=True)
    assert (world.look(), world.heard()) == ({}, [])


def test_a_silent_scheduler_neither_raises_an_alarm_nor_ends_one(world):
    begin(world)
    held = {"state": "queued", "stuck": True, "held": True}
    for fields, count in ((held, 1), ({"state": "unknown", "stuck": False, "held": False}, 0), (held, 1)):
        world.change("2", **fields)
        assert len(world.look()) == count
    assert len(world.heard()) == 1


def test_a_scheduler_that_stays_silent_for_a_day_needs_a_person(world, fake_clock):
    world.declare("a")
    reconcile(world.state)
    for state in ("unknown", "unknown", "queued", "unknown", "unknown"):
        world.change("1", state=state)
        fake_clock.sleep(23 * HOUR)
        assert world.repair().alarms == {}
    fake_clock.sleep(HOUR)
    assert "has not said" in world.look()["a"]


def test_an_input_that_does_not_arrive_is_a_lack_of_progress(world, fake_clock):
    source = "globus://11111111-2222-3333-4444-555555555555/data"
    world.declare("a", inputs={"data": source}, notify={"stalled_after": "2h"})
    assert world.look() == {}
    fake_clock.sleep(3 * HOUR)
    assert "its input" in world.look()["a"]


@pytest.mark.parametrize(("error", "tries"), [(Refused("no"), 6), (QueueFull("no"), 1)])
def test_a_leaving_job_tries_on_for_a_minute_unless_it_fills_the_queue_itself(world, error, tries):
    begin(world)
    world.error = error
    world.start("2")
    before = len(world.state.slots("a"))
    world.change("1", state="ended")
    world.leave("2")
    assert (len(world.state.slots("a")) - before, world.heard()) == (tries, [("stalled", "a")])


def test_successors_that_keep_vanishing_need_a_person(world):
    begin(world)
    for id in "234":
        assert world.look() == {}
        world.change(id, state="ended")
        world.round("1")
    assert "last 3 successors" in world.look()["a"]


@pytest.mark.parametrize(("on", "event"), [(["failed"], "failed"), (["stalled"], "stalled")])
def test_a_stage_that_fails_beside_another_is_listed_and_told_of_once(world, on, event):
    begin(world, "ab", notify={"on": on})
    notify.announce(world.state, world.state.plans.stages["b"], StageFailure(reason="It broke."))
    assert "It broke." in world.look()["b"]
    assert world.heard() == [(event, "b")]
    control.stop(world.state, ["b"], now=True)
    assert world.look() == {}


def test_a_hook_that_missed_a_failure_hears_of_it_from_another_host(world, monkeypatch):
    begin(world)
    world.hook_error = OSError("no network")
    notify.announce(world.state, world.state.plans.stages["a"], StageFailure(reason="It broke."))
    assert world.heard() == []
    world.hook_error = None
    assert (list(world.look()), world.heard()) == (["a"], [])
    monkeypatch.setattr(notify.socket, "gethostname", lambda: "login")
    for _ in range(2):
        assert "It broke." in world.look()["a"]
    assert world.heard() == [("stalled", "a")]


def test_two_jobs_that_leave_a_full_queue_together_do_not_count_on_each_other(world):
    world.room = 2
    begin(world, "ab")
    world.start("2")
    for name, version in world.state.plans.stages.items():
        world.state.record(version, JobLeft(kind="walltime", reason=name, slot=1))
    for id in "12":
        last_round(world.state, world.slot(id))
    assert sorted(world.heard()) == [("stalled", "a"), ("stalled", "b")]


def test_a_stopped_stage_that_still_saves_hides_no_stall_of_another(world, fake_clock):
    begin(world, "ab")
    world.start("2")
    control.stop(world.state, ["a"], False)
    for slot in world.state.slots("b"):
        world.change(slot.job, state="ended")
    clock.sleep(60)
    assert list(world.look()) == ["b"]


def test_where_nodes_are_refused_a_timer_keeps_the_chain_going_in_silence(world, fake_clock):
    world.declare("a")
    for _ in range(3):
        clock.sleep(900)
        world.repair()
    world.error = Refused("Access/permission denied")
    world.start("1")
    for seconds in (11, 21, 41):
        clock.sleep(seconds)
        world.round("1")
    assert world.look() == {}
    world.repair()
    assert "permission denied" in world.look()["a"]


def test_an_attached_driver_fails_a_stage_whose_request_was_never_accepted(world):
    world.declare("a")
    world.error = Refused("Invalid account")
    reconcile(world.state, patient=True)
    assert world.state.status("a").state == "failed"


def test_a_job_that_pbs_keeps_failing_to_start_is_replaced_each_time(world):
    held = {"job_state": "H", "Hold_Types": "s", "comment": "job held, too many failed attempts to run"}
    info = replies.job_info("1", held)
    world.declare("a")
    reconcile(world.state)
    for id in "12":
        world.change(id, stuck=info.stuck, blocked=info.blocked, held=info.held, reason=info.reason)
        world.repair()
    assert [job.id for job in world.live()] == ["3"]


def test_each_waiting_job_is_revised_by_one_running_job(world):
    revised = []
    world.exclude = lambda id, request: revised.append(id)
    world.declare("abcde", site="pbs")
    reconcile(world.state)
    for id in "123":
        world.start(id)
    revised.clear()
    for id in "123":
        world.round(id)
    assert sorted(revised) == list("45678")


def test_a_first_request_that_is_refused_fails_at_once(world):
    world.declare("a")
    world.error = Refused("Unknown queue")
    reconcile(world.state)
    assert world.state.status("a") == ("failed", "The scheduler refused its job: Unknown queue")


@pytest.mark.parametrize("caller", [{"repair": True}, {"patient": True}, {}])
def test_a_refusal_of_what_was_once_accepted_fails_nothing(world, fake_clock, caller):
    world.declare("a")
    reconcile(world.state)
    world.change("1", state="ended")
    world.error = Refused("negative balance")
    for _ in range(5):
        fake_clock.sleep(900)
        reconcile(world.state, **caller)
    assert "negative balance" in world.look()["a"]
    world.error = None
    fake_clock.sleep(900)
    reconcile(world.state, **caller)
    assert (world.look(), len(world.live()), world.heard()) == ({}, 1, [("stalled", "a")])


def test_a_fast_timer_backs_off_from_a_refusal_that_lasts(world, fake_clock):
    world.declare("a")
    world.error = Refused("negative balance")
    for _ in range(120):
        fake_clock.sleep(60)
        world.repair()
    assert 15 < len(world.state.slots("a")) < 40
    assert world.state.status("a").state == "ready"


@pytest.mark.parametrize(("error", "seconds"), [(Refused("no"), 60), (Deferred("no"), HOUR)])
def test_a_successor_that_is_refused_for_long_needs_a_person(world, fake_clock, error, seconds):
    world.declare("a")
    reconcile(world.state)
    world.error = error
    world.start("1")
    fake_clock.sleep(seconds - 1)
    world.round("1")
    assert world.look() == {}
    fake_clock.sleep(1)
    assert "no successor could be queued" in world.look()["a"]


@pytest.mark.parametrize(
    ("limit", "is_full"), [("QOSMaxSubmitJobPerUserLimit", True), ("AssocGrpCPUMinutesLimit", False)]
)
def test_a_spent_allocation_is_not_taken_for_a_full_queue(limit, is_full):
    words = f"sbatch: error: {limit}\nJob violates accounting/QOS policy (job submit limit, user's size)"
    error = reasons.failure(Reply("sbatch", 1, "", words))
    assert (error.kind, isinstance(error, QueueFull)) == ("deferred", is_full)


def test_siblings_take_turns_in_a_queue_for_one_job_and_a_timer_keeps_that_quiet(world, fake_clock):
    world.room, ran = 1, []
    world.declare("abc")
    for _ in range(3):
        fake_clock.sleep(900)
        world.repair()
    for _ in range(7):
        (job,) = world.live()
        ran.append(world.slot(job.id).stage)
        world.start(job.id)
        assert world.look() == {}
        fake_clock.sleep(450)
        world.leave(job.id)
        assert world.look() == {}
        fake_clock.sleep(450)
        world.repair()
    assert ("".join(ran), world.heard()) == ("abcabca", [])
    world.start(job := world.live()[0].id)
    fake_clock.sleep(HOUR)  # the timer has died
    world.leave(job)
    assert sorted(world.heard()) == [("stalled", name) for name in "abc"]


def test_no_successor_takes_the_place_that_a_stage_with_no_job_waits_for(world, fake_clock):
    world.room, ran = 2, []
    world.declare("abc")
    reconcile(world.state)
    for _ in range(9):
        job = world.live()[0]
        ran.append(world.slot(job.id).stage)
        fake_clock.sleep(1)  # too soon for a stage that is backing off
        world.start(job.id)
        world.leave(job.id)
    assert ("".join(ran), world.heard()) == ("abcabcabc", [])


def test_jobs_queued_ahead_leave_room_for_a_sibling(world):
    world.room = 3
    world.declare("ab", ahead=3)
    reconcile(world.state)
    assert [world.slot(job.id).stage for job in world.live()] == ["a", "b", "a"]


def test_by_default_only_a_running_stage_that_took_steps_can_lack_progress(world, fake_clock):
    begin(world)
    world.step("1", step=None)
    fake_clock.sleep(100 * HOUR)
    assert world.look() == {}
    world.step("1")
    fake_clock.sleep(6 * HOUR)
    assert world.look() == {}
    world.step("1", stepped_at=clock.now() - 7 * HOUR, phase="evaluation")
    assert world.look() == {}
    world.step("1", stepped_at=clock.now() - 7 * HOUR)
    assert "no progress for more than 6h" in world.look()["a"]
    world.step("1")
    assert world.look() == {}


def test_a_limit_that_is_set_counts_the_queue_too(world, fake_clock):
    world.declare("a", notify={"stalled_after": "2h"})
    reconcile(world.state)
    fake_clock.sleep(2 * HOUR + 1)
    assert "does not start" in world.look()["a"]
    world.start("1")
    world.step("1")
    assert world.look() == {}


def stall(world):
    begin(world)
    world.change("2", stuck=True, held=True)


def test_of_many_who_see_it_at_once_one_tells(world):
    stall(world)
    lookers = [threading.Thread(target=ask_and_report, args=[State(world.state.run)]) for _ in range(8)]
    for act in (threading.Thread.start, threading.Thread.join):
        for looker in lookers:
            act(looker)
    assert world.heard() == [("stalled", "a")]


def test_a_hook_that_fails_is_tried_again_ever_more_rarely(world, fake_clock, caplog):
    stall(world)
    world.hook_error = RuntimeError("no network")
    for _ in range(5):
        world.look()
    assert caplog.text.count("no network") == 2
    world.hook_error = None
    fake_clock.sleep(60)
    for _ in range(2):
        world.look()
    assert world.heard() == [("stalled", "a")]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sender_that_is_killed_loses_nothing(world, monkeypatch):
    stall(world)
    if not (child := os.fork()):
        monkeypatch.setattr(notify, "_run_command", lambda *_: os._exit(7))
        try:
            world.look()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    world.look()
    assert world.heard() == [("stalled", "a")]


def test_one_who_cannot_record_it_sees_the_alarm_and_sends_nothing(world):
    stall(world)
    world.state.run.stalls.write_text("")  # even root cannot make a folder in a file
    assert (list(world.look()), world.heard()) == (["a"], [])


def test_looking_at_a_campaign_of_somebody_else_runs_no_hook(world, monkeypatch):
    stall(world)
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert (list(world.look()), world.heard()) == (["a"], [])


def test_a_job_that_may_not_chain_tells_as_it_leaves_and_status_does_not_repeat_it(project):
    told = project.root / "told"
    project.start(
        {
            "a": {"command": f"until [ -e {project.gate} ]; do sleep 0.05; done"},
            "b": {"command": "true", "after": "a"},
        },
        site={"name": "local", "chaining": False},
        notify={"command": f"cat >> {told}", "on": ["stalled"]},
    )
    project.gate.touch()
    project.wait(lambda: told.exists() and not project.live_jobs(), "the job to tell")
    assert [each["stage"] for each in project.json("status", code=1)["attention"]] == ["b"]
    assert "ATTENTION b: It has no job." in project.cli("status", code=1).stdout
    project.cli("report", "-o", project.root / "page.html")
    assert "<b>b</b> needs attention" in (project.root / "page.html").read_text()
    (message,) = map(json.loads, told.read_text().splitlines())
    assert (message["event"], message["stage"]) == ("stalled", "b")

"""How long a job waits: for its main thread, its storage, its deadline and a trainer that is to leave."""

import errno
import random
import threading

import pytest

from campaign.base import liveness, storage
from campaign.base.storage import LONGEST_OUTAGE_SECONDS, OutageWaiter, StorageUnavailable
from campaign.job import stuck_watcher
from campaign.job.exit_conditions import ExitConditions
from campaign.job.outages import OutageLimit
from campaign.journal.commands import OperatorCommands
from campaign.policy.grace import CommandActivity, GracePeriod, grace_seconds
from campaign.spec.stage import Stage
from tests.support.waiting import wait_for


def test_a_stuck_main_thread_is_reported_once_and_then_given_up(caplog):
    told, given_up = [], []
    watcher = stuck_watcher.StuckWatcher(told.append, lambda: given_up.append(True))

    def look_for(minutes, busy=False):
        for _ in range(minutes * 60 // stuck_watcher.LOOK_SECONDS):
            if busy:
                liveness.tick()
            watcher.look()

    look_for(60, busy=True)
    look_for(9)
    assert (told, watcher.is_stuck) == ([], False)
    look_for(19)
    assert (told, watcher.is_stuck, given_up) == (["The job's supervisor has been stuck for 10m."], True, [])
    wait_for(lambda: "in look_for" in caplog.text, "the main thread's stack")
    look_for(3)
    assert given_up


class Outage:
    def __init__(self, clock, seconds, code=errno.EIO, has_successor=True):
        self.clock, self.seconds, self.code = clock, seconds, code
        self.told, self.signalled = [], threading.Event()
        self.limit = OutageLimit(self.signalled, lambda: has_successor, self.told.append)

    def read(self):
        if self.clock.seconds < self.seconds:
            raise OSError(self.code, "away")
        return "data"

    def wait(self):
        with storage.waiting_with(OutageWaiter(self.limit.keep_waiting)):
            return storage.retrying(self.read)()


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENOSPC])
def test_an_outage_of_ten_minutes_costs_ten_minutes(fake_clock, code):
    outage = Outage(fake_clock, 600, code)
    assert (outage.wait(), outage.told) == ("data", [])
    assert 600 <= fake_clock.seconds <= 600 + storage.LONGEST_PAUSE_SECONDS


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EACCES])
def test_an_answer_that_will_last_is_not_waited_for(fake_clock, code):
    with pytest.raises(OSError, match="away"):
        Outage(fake_clock, 600, code).wait()
    assert fake_clock.seconds == 0


def test_past_the_limit_the_user_is_told_and_the_job_hands_over(fake_clock):
    outage = Outage(fake_clock, 9999)
    with pytest.raises(StorageUnavailable, match="failed for 20m"):
        outage.wait()
    assert (len(outage.told), fake_clock.seconds // 10) == (1, LONGEST_OUTAGE_SECONDS // 10)


def test_a_job_without_a_successor_tells_the_user_and_waits_on(fake_clock):
    outage = Outage(fake_clock, 9999, has_successor=False)
    assert (outage.wait(), len(outage.told)) == ("data", 1)


def test_a_job_that_is_being_killed_does_not_wait_long(fake_clock):
    outage = Outage(fake_clock, 9999)
    outage.signalled.set()
    with pytest.raises(StorageUnavailable):
        outage.wait()
    assert fake_clock.seconds < 30


def test_optional_work_is_skipped_at_once_and_remembered(fake_clock):
    outage = Outage(fake_clock, 600)
    with storage.waiting_with(OutageWaiter(outage.limit.keep_waiting)):
        with storage.optional("read"):
            storage.retrying(outage.read)()
        assert (fake_clock.seconds, storage.error_since(0).errno, storage.error_since(1)) == (
            0,
            errno.EIO,
            None,
        )


def test_the_deadline_asks_first_and_then_insists(fake_clock):
    conditions, seen = ExitConditions(fake_clock.now() + 3600, threading.Event()), []
    for seconds in (3000, 300, 290):
        fake_clock.sleep(seconds)
        found = conditions.check(Stage(name="a", walltime=3600), OperatorCommands())
        seen.append(found and (found.kind, found.urgent))
    assert seen == [None, ("walltime", False), ("walltime", True)]


@pytest.mark.parametrize(
    ("activity", "flags", "ends_after"),
    [
        (lambda now: CommandActivity(), {}, 15),
        (lambda now: CommandActivity(step=now), {}, 360),
        (lambda now: CommandActivity(step=now), {"signalled": True}, 20),
        (lambda now: CommandActivity(step=now), {"for_walltime": True}, None),
        (lambda now: CommandActivity(commits=1, newest_checkpoint=5, step=6 + now), {}, 3),
        (lambda now: CommandActivity(step=5, saving=True, save_grew_at=min(now, 500)), {}, 529),
        (lambda now: CommandActivity(step=5, saving=True, save_grew_at=now), {}, 360 + 1800),
    ],
    ids=["no trainer", "deaf", "signalled", "walltime", "trains on", "save stalls", "save never ends"],
)
def test_when_a_grace_period_ends(activity, flags, ends_after):
    grace = GracePeriod(Stage(name="a", walltime=3600), now=0, commits=0)
    flags = {"signalled": False, "for_walltime": False, **flags}
    assert (
        next((now - 1 for now in range(3000) if grace.expired(now, activity(now), **flags)), None)
        == ends_after
    )


def test_a_grace_that_fits_is_given_in_full_before_the_deadline(fake_clock):
    chance = random.Random(0)
    for walltime in [100, *(chance.randint(20, 600) for _ in range(20))]:
        stage = Stage(name="a", walltime=walltime, grace=0.65 * walltime)
        conditions, seen = ExitConditions(fake_clock.now() + walltime, threading.Event()), []
        for _ in range(walltime):
            fake_clock.sleep(1)
            found = conditions.check(stage, OperatorCommands())
            seen.append(found and found.urgent)
        assert abs(seen.count(False) - stage.grace) <= 1
        assert (seen[0], seen[-1]) == (None, True)


@pytest.mark.slow
def test_a_grace_that_does_not_fit_is_refused_by_check_and_halved_by_run(project):
    project.write({"train": {"command": "true", "walltime": "100s", "grace": "90s"}})
    assert "train: a grace of 1m30s leaves less" in project.cli("check", "demo.yaml", code=2).stderr
    assert "halfway through each job" in project.cli("run", "demo.yaml").stdout
    assert grace_seconds(Stage(name="a", walltime=100, grace=90)) == 50


@pytest.mark.parametrize(("step", "ends_after"), [(lambda now: min(now, 3), 90), (lambda now: now, 20)])
def test_after_a_signal_the_grace_is_for_a_trainer_that_has_stopped_stepping(step, ends_after):
    grace = GracePeriod(Stage(name="a", grace=90), now=0, commits=0)
    ended = (now for now in range(200) if grace.expired(now, CommandActivity(step=step(now)), True, False))
    assert next(ended) == ends_after + 1

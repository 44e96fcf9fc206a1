"""Each file-system call of a job's life fails: once, and with all after it for ten minutes.

These tests take a seeded sample. `python -m benchmarks.every_call` takes them all.
"""

import random

import pytest

from tests.storage.failing_calls import MODES, ONCE, OUTAGE
from tests.storage.life import Life

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SAMPLE = 15


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    life = Life(tmp_path_factory.mktemp("undisturbed") / "life")
    calls = life.run()
    life.check()
    return calls


def test_the_life_makes_calls_of_every_kind_on_every_thread(calls):
    threads, names = (set(column) for column in zip(*(call for job in calls for call in job), strict=True))
    assert threads >= {"MainThread", "checkpoints", "reconcile", "lease"}
    assert names >= {
        "stat",
        "open",
        "read",
        "write",
        "scandir",
        "mkdir",
        "replace",
        "unlink",
        "rmdir",
        "fsync",
    }


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_failed_call_costs_nothing(tmp_path, calls, mode):
    everything = [(job, at) for job, made in enumerate(calls) for at in range(len(made))]
    for job, at in random.Random(mode).sample(everything, SAMPLE):
        life = Life(tmp_path / "life")
        life.run(job, at=at, mode=mode)
        life.check()


def test_an_outage_before_the_first_save_is_told_as_a_restart_and_not_as_unseen_saves(tmp_path):
    life = Life(tmp_path / "life")
    life.run(0, at=0, mode=OUTAGE, only_from="start_monitor.py")
    life.check()
    assert set(life.notes("told")) == {"resume", "rollback", "finished"}


@pytest.mark.parametrize("mode", [ONCE, OUTAGE])
def test_a_failed_call_of_the_supervisor_costs_nothing(tmp_path, mode):
    where = {"only_from": ("attempt_runner.py", "agent_pool.py")}
    (made,) = Life(tmp_path / "life", real_ranks=True).run(**where)
    for at in random.Random(mode).sample(range(len(made)), 2):
        life = Life(tmp_path / "life", real_ranks=True)
        life.run(at=at, mode=mode, **where)
        life.check()

import math

import pytest

from campaign.journal.history import AttemptRecord
from campaign.policy.interval import advised_interval
from campaign.spec.stage import Checkpoints, Stage

STAGE = Stage(name="train", nodes=2048, walltime=86400)
HOSTS = tuple(f"n{number}" for number in range(2048))


def attempts(*lengths, hosts=HOSTS, **fields):
    fields = {"scope": "hardware", "cause": "bad-host", "progressed": True} | fields
    return [
        AttemptRecord(
            number, 0, 0, 1, "1", hosts, 0, sum(lengths[:number]), ended=sum(lengths[: number + 1]), **fields
        )
        for number in range(len(lengths))
    ]


def test_it_starts_at_youngs_interval_for_the_prior():
    young = math.sqrt(2 * 5.4 * 3 * 365 * 86400 / 2048)
    assert advised_interval(STAGE, save_seconds=5.4) == pytest.approx(young, rel=0.01)


def test_a_setting_stands_and_a_job_saves_several_times():
    assert advised_interval(Stage(name="a", checkpoints=Checkpoints(every=0.5)), attempts(1, 1)) == 0.5
    assert advised_interval(Stage(name="a", walltime=600)) == 150
    assert advised_interval(STAGE, save_seconds=0) == 1


def test_recent_failures_count_more():
    calm, rough = [50_000] * 5, [5000] * 5
    assert advised_interval(STAGE, attempts(*calm, *rough)) < advised_interval(STAGE, attempts(*rough, *calm))


def test_a_streak_overrules_the_prior():
    small = Stage(name="a", nodes=2, walltime=86400)
    assert advised_interval(small, attempts(60, 60, 60, hosts=HOSTS[:2])) < advised_interval(small) / 50


@pytest.mark.parametrize(
    "fields",
    [
        {"scope": "software", "cause": "software"},
        {"scope": "scheduler", "cause": "walltime"},
        {"scope": "none", "cause": "none"},
        {"drilled": True},
    ],
)
def test_only_the_machines_failures_count(fields):
    assert advised_interval(STAGE, attempts(*[60] * 8, **fields)) >= advised_interval(STAGE)


def test_a_crash_that_repeats_at_one_step_counts_once():
    loop = attempts(*[1] * 8, cause="lone-rank", step=7, progressed=False)
    assert advised_interval(STAGE, loop) == advised_interval(STAGE, loop[:1]) < advised_interval(STAGE)


def test_healthy_running_lengthens_it():
    running = [AttemptRecord(1, 0, 0, 1, "1", HOSTS, 0, 0)]
    assert advised_interval(STAGE, running, now=80_000) > advised_interval(STAGE, running, now=10)

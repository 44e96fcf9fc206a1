import math

import pytest

from campaign.journal.history import AttemptRecord
from campaign.policy.interval import (
    COVERED_SHARE,
    SAVES_A_JOB,
    advised_interval,
    mirror_period,
)
from campaign.policy.mirror_interval import MIRROR_SECONDS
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


@pytest.mark.parametrize("capability", ["save-on-failure", "mirror"])
def test_saves_are_spaced_for_the_failures_that_are_missed(capability):
    stage = STAGE.model_copy(update={"spares": 2})
    longer = advised_interval(stage, (), 1, can=["save", capability]) / advised_interval(stage, (), 1)
    assert longer == pytest.approx((1 - COVERED_SHARE) ** -0.5, rel=0.04)


@pytest.mark.parametrize(
    ("changes", "save", "helps"),
    [
        ({"spares": 2}, 1, True),
        ({"min_nodes": 9}, 1, False),  # a smaller job cannot load it
        ({}, 1, False),  # the job ends with its first bad node
        ({"spares": 2}, 10, False),  # it gives up
        ({"spares": 2, "nodes": 10_000}, 5, False),  # its snapshots would be rarer than checkpoints
    ],
)
def test_a_mirror_counts_only_where_it_helps(changes, save, helps):
    stage = STAGE.model_copy(update=changes)
    assert (advised_interval(stage, (), save, can=["mirror"]) > advised_interval(stage, (), save)) == helps


@pytest.mark.parametrize(("stall", "period"), [(0, 60), (0.5, 60), (3, 300), (6, 600), (6.1, math.inf)])
def test_it_expects_the_period_that_the_mirror_takes(stall, period):
    assert mirror_period(STAGE, stall) == period
    assert mirror_period(Stage(name="a", checkpoints=Checkpoints(on_failure=True)), stall) == MIRROR_SECONDS


def test_the_campaigns_own_failure_saves_refine_the_share():
    def interval(**fields):
        return advised_interval(STAGE, attempts(*[40_000] * 40, **fields), can=["save-on-failure"])

    fell_back, saved = interval(failure_save_seconds=9), interval(failure_save_seconds=9, failure_save_step=7)
    assert fell_back < interval() / 3 < saved / 4
    assert fell_back == pytest.approx(advised_interval(STAGE, attempts(*[40_000] * 40)), rel=0.15)


def test_a_lost_head_and_the_jobs_end_still_need_periodic_saves():
    can, pair = ["save-on-failure"], Stage(name="a", nodes=2, walltime=86400)
    rough = attempts(3600, 3600, 3600, hosts=HOSTS[:2])
    assert 1 < advised_interval(pair, rough, can=can) / advised_interval(pair, rough) < 1.42
    assert advised_interval(STAGE.model_copy(update={"walltime": 7200}), can=can) == 7200 / SAVES_A_JOB

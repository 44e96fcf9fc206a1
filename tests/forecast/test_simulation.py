from dataclasses import replace

import pytest

from benchmarks import forecast_policies as measure
from campaign.forecast.abilities import KINDS, Abilities
from campaign.forecast.assumptions import DEAD_NODE, Assumptions
from campaign.forecast.detection import DetectionDelay
from campaign.forecast.simulation import Scenario, has_partners, simulate
from campaign.policy.mirror_interval import MIRROR_SECONDS
from campaign.policy.watchdog import MAX_TIMEOUT_SECONDS, SHORTEST_LEARNED, SPIN_SECONDS
from campaign.spec.stage import Checkpoints, Stage


def test_it_agrees_with_dalys_closed_form():
    assert measure.against_daly(3600, 120, 300, failures=8000) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("drift", ["steps up", "steps down"])
def test_auto_stays_close_to_an_oracle(drift):
    assert max(measure.against_oracle(measure.DRIFTS[drift], 2.47 * 3600, runs=2)) <= 1.25


def test_it_beats_a_slow_watchdog_with_blind_swaps():
    ours, blind = measure.against_blind_swaps(2048, runs=2)
    assert ours.goodput > blind.goodput


def test_without_failures_only_saves_and_starts_are_lost():
    stage = Stage(name="a", walltime=86400, checkpoints=Checkpoints(every=1000))
    given = replace(measure.PLAIN, node_mtbf=1e15, save=10, restart=100)
    tally = simulate(Scenario(stage, 50_500, given), seed=0, attempts=10, runs=1)
    assert (tally.kept, tally.saving, tally.restarting, tally.jobs) == (50_500, 510, 100, 1)


def test_hangs_take_the_watchdogs_time():
    detection = DetectionDelay(Stage(name="a"), Assumptions(save=5))
    delays = [detection.delay(symptom, 1000) for symptom in ("stall", "spin", "loop")]
    assert delays == [SHORTEST_LEARNED, SPIN_SECONDS, MAX_TIMEOUT_SECONDS]
    assert detection.delay("spin", 1000, in_save=True) == detection.delay("stall", 0) == MAX_TIMEOUT_SECONDS


def test_retry_limits_stop_a_stage_that_cannot_save_within_a_walltime():
    tally = simulate(Scenario(Stage(name="a", walltime=100), 1000, Assumptions()), 0, attempts=10, runs=1)
    assert (tally.goodput, tally.stops) == (0, 5)
    assert "walltime" in tally.stop_reason


@pytest.mark.parametrize(
    ("when_asked", "kept"), [("saves", 3 * 1000 + 510), ("leaves", 4 * 1000), ("ignores", 4 * 1000)]
)
def test_what_a_deadline_costs_each_trainer(when_asked, kept):
    stage = Stage(name="a", walltime=4200, grace=530)  # it is asked to leave after 3,640 s
    trainer = Abilities("own", when_asked)
    given = replace(measure.PLAIN, node_mtbf=1e15, restart=100, trainer=trainer, own_interval=1000)
    tally = simulate(Scenario(stage, 1e6, given), seed=0, attempts=1, runs=1)
    assert (tally.kept, tally.repeating) == (kept, 60 if when_asked == "ignores" else 0)


def failing(kind, nodes=64, spares=64, **changes):
    """About a failure an hour, and a periodic save every 20 minutes."""
    every = Checkpoints(every=1200)
    stage = Stage(
        name="a", nodes=nodes, spares=spares, walltime=86400, checkpoints=every, limits=measure.ENDLESS
    )
    given = replace(measure.PLAIN, node_mtbf=nodes * 3600, trainer=KINDS[kind], **{"covered": 1} | changes)
    return simulate(Scenario(stage, 1e9, given), seed=0, attempts=500, runs=1)


def test_a_failure_save_loses_the_step_under_way_and_takes_its_time():
    quick, slow = (failing("replicas", step=20, failure_save=seconds) for seconds in (0, 50))
    assert quick.repeating / quick.failures == pytest.approx(10, abs=2)
    assert (slow.saving - quick.saving) / slow.failures == pytest.approx(50, abs=5)


def test_a_failure_save_that_would_outlast_its_bound_saves_nothing():
    too_slow = failing("replicas", failure_save=601)
    assert too_slow.repeating == pytest.approx(failing("ordered").repeating, rel=0.15)


def test_failures_that_it_misses_lose_the_work_since_the_periodic_save():
    none, half, plain = failing("replicas", covered=0), failing("replicas", covered=0.5), failing("ordered")
    assert none.repeating == pytest.approx(plain.repeating, rel=0.1)
    assert half.repeating == pytest.approx(plain.repeating / 2, rel=0.2)


def test_a_lost_head_takes_the_failure_save_with_it():
    alone = {"nodes": 1, "spares": 0, "mix": ((DEAD_NODE, 1),)}
    assert failing("replicas", **alone).repeating == pytest.approx(
        failing("ordered", **alone).repeating, rel=0.05
    )


def test_partners_are_half_the_job_apart():
    assert [has_partners(lost, "abcdef") for lost in ("a", "abc", "eb")] == [False, False, True]


def test_a_mirror_loses_half_its_period_but_ends_with_its_job():
    spared, unspared = failing("mirror", save=0.5), failing("mirror", save=0.5, spares=0)
    assert spared.repeating / spared.failures == pytest.approx(MIRROR_SECONDS / 2, rel=0.3)
    assert unspared.repeating / unspared.failures > 400


@pytest.mark.parametrize("kind", KINDS)
def test_the_work_that_is_kept_is_the_work_that_was_asked_for(kind):
    stage = Stage(name="a", nodes=16, min_nodes=12, spares=1, walltime=6 * 3600)
    given = Assumptions(16 * 7200, trainer=KINDS[kind])
    tally = simulate(Scenario(stage, 400_000, given), seed=3, attempts=10**4, runs=3)
    assert tally.kept == pytest.approx(3 * 400_000)
    assert tally.allocated <= tally.jobs * stage.walltime

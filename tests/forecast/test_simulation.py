from dataclasses import replace

import pytest

from benchmarks import forecast_policies as measure
from campaign.forecast.assumptions import Assumptions
from campaign.forecast.detection import DetectionDelay
from campaign.forecast.simulation import Scenario, simulate
from campaign.policy.watchdog import MAX_TIMEOUT_SECONDS, SHORTEST_LEARNED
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
    assert (detection.delay("stall", 1000), detection.delay("spin", 1000)) == (
        SHORTEST_LEARNED,
        MAX_TIMEOUT_SECONDS,
    )


def test_budgets_stop_a_stage_that_cannot_save_within_a_walltime():
    tally = simulate(Scenario(Stage(name="a", walltime=100), 1000, Assumptions()), 0, attempts=10, runs=1)
    assert (tally.goodput, tally.stops) == (0, 5)
    assert "walltime" in tally.stop_reason

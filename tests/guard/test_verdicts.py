import math
import random

import pytest

from benchmarks import guard_shapes as shapes
from campaign.guard.watcher import LossGuard
from campaign.spec.stage import GuardSettings

ONSET = 1733
PRETRAINING = shapes.healthy("pretraining", ONSET + 900)[900:]


def said(readings, **settings):
    guard = LossGuard(GuardSettings(**settings))
    return [verdict for verdict in (*(guard.observe(*each) for each in readings), guard.finish()) if verdict]


def actions(readings, **settings):
    return [verdict.action for verdict in said(readings, **settings)]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("fault", shapes.FAULTS)
def test_a_fault_is_rolled_back_to_its_onset(fault, every):
    curve = shapes.healthy("pretraining", 5000)[3000:]
    found = shapes.rollback(shapes.verdicts(shapes.overlay(curve, shapes.FAULTS[fault], 4200), every))
    assert shapes.in_time(found, 4200), found


@pytest.mark.parametrize("every", [50, 100])
@pytest.mark.parametrize("fault", ["NaN", "jump of 0.5", "ramp of 0.02 a step", "collapse to zero"])
def test_a_sparse_log_is_enough(fault, every):
    curve = shapes.overlay(shapes.healthy("pretraining", 5000), shapes.FAULTS[fault], 4033)
    assert shapes.in_time(shapes.rollback(shapes.verdicts(curve, every)), 4033)


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize("upset", shapes.UPSETS)
def test_a_harmless_upset_is_not(upset, every):
    curve = shapes.overlay(shapes.healthy("pretraining", 5200)[3000:], shapes.UPSETS[upset], 4000)
    assert shapes.rollback(shapes.verdicts(curve, every)) is None


@pytest.mark.parametrize("name", shapes.HEALTHY)
def test_a_healthy_run_is_left_alone(name):
    curve = shapes.healthy(name, 2000, seed=7)
    for steps, every in [(30, 1), (100, 1), (300, 10), (2000, 1), (2000, 10), (2000, 100)]:
        assert shapes.rollback(shapes.verdicts(curve[:steps], every)) is None, (steps, every)


def test_short_runs_of_pure_noise_are_left_alone():
    for seed in range(150):
        rng = random.Random(seed)
        draw = rng.choice([rng.random, lambda: rng.gauss(2, 0.3), lambda: rng.expovariate(1)])  # noqa: B023
        assert "rollback" not in actions([(step, draw()) for step in range(rng.randrange(5, 60))]), seed


@pytest.mark.parametrize("bad", [math.nan, 5.0, 0.0])
@pytest.mark.parametrize("toy", [lambda s: 1 / s, lambda s: 2.0, lambda s: 3 - s / 50, lambda s: 3 * 0.97**s])
def test_a_short_run_that_ends_badly_is_rolled_back(toy, bad):
    found = shapes.rollback(said([(step, toy(step) if step <= 20 else bad) for step in range(1, 31)]))
    assert found.to_step == 20


def test_a_spike_is_ridden_and_holds_trust_back_until_it_heals():
    guard, trust, rides = LossGuard(GuardSettings()), {}, []
    for step, loss in shapes.overlay(PRETRAINING, shapes.UPSETS["spike of 70 steps"], ONSET):
        rides += filter(None, [guard.observe(step, loss)])
        trust[step] = guard.trusted_until
    assert [(verdict.step, verdict.action) for verdict in rides] == [(ONSET, "ride")]
    assert trust[ONSET - 1] is None
    assert all(ONSET - 120 <= trust[step] < ONSET for step in range(ONSET, ONSET + 50))
    assert trust[ONSET + 250] is None


def test_slow_drift_is_warned_of_and_rolled_back_only_when_it_runs_away():
    curve = [(step, 3 + max(0, step - 3000) / 5000) for step in range(0, 14000, 20)]
    assert set(actions(curve[:350])) == {"warn"}
    assert 2500 < shapes.rollback(said(curve)).to_step < 3500


def test_noise_raises_the_threshold():
    def jump(name):
        return shapes.verdicts(shapes.overlay(shapes.healthy(name, 2500), lambda x, t: x * 1.2, 2000))

    assert shapes.rollback(jump("pretraining"))
    assert not shapes.rollback(jump("small-batch SFT"))
    tripled = shapes.overlay(shapes.healthy("small-batch SFT", 2500), lambda x, t: x * 3, 2000)
    assert shapes.in_time(shapes.rollback(shapes.verdicts(tripled)), 2000)


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("jump of 1", {"patience": 2000}),
        ("jump of 1", {"rise": 2}),
        ("jump of 1", {"sigmas": 1000}),
        ("jump of 1", {"kind": "policy"}),
        ("collapse to zero", {"collapse": False}),
        ("NaN", {"enabled": False}),
    ],
)
def test_settings_excuse_a_fault(fault, settings):
    curve = shapes.overlay(PRETRAINING, shapes.FAULTS[fault], ONSET)
    guard = LossGuard(GuardSettings(**settings))
    assert shapes.rollback(filter(None, [guard.observe(*reading) for reading in curve])) is None


def test_a_policy_loss_is_rolled_back_when_it_leaves_zero_either_way():
    for sign in (1, -1):
        curve = shapes.overlay(shapes.healthy("GRPO", 1200), lambda x, t, sign=sign: x + sign * 3, 600)
        assert shapes.in_time(shapes.rollback(shapes.verdicts(curve)), 600)


def test_a_last_nan_is_poison_and_a_healed_one_is_a_skipped_step():
    steps = [(step, 2.0) for step in range(1, 50)]
    assert shapes.rollback(said([*steps, (50, math.nan)])).to_step == 49
    assert actions([*steps, (50, math.nan), (51, 2.0)]) == ["ride"]
    assert actions([*steps, (50, math.nan), (51, 2.0)], skips=0) == ["rollback"]


def test_a_loss_scale_may_settle_but_not_overflow_for_ever():
    assert actions([(step, 2.0, math.inf if step < 25 else 1.0) for step in range(1, 99)]) == ["ride"]
    found = shapes.rollback(said([(step, 2.0, math.nan if step > 25 else 1.0) for step in range(1, 99)]))
    assert found.to_step == 25


def test_a_nan_that_the_trainer_logs_as_zero_is_a_nan():
    found = shapes.rollback(
        said([(s, 0.0, math.nan) if s > 30 else (s, 0.0, 1.0) for s in range(10, 99, 10)])
    )
    assert (found.step, found.to_step) == (60, 30)


def test_the_gradient_norm_dates_the_onset_and_backs_a_smaller_rise():
    jump = [(step, 2.0 + 3 * (step > 1000), 50.0 if step > 960 else 1.0) for step in range(1500)]
    assert 950 <= shapes.rollback(said(jump)).to_step <= 960
    small = [(step, 2.16 if step > 1000 else 2.0, 50.0 if step > 1000 else 1.0) for step in range(1500)]
    assert "rollback" in actions(small)
    assert "rollback" not in actions([reading[:2] for reading in small])


def test_a_gradient_norm_that_stays_high_is_warned_of():
    assert actions([(step, 2.0, 50.0 if step > 1500 else 1.0) for step in range(0, 3000, 10)]) == ["warn"]

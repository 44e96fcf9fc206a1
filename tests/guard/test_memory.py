import json
import math
import random
from dataclasses import astuple

import pytest

from benchmarks import guard_shapes as shapes
from campaign.guard.watcher import LossGuard
from campaign.spec.stage import GuardSettings

CURVE = [(step, round(loss, 3)) for step, loss in shapes.healthy("pretraining", 4200)[1500:]]
JUMP = shapes.overlay(CURVE, shapes.FAULTS["jump of 1"], 3700)


def fed(readings, guard=None):
    guard = guard or LossGuard(GuardSettings())
    return guard, [verdict for reading in readings if (verdict := guard.observe(*reading))]


def restored(guard):
    return LossGuard.restore(GuardSettings(), json.loads(json.dumps(guard.snapshot(), allow_nan=False)))


@pytest.mark.parametrize("fault", ["jump of 1", "NaN on most steps", "collapse to zero", "oscillation"])
def test_snapshots_change_no_verdict(fault):
    curve = shapes.overlay(CURVE, shapes.FAULTS[fault], 3700)[1200:]
    guard, said = LossGuard(GuardSettings()), []
    for start in range(0, len(curve), 101):
        guard, verdicts = fed(curve[start : start + 101], restored(guard))
        said += verdicts
    assert [astuple(each)[:3] for each in said] == [astuple(each)[:3] for each in fed(curve)[1]]
    assert shapes.rollback(said)


def test_a_snapshot_stays_small():
    guard, _ = fed((step, loss, loss / 3) for step, loss in shapes.healthy("small-batch SFT", 15000))
    assert len(json.dumps(guard.snapshot())) < 16_000


@pytest.mark.parametrize("snapshot", [None, {}, {"version": 99}, {"version": 1, "history": "torn"}])
def test_a_bad_snapshot_starts_afresh(snapshot):
    assert LossGuard.restore(GuardSettings(), snapshot).snapshot() == LossGuard(GuardSettings()).snapshot()


def test_fields_of_a_later_release_cost_no_memory():
    guard, _ = fed(reading for reading in JUMP if reading[0] <= 3850)
    stored = json.dumps(guard.snapshot())
    widened = json.loads(stored, object_hook=lambda fields: fields | {"added": "later"})
    assert widened["rise"]["added"]
    assert json.dumps(LossGuard.restore(GuardSettings(), widened).snapshot()) == stored


@pytest.mark.parametrize("checkpoint", [3690, 2500])
def test_the_baseline_survives_a_rewind(checkpoint):
    guard, said = fed(JUMP)
    assert [verdict.action for verdict in said] == ["ride", "rollback"]
    assert guard.trusted_until == said[-1].to_step
    guard.rewind(checkpoint)
    assert guard.trusted_until is None
    again = [(step, loss) for step, loss in CURVE if step > checkpoint]
    assert fed(again, restored(guard))[1] == []
    wrongly_loaded = shapes.rollback(fed([(step, loss + 1) for step, loss in again], guard)[1])
    assert checkpoint - 500 <= wrongly_loaded.to_step <= checkpoint


def test_a_rise_is_followed_across_attempts():
    guard, _ = fed(reading for reading in JUMP if reading[0] <= 3850)
    assert guard.finish(complete=False) is None
    guard.rewind(3800)
    assert shapes.in_time(shapes.rollback(fed([each for each in JUMP if each[0] > 3800], guard)[1]), 3700)


def test_a_trainer_that_starts_over_is_no_rise():
    for rewound in (True, False):
        guard, _ = fed(CURVE)
        if rewound:
            guard.rewind(4000)
        assert fed(shapes.healthy("pretraining", 600), guard)[1] == []


@pytest.mark.parametrize("others", [lambda loss: loss, lambda loss: 0.0, lambda loss: -1.0])
def test_several_ranks_count_as_one(others):
    sparse = JUMP[99::100]
    lines = [(step, each) for step, loss in sparse for each in (others(loss), loss, others(loss))]
    assert [(v.step, v.to_step) for v in fed(lines)[1]] == [(v.step, v.to_step) for v in fed(sparse)[1]]


def test_one_ranks_nan_counts():
    lines = [(step, math.nan if rank and step > 20 else 2.0) for step in range(1, 60) for rank in (0, 1)]
    assert shapes.rollback(fed(lines)[1]).to_step == 20


def test_steps_that_restart_with_each_epoch_still_show_a_nan():
    lines = [(step, 2.0 if epoch < 2 else math.nan) for epoch in range(3) for step in range(1, 50)]
    assert shapes.rollback(fed(lines)[1])


def test_any_stream_gives_sound_verdicts():
    odd = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e308, -1e308, 1e-320, None]
    for seed in range(150):
        rng = random.Random(seed)
        guard, step, level = LossGuard(GuardSettings(patience=rng.choice([1, 3, 20, 200]))), 0, 2.0
        for _ in range(150):
            step = max(0, step + rng.choice([1, 1, 1, 1, 0, 10, 500, -3]))
            level = rng.choice([0.0, 2.0, 9.0, -1.0]) if rng.random() < 0.04 else level
            loss, norm = (rng.choice(odd) if rng.random() < 0.05 else x for x in (level, rng.random()))
            verdict = guard.finish() if rng.random() < 0.01 else guard.observe(step, loss, norm)
            if verdict and verdict.action == "rollback":
                assert 0 <= verdict.to_step <= verdict.step
                assert guard.trusted_until == verdict.to_step
                guard.rewind(step := verdict.to_step)
        json.dumps(guard.snapshot(), allow_nan=False)

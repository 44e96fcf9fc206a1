"""The warning of a reward that collapses, on seeded series."""

import json
import math
import random

import pytest

from campaign.guard.reward_collapse import RewardWatch


def rising(step, low=0.1, high=0.8):
    return high - (high - low) * math.exp(-step / 60)


def solved(rng, chance, of):
    return sum(rng.random() < chance for _ in range(of)) / of


def wandering(rng, steps, memory):
    value = 0
    for _ in range(steps):
        value = memory * value + rng.gauss(0, math.sqrt(1 - memory**2))
        yield value


HEALTHY = {
    "a batch of 16": lambda rng, n: [solved(rng, rising(step), 16) for step in range(n)],
    "a batch of 1": lambda rng, n: [solved(rng, rising(step, high=0.5), 1) for step in range(n)],
    "sparse": lambda rng, n: [solved(rng, 0.01, 8) for _ in range(n)],
    "flat at zero": lambda rng, n: [rng.gauss(0, 1) for _ in range(n)],
    "negative": lambda rng, n: [rising(step, -200, -20) + rng.gauss(0, 30) for step in range(n)],
    "outliers": lambda rng, n: [rising(step) + (rng.random() < 0.02) * rng.gauss(0, 20) for step in range(n)],
    "wandering": lambda rng, n: [rising(s) + 0.07 * x for s, x in enumerate(wandering(rng, n, 0.9))],
    "wandering at zero": lambda rng, n: list(wandering(rng, n, 0.7)),
    "sorted data": lambda rng, n: [rising(s) * (1 - s % 50 / 150) + rng.gauss(0, 0.03) for s in range(n)],
    "a short dip": lambda rng, n: [rising(s) * (s % 200 < 194) + rng.gauss(0, 0.03) for s in range(n)],
    "constant": lambda rng, n: [1.0] * n,
}
# The reward at a step, given that it collapses at step 300; and the steps within which that is to be seen.
COLLAPSED = {
    "to zero": (lambda rng, s: solved(rng, rising(s) * (s < 300), 16), 25),
    "to a third": (lambda rng, s: solved(rng, rising(s) if s < 300 else 0.25, 32), 40),
    "in much noise": (lambda rng, s: solved(rng, rising(s) if s < 300 else 0.05, 1), 290),
    "slowly": (lambda rng, s: rising(s) * min(1, math.exp((300 - s) / 200)) + rng.gauss(0, 0.05), 200),
    "negative": (lambda rng, s: (rising(s, -200, -20) if s < 300 else -250) + rng.gauss(0, 20), 25),
    "back to its start": (lambda rng, s: (rising(s, 4, 6) if s < 300 else 3.5) + rng.gauss(0, 0.2), 25),
    "from flat": (lambda rng, s: 0.6 * (s < 300) + rng.gauss(0, 0.1), 25),
}


def warned_at(rewards, watch=None, first=0):
    watch = watch or RewardWatch(None, 0)
    for step, reward in enumerate(rewards, first):
        watch.observe(step, reward)
        if watch.collapse:
            return step
    return None


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_reward_is_not_warned_of(kind):
    assert [warned_at(HEALTHY[kind](random.Random(seed), 2000)) for seed in range(5)] == [None] * 5


@pytest.mark.parametrize("kind", COLLAPSED)
def test_a_collapse_is_seen_soon(kind):
    reward, within = COLLAPSED[kind]
    for rng in map(random.Random, range(5)):
        assert 300 <= warned_at(reward(rng, step) for step in range(600)) <= 300 + within


def test_it_remembers_across_jobs_and_forgets_lost_steps():
    watch = RewardWatch(None, 0)
    assert warned_at([0.8, math.nan, math.inf] * 50, watch) is None
    later = RewardWatch(json.loads(json.dumps(watch.snapshot())), 150)
    step = warned_at([0] * 20, later, first=151)
    assert "from 0.8 " in later.collapse
    assert RewardWatch(later.snapshot(), step).collapse
    assert not RewardWatch(later.snapshot(), 150).collapse
    for step in range(200, 230):
        later.observe(step, 0.8)
    assert not later.collapse

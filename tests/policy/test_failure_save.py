"""The decisions of a save on failure, and the small states that it rests on."""

import random

import pytest

from campaign.journal.events import CheckpointCommitted
from campaign.journal.history import AttemptRecord
from campaign.journal.progress_rule import is_progress
from campaign.node.trainer.rank_states import RankStates, kept_by, partner_of
from campaign.node.trainer.update_barrier import FEWEST_STEPS, CostMeter
from campaign.policy.failure_save import SavePlan, Unready, find_disagreement, plan_save, time_allowed


def held(rank, size=4, shards=2, turn=5, then="not begun", keeps=True):
    return {
        "kind": "held",
        "rank": rank,
        "size": size,
        "host": f"node{rank // shards}",
        "shard": str(rank % shards),
        "shards": shards,
        "turn": turn,
        "step": 100 + turn,
        "next": then,
        "keeps": kept_by(rank, size) if keeps else None,
    }


@pytest.mark.parametrize("seed", range(200))
def test_a_plan_writes_every_shard_and_every_ranks_state_exactly_once(seed):
    chance = random.Random(seed)
    shards, replicas = chance.randint(1, 4), chance.randint(2, 5)
    size = shards * replicas
    alive = set(chance.sample(range(size), chance.randint(1, size)))
    plan = plan_save({rank: held(rank, size, shards) for rank in alive})
    is_possible = {rank % shards for rank in alive} == set(range(shards)) and all(
        rank in alive or partner_of(rank, size) in alive for rank in range(size)
    )
    assert isinstance(plan, SavePlan) == is_possible
    if is_possible:
        states = [*plan.shares, *(kept_by(rank, size) for rank, s in plan.shares.items() if s.for_partner)]
        assert sorted(states) == list(range(size))
        assert plan.leader == (0 if 0 in alive else partner_of(0, size))
        for shard in range(shards):
            shares = [(s.number, s.of) for rank, s in plan.shares.items() if rank % shards == shard]
            assert sorted(shares) == [(number, len(shares)) for number in range(len(shares))]


def test_ranks_at_the_barrier_save_their_last_step_unless_one_has_passed_it():
    waiting = {rank: held(rank, then="waiting") for rank in range(3)}
    assert plan_save(waiting).step == 105
    for ahead in (held(0, then="updating"), held(0, turn=6), held(0, then="failed")):
        plan = plan_save(waiting | {0: ahead})
        assert isinstance(plan, Unready)
        assert plan.may_change


def test_replicas_must_agree_but_shards_need_not():
    ranks = {rank: held(rank) for rank in range(4)}
    assert find_disagreement(ranks, {0: "a", 1: "b", 2: "a", 3: "b"}) is None
    assert "rank 1 (node0) and rank 3 (node1)" in find_disagreement(ranks, {0: "a", 1: "b", 3: "c"})


@pytest.mark.parametrize(
    ("unsaved", "left", "killed", "seconds"),
    [
        (5, 1e6, False, 60),
        (200, 1e6, False, 200),
        (1e5, 1e6, False, 600),
        (200, 30, False, 15),
        (200, 99, True, 5),
    ],
)
def test_the_wait_is_bounded(unsaved, left, killed, seconds):
    assert time_allowed(unsaved, left, killed) == seconds


def states(*taken):
    """Alternately before an update and at the step's end."""
    kept = RankStates()
    for index, parts in enumerate(taken):
        kept.add(index // 2 + 1, bool(index % 2), kept.changes_to(parts))
    return kept


def test_a_rank_lost_in_its_update_gets_what_the_update_changed_alike_on_its_partner():
    lost = states({"random": b"1", "rate": b"a", "buffer": b"x"})
    survivor = states({"random": b"2", "rate": b"a"}, {"random": b"2", "rate": b"b"})
    assert lost.completed_by(survivor, 1) == {"random": b"1", "rate": b"b", "buffer": b"x"}
    assert lost.completed_by(survivor, 2) is None


def test_state_that_may_have_changed_in_its_own_way_is_not_guessed():
    draws_afterwards = states({"random": b"2"}, {"random": b"3"})
    assert states({"random": b"1"}).completed_by(draws_afterwards, 1) is None
    has_drawn_before = states({"random": b"1"}, {"random": b"4"}, {"random": b"5"})
    has_drawn_before.updates_alike = False
    assert has_drawn_before.completed_by(states(*[{"random": b"2"}] * 4), 2) is None
    assert has_drawn_before.completed_by(draws_afterwards, 1) == {"random": b"4"}


def test_the_cost_is_judged_late_and_by_the_usual_step():
    meter = CostMeter()
    shares = [meter.add(0.5 if step % 3 == 0 else 0.004, 2.0 * step) for step in range(FEWEST_STEPS + 1)]
    assert shares == [0] * FEWEST_STEPS + [0.002]


@pytest.mark.parametrize(
    ("start", "step", "seconds", "periodic", "on_failure", "expected"),
    [
        (10, 20, 1, [10, 20], [], True),
        (10, 13, 1, [10], [13], False),
        (10, 110, 1, [10], [110], True),
        (10, 13, 600, [10], [13], True),
        (18, 20, 1, [10, 20], [18], False),
        (18, 27, 1, [10, 20], [18, 27], False),
        (18, 28, 1, [10, 20], [18, 28], True),
        (18, 30, 1, [10, 20, 30], [18], True),
    ],
)
def test_progress_takes_more_than_a_few_steps(start, step, seconds, periodic, on_failure, expected):
    attempt = AttemptRecord(2, 1, 1, 1, "1", ("a",), 0, started=0, resumed_from=start)
    commit = CheckpointCommitted(
        step=step, path="", on_failure=step in on_failure, time=1e6, trained_for=seconds
    )
    assert is_progress(attempt, commit, [*periodic, *on_failure], on_failure) == expected

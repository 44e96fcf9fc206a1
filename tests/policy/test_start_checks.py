"""The early warnings, and what is skipped when a divergence comes back."""

import pytest

from campaign.journal.events import RollbackOrdered
from campaign.journal.history import AttemptRecord, Generation
from campaign.policy.rollback import Divergence, DivergenceSigns, locate_divergence, plan_rollback
from campaign.policy.start_checks import (
    StartFacts,
    check_branch,
    check_on_failure,
    check_resume,
    check_saves,
    check_steps,
    resumes_by_itself,
    saves_are_unseen,
)


def attempt(number=1, **fields):
    return AttemptRecord(number, 1, 1, 1, "job", ("a",), 0, 0, **fields)


def test_steps_are_missed_sooner_beside_saves_and_never_once_they_were_seen():
    assert check_steps(StartFacts(100), []) is None
    assert "No steps" in check_steps(StartFacts(200), [])
    assert "No steps" in check_steps(StartFacts(40, sees_saves=True), [])
    assert check_steps(StartFacts(40, sees_saves=True), [], resumed=True) is None
    assert check_steps(StartFacts(900, will_report=True), []) == ""
    assert check_steps(StartFacts(900), [attempt(step=5)]) == ""


def test_a_trainer_that_never_answers_on_failure_is_warned_of_once_it_has_trained():
    assert check_on_failure(StartFacts(900), has_ended=True) is None
    assert check_on_failure(StartFacts(9, step=3, training_for=1), has_ended=False) is None
    assert "no effect" in check_on_failure(StartFacts(9, step=3, training_for=1), has_ended=True)
    assert "no effect" in check_on_failure(StartFacts(99, step=3, training_for=60), has_ended=False)
    assert check_on_failure(StartFacts(99, step=3, training_for=60, answers_on_failure=True), True) == ""


def test_saves_are_missed_unless_they_can_be_ordered_or_are_being_verified():
    assert check_saves(StartFacts(99, training_for=99), Generation(), "F") is None
    assert "speaks of one" in check_saves(StartFacts(99, save_announced=31), Generation(), "F")
    assert "No save is yet seen in F" in check_saves(StartFacts(400, training_for=400), Generation(), "F")
    assert check_saves(StartFacts(400, training_for=400, can_save=True), Generation(), "F") is None
    assert check_saves(StartFacts(400, save_announced=99, sees_saves=True), Generation(), "F") is None
    assert "no index" in check_saves(StartFacts(1), Generation(unrecognised="it has no index"), "F")
    assert check_saves(StartFacts(400, training_for=400), Generation(highest=5), "F") == ""


@pytest.mark.parametrize(
    ("seen", "told", "rolled_back_to", "words"),
    [
        ({"first_step": 60}, 50, None, None),
        ({"first_step": 10}, 50, None, "did not resume from the checkpoint of step 50, but from step 0"),
        ({"first_step": 10, "names_epochs": True}, 50, None, None),
        ({"first_step": 30}, 5000, None, None),  # checkpoints may count samples
        ({"resumed_at": 20}, 50, None, "but from step 20"),
        ({"first_step": 10}, None, None, "started again from step 0 in attempt 2"),
        ({"first_step": 60}, None, None, None),
        ({"first_step": 10}, None, 5, None),
        ({"first_step": 60}, None, 25, "was not rolled back"),
        ({"first_step": 30}, 20, 25, None),
    ],
)
def test_where_an_attempt_began(seen, told, rolled_back_to, words):
    earlier = [attempt(first_step=10, step=70)]
    warning = check_resume(StartFacts(5, **seen), attempt(2, resumed_from=told), earlier, rolled_back_to)
    assert words in warning if words else not warning


def test_a_trainer_resumes_by_itself_only_if_it_begins_further_on_than_ever():
    first, second = attempt(first_step=1, step=30), attempt(2, first_step=21, step=50)
    assert resumes_by_itself(second, [first])
    assert not resumes_by_itself(attempt(3, first_step=21), [first, second])
    assert not resumes_by_itself(attempt(2, first_step=21, resumed_from=20), [first])
    assert saves_are_unseen(Generation(), [first, second])
    assert not saves_are_unseen(Generation(), [first, attempt(2, first_step=1)])


def test_a_branch_is_far_above_its_parent_only_near_where_that_began():
    assert "at 5.88, where pre had 0.95" in check_branch([5.88] * 5, "pre", 6.1, 0.95)
    assert check_branch([2.4] * 5, "pre", 6.1, 0.95) == ""
    assert check_branch([6.1] * 5, "pre", 6.1, 6.0) == ""
    assert check_branch([5.88], "pre", 6.1, 0.95) is None


@pytest.mark.parametrize(("has_norms", "first_skip"), [(True, (24, 24)), (False, (23, 24))])
def test_the_least_is_skipped_first_and_then_all_since_the_last_trusted_step(has_norms, first_skip):
    signs = DivergenceSigns(guard=Divergence(34, 23, ""), not_finite_since=24, has_norms=has_norms)
    found, earlier = locate_divergence(signs), []
    for expected in (None, first_skip, (23, 34)):
        plan = plan_rollback(found, earlier, [10, 20], 3, can_replay=False, can_skip=True)
        assert (plan.skip, plan.give_up) == (expected, False)
        assert plan.to_step < (expected or (24,))[0]
        fields = {"reason": "", "origin_step": None, "host": None, "replay": False, "skip": plan.skip}
        earlier.append(RollbackOrdered(step=34, trusted=23, to_step=plan.to_step, **fields))
    assert plan_rollback(found, earlier, [10, 20], 3, False, True).give_up
    assert plan_rollback(found, earlier[:2], [10, 20], 3, False, True, skips_left=11).give_up
    assert not plan_rollback(found, earlier[:2], [10, 20], 3, False, False, skips_left=11).give_up

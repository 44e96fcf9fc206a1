"""Each irreversible act needs its evidence: finishing, excluding, deleting, setting aside, and step 0."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.job.step_tracker import StepTracker
from campaign.journal.history import AttemptRecord, Generation, LossOfCheckpoint
from campaign.logs.progress import ProgressReader, Reading
from campaign.policy import mass_failure
from campaign.policy.attempt_result import MOST_FREE_RETRIES, AttemptFacts, StepCount, classify_attempt
from campaign.policy.chain_length import jobs_wanted
from campaign.policy.mass_failure import FailedChecks, judge_failed_checks
from campaign.policy.node_pool import NodePool
from campaign.policy.recovery import Situation, decide
from campaign.policy.resume import SavedStep, choose_checkpoint
from campaign.policy.retention import RetentionFacts, deletable
from campaign.spec.site import Site
from campaign.spec.stage import Stage

QUIET = Diagnosis("none", Cause.NONE, "")
ECC = Diagnosis("hardware", Cause.BAD_HOST, "ECC", ("a",))
ABORT = Diagnosis("hardware", Cause.LONE_RANK, "abort", ("a",))
ASKED, AT_END = ("walltime", ""), StepCount(400, 400)


def result(exit_code=0, diagnosis=QUIET, **facts):
    return classify_attempt(AttemptFacts(exit_code, diagnosis, **facts))


@pytest.mark.parametrize(
    ("facts", "done"),
    [
        ({"interruption": ASKED, "steps": StepCount(399, 400)}, False),
        ({"interruption": ("stopped", ""), "steps": StepCount(200)}, False),
        ({"interruption": ASKED, "saved_on_request": True}, False),
        ({"interruption": ASKED, "steps": AT_END}, True),
        ({"interruption": ASKED, "steps": AT_END, "has_outputs": False, "trains": True}, True),
        ({"interruption": ASKED}, True),
        ({"exit_code": 134, "steps": AT_END, "outputs_prove_whole": True}, True),
        ({"exit_code": 124, "steps": AT_END, "outputs_prove_whole": True}, True),
        ({"exit_code": 139, "steps": AT_END, "was_exiting": True}, True),
        ({"exit_code": 139, "steps": AT_END, "was_exiting": True, "outputs_look_torn": True}, False),
        ({"exit_code": 134, "steps": StepCount(19, 20), "was_exiting": True}, True),
        ({"exit_code": 134, "was_exiting": True}, True),
        ({"exit_code": 124, "steps": StepCount(10, 20), "was_exiting": True}, False),
        ({"exit_code": 124, "steps": StepCount(10), "was_exiting": True, "has_outputs": False}, False),
        ({"exit_code": 134, "steps": StepCount(19, 20), "was_exiting": True, "interruption": ASKED}, False),
        ({"exit_code": 134, "steps": AT_END}, False),
        ({"exit_code": 134, "steps": AT_END, "outputs_prove_whole": True, "has_outputs": False}, False),
        ({"exit_code": 134, "steps": StepCount(399, 400), "outputs_prove_whole": True}, False),
        ({"exit_code": 134, "steps": StepCount(400), "outputs_prove_whole": True}, False),
        ({"exit_code": 134, "steps": AT_END, "outputs_prove_whole": True, "more_to_run": True}, False),
        ({"exit_code": 134, "steps": AT_END, "was_exiting": True, "missing": "x"}, False),
        ({"exit_code": 1, "steps": AT_END, "outputs_prove_whole": True}, False),
        ({"exit_code": 137, "steps": AT_END, "outputs_prove_whole": True}, False),
    ],
)
def test_done_means_done(facts, done):
    found = result(diagnosis=ABORT if facts.get("exit_code") else QUIET, **facts)
    assert (found.decision is not None and found.decision.action == "finish") == done
    assert not (done and found.diagnosis.blame)


@pytest.mark.parametrize(("steps", "warns"), [(StepCount(200, 400), True), (StepCount(390, 399, 10), False)])
def test_an_early_end_that_nobody_asked_for_is_done_with_a_warning(steps, warns):
    found = result(steps=steps)
    assert (found.decision.action, found.warning is not None) == ("finish", warns)


@pytest.mark.parametrize(("steps", "saved"), [([1, 500, 1, 500], None), ([499, 500], 1000)])
def test_the_end_of_an_epoch_is_not_the_end_of_training(steps, saved):
    tracker = StepTracker()
    for step in steps:
        tracker.take(Reading(step, total=500), 0)
    assert not tracker.count(tracker.total, saved, logged_before=False).at_total


@pytest.mark.parametrize(
    ("log", "total"),
    [
        ("epoch 1/50 step 40/40 loss 2.0", None),
        ("Epoch 1/50\nstep 40/40 loss 2.0", None),
        ("epoch 3 step 40/40 loss 2.0", None),
        ("epoch 1 step 2/2 loss 2.0\nepoch 2 step 1/2 loss 2.0\nepoch 2 step 2/2 loss 2.0", None),
        ("epoch 1 step 20/40 loss 2.0\nepoch 2 step 40/40 loss 2.0", 40),
        ("Epoch 50/50\nstep 40/40 loss 2.0", 40),
        ("step 40/40 loss 2.0 epoch: 0.98", 40),
        ("num_epochs=3\nstep 40/40 loss 2.0", 40),
    ],
)
def test_a_total_counts_only_if_no_epoch_follows(log, total):
    tracker = StepTracker()
    for reading in ProgressReader().feed(f"{log}\n".encode()):
        tracker.take(reading, 0)
    assert tracker.total == total


@given(
    st.sampled_from([0, 75]), st.sampled_from([None, ASKED, ("stopped", "")]), st.booleans(), st.booleans()
)
def test_no_message_excludes_a_host_when_no_process_failed(code, asked, own_exit, has_outputs):
    found = result(code, ECC, interruption=asked, own_exit=own_exit, has_outputs=has_outputs, missing="x")
    assert found.diagnosis.cause != Cause.BAD_HOST
    assert not (found.decision and found.decision.exclude)


@pytest.mark.parametrize("cause", [Cause.BAD_HOST, Cause.BAD_CHECKPOINT, Cause.SOFTWARE, Cause.UNEXPLAINED])
def test_a_failure_in_an_outage_costs_nothing_but_cannot_loop_for_ever(cause):
    failure = {"exit_code": 1, "diagnosis": Diagnosis("hardware", cause, "", ("a",)), "storage_error": "EIO"}
    found = result(**failure)
    assert (found.diagnosis.blame, found.decision.action, found.counts) == ((), "relaunch", False)
    assert result(**failure, free_retries=MOST_FREE_RETRIES).counts


def failed(blame, hosts="abcd"):
    return AttemptRecord(
        1, 1, 1, 1, "1", tuple(hosts), 0, 0, cause=Cause.BAD_HOST, blame=tuple(blame), counts=True
    )


def test_hosts_that_fail_together_are_excluded_only_if_they_do_so_again():
    both = Diagnosis("hardware", Cause.BAD_HOST, "", ("a", "b"))
    first = decide(both, Situation([failed("ab")], spares=("e", "f")))
    assert (first.exclude, first.bench) == ((), ("a", "b"))
    assert decide(both, Situation([failed("ab"), failed("ab")])).exclude == ("a", "b")
    assert decide(ECC, Situation([failed("a")])).exclude == ("a",)


def first_decision(failed, passed, **keys):
    keys = {"others_are_well": passed > 0, "enough_remain": False, **keys}
    actions = (
        (now, judge_failed_checks(FailedChecks(failed, passed, seconds=now, **keys)).action)
        for now in range(9999)
    )
    return next(each for each in actions if each[1] != "recheck")


@pytest.mark.parametrize(
    ("failed", "passed", "keys", "decision"),
    [
        (1, 3, {"silent": True}, (0, "exclude")),
        (1, 3, {}, (3, "exclude")),
        (2, 6, {"silent": True}, (15, "exclude")),
        (3, 1, {}, (120, "exclude")),
        (3, 1, {"others_are_well": False}, (300, "skip")),
        (510, 2, {"silent": True}, (120, "skip")),
        (200, 312, {}, (120, "skip")),
        (1, 3, {"storage": True}, (1200, "exclude")),
        (1, 3, {"storage": True, "enough_remain": True}, (3, "skip")),
        (1, 0, {"storage": True}, (1200, "skip")),
        (1, 0, {}, (120, "suspend")),
        (1, 1, {"storage": True, "others_are_well": False}, (1200, "suspend")),
    ],
)
def test_how_long_failing_nodes_are_checked_again(failed, passed, keys, decision):
    assert first_decision(failed, passed, **keys) == decision


@given(st.integers(1, 600), st.integers(0, 600), st.booleans(), st.booleans())
def test_one_incident_never_excludes_many(failed, passed, storage, silent):
    seconds, action = first_decision(failed, passed, storage=storage, silent=silent)
    assert action != "exclude" or failed <= mass_failure.MOST_EXCLUDED_AT_ONCE
    assert not storage or seconds > 600


@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_the_pool_keeps_who_trains_and_fills_up_with_the_least_suspect(count, wanted, data):
    hosts = [f"n{number}" for number in range(count)]
    pool, some = NodePool(hosts), st.sets(st.sampled_from(hosts))
    for _ in range(3):
        out, benched, before = data.draw(some), data.draw(some), pool.active or hosts
        suspicion = dict.fromkeys(data.draw(some), 1.0)
        pool.bench(benched)
        pool.choose(wanted, suspicion, out)
        usable = [host for host in hosts if host not in out]
        ranked = sorted(
            usable, key=lambda host: (host in benched, host not in before, suspicion.get(host, 0))
        )
        if not pool.active:
            break
        assert pool.active == tuple(host for host in usable if host in ranked[:wanted])
        assert set(pool.spares) == set(ranked[wanted:])


@pytest.mark.parametrize("doubt", [{"in_doubt": True}, {"newest_is_whole": False}, {"not_ours": range(9999)}])
def test_nothing_is_deleted_on_a_doubt(doubt):
    steps = range(100, 3000, 100)
    assert deletable(RetentionFacts(steps, keep=1))
    assert deletable(RetentionFacts(steps, keep=1, **doubt)) == []


def resume(saves, bad=(), has_run=True, **generation):
    saves = [SavedStep(abs(step), f"step-{abs(step)}", committed=step > 0) for step in saves]
    choice = choose_checkpoint(
        saves, lambda save: "bad" if save.step in bad else None, Generation(**generation), has_run
    )
    if choice.refusal:
        return "refused", list(choice.set_aside)
    return choice.resume.step if choice.resume else 0, [save.step for save, _ in choice.set_aside]


def test_the_choice_of_a_checkpoint():
    """A negative step stands for a save that was never committed."""
    assert resume([5, 10, 15, -20], bad={15, 20}, highest=15) == (10, [20, 15])
    assert resume([5, 10], bad={5, 10}, highest=10) == ("refused", [])
    assert resume([], highest=10, lost={10: LossOfCheckpoint("it was deleted", False)}) == ("refused", [])
    assert resume([], highest=10) == ("refused", [])
    assert resume([-5], bad={5}) == (0, [5])
    assert resume([-5], bad={5}, has_run=False) == ("refused", [])
    assert resume([-5, -10], bad={5, 10}) == ("refused", [])
    assert resume([]) == (0, [])


def test_how_many_jobs_are_queued():
    chained, unchained = Stage(name="a"), Stage(name="a", ahead=2, site=Site(chaining=False))
    assert [jobs_wanted(chained, working, chained) for working in (False, True)] == [1, 1]
    assert [jobs_wanted(unchained, working, None) for working in (False, True)] == [3, 2]
    assert jobs_wanted(chained, False, unchained) == 0

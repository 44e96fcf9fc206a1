"""The recovery table, suspicion, retry limits, retention and rollback, as pure decisions."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.journal.commands import OperatorCommands
from campaign.journal.curves import Point
from campaign.journal.events import HostIncident, RollbackOrdered
from campaign.journal.fold import fold
from campaign.journal.history import AttemptRecord, History, StageHistory
from campaign.journal.snapshot import Snapshot
from campaign.policy.attempt_result import AttemptFacts, classify_attempt, earlier_refusals
from campaign.policy.hosts import STRIKE_HALF_LIFE, is_the_probes_fault, judge_hosts
from campaign.policy.node_pool import NodePool
from campaign.policy.recovery import Situation, decide
from campaign.policy.retention import ROLLBACK_STEPS, RetentionFacts, deletable
from campaign.policy.rollback import Divergence, plan_rollback
from campaign.policy.save_cost import infer_save_cost
from campaign.spec.stage import Limits
from campaign.supervisor.shell_command import ends_as_its_trainer


def attempt(cause=Cause.NONE, hosts="ab", blame="", **fields):
    fields = {"started": 0, "ended": 1, "counts": True, **fields}
    return AttemptRecord(1, 1, 1, 1, "1", tuple(hosts), 0, cause=cause, blame=tuple(blame), **fields)


def after(*attempts, spares="", **situation):
    diagnosis = Diagnosis("hardware", attempts[-1].cause, "", attempts[-1].blame)
    return decide(diagnosis, Situation(attempts, tuple(spares), **{"fewest_nodes": 2, **situation}))


@pytest.mark.parametrize(
    ("cause", "spares", "action", "exclude", "strike"),
    [
        (Cause.BAD_HOST, "s", "swap", "a", ""),
        (Cause.BAD_HOST, "", "handover", "a", ""),
        (Cause.LONE_RANK, "s", "swap", "", "a"),
        (Cause.LONE_RANK, "", "relaunch", "", "a"),
        (Cause.SOFTWARE, "s", "relaunch", "", ""),
        (Cause.STORAGE, "s", "relaunch", "", ""),
        (Cause.QUOTA, "s", "stop", "", ""),
        (Cause.WALLTIME, "s", "handover", "", ""),
        (Cause.UNEXPLAINED, "s", "relaunch", "", ""),
    ],
)
def test_the_table(cause, spares, action, exclude, strike):
    decision = after(attempt(cause, blame="a"), spares=spares)
    assert (decision.action, decision.exclude, decision.strike) == (action, tuple(exclude), tuple(strike))


def test_a_full_disk_is_tried_once_more():
    full = Diagnosis("storage", Cause.QUOTA, "OSError: [Errno 28] No space left on device", disk_full=True)
    actions = [decide(full, Situation([attempt(Cause.QUOTA)] * count)).action for count in (1, 2)]
    assert actions == ["relaunch", "stop"]


def test_suspicion_excludes_only_a_host_that_can_be_replaced():
    third = attempt(Cause.LONE_RANK, blame="a", progressed=True)
    assert after(third, spares="s", suspicion={"a": 2}).exclude == ("a",)
    assert after(third, suspicion={"a": 9}).exclude == ()


def test_an_abort_at_one_step_on_any_host_stops():
    assert (
        after(*(attempt(Cause.LONE_RANK, "abc", host, step=7) for host in "abc"), spares="s").action == "stop"
    )


@given(st.lists(st.sampled_from(list(Cause)), min_size=1), st.integers(0, 3))
def test_progress_never_runs_out_of_retries_and_its_absence_always_does(causes, spares):
    def history(count, **fields):
        return [
            attempt(cause, blame="a", step=n, **fields)
            for n, cause in zip(range(count), itertools.cycle(causes))
        ]

    going = after(*history(50, progressed=True), spares="stu"[:spares])
    assert going.delay == 0
    assert (going.action == "stop") == (history(50)[-1].cause == Cause.QUOTA)
    assert after(*history(Limits().attempts), spares="stu"[:spares]).action == "stop"


@given(st.integers(1, 8), st.integers(1, 4), st.data())
def test_elimination_gets_rid_of_any_one_bad_host(nodes, spares, data):
    hosts = [f"n{number}" for number in range(nodes + spares)]
    bad, attempts = data.draw(st.sampled_from(hosts)), []
    pool = NodePool(hosts)
    pool.choose(nodes, {})
    while bad in pool.active:
        attempts.append(attempt(Cause.UNEXPLAINED, pool.active))
        decision = after(*attempts, spares=pool.spares)
        assert (decision.action != "stop", decision.exclude) == (True, ())
        pool.bench(decision.bench)
        pool.choose(nodes, {})
    assert len(attempts) <= 1 + -(-nodes // spares)


def test_strikes_fade_with_healthy_running_and_exclusions_lapse_or_are_cleared():
    healthy = History({"s": StageHistory((attempt(hosts="a", ended=2 * STRIKE_HALF_LIFE),))})
    strike = HostIncident(host="a", verdict="strike", reason="", weight=1)
    seen = Snapshot(
        history=fold([strike, HostIncident(host="b", verdict="exclude", reason="", until=100)], healthy)
    )
    assert judge_hosts(seen, 50)["a"].suspicion == 0.25
    assert [judge_hosts(seen, now)["b"].excluded for now in (50, 150)] == [True, False]
    seen = Snapshot(
        commands=OperatorCommands().followed_by([{"action": "clear", "names": ["a", "b"]}]),
        history=fold([HostIncident(host="b", verdict="exclude", reason="", last_command=1)], seen.history),
    )
    assert {host: record.excluded for host, record in judge_hosts(seen, 150).items()} == {"b": True}


@pytest.mark.parametrize(
    ("fields", "action", "counts"),
    [
        ({}, "finish", False),
        ({"interruption": ("stopped", "")}, "finish", False),
        ({"missing": "x", "progressed": True}, None, False),
        ({"missing": "x"}, None, True),
        ({"exit_code": 75}, None, True),
        ({"exit_code": 1, "interruption": ("walltime", "")}, "handover", False),
        ({"has_outputs": False, "trains": True, "interruption": ("walltime", "")}, "handover", False),
        ({"has_outputs": False, "diagnosis": Diagnosis("software", Cause.SOFTWARE, "")}, None, True),
        ({"diagnosis": Diagnosis("software", Cause.SOFTWARE, "")}, "finish", False),
        ({"exit_code": 1, "scheduler_was_away": True}, "relaunch", False),
    ],
)
def test_when_a_stage_is_done(fields, action, counts):
    verdict = classify_attempt(
        AttemptFacts(**{"exit_code": 0, "diagnosis": Diagnosis("none", Cause.NONE, ""), **fields})
    )
    assert (verdict.decision and verdict.decision.action, verdict.counts) == (action, counts)


@pytest.mark.parametrize(
    ("command", "trusted"),
    [
        (None, True),
        (("/env/bin/python3.11", "t.py"), True),
        ("python t.py --name 'a;b' > log 2>&1\n", True),
        ("source env.sh\ncd x; A=1 exec torchrun \\\n t.py", True),
        ("./prepare && python t.py", True),
        (("bash", "-c", "python t.py; true"), False),
        ("./run.sh", False),
        ("python t.py || true", False),
        ("python t.py | python filter.py", False),
        ("python t.py; python report.py", False),
        ("python t.py &", False),
        ("python 'unclosed", False),
    ],
)
def test_whose_exit_code_it_is(command, trusted):
    assert ends_as_its_trainer(command) == trusted


@pytest.mark.parametrize(
    ("statuses", "has_passed", "its_fault"), [([1], False, True), ([127], True, True), ([1], True, False)]
)
def test_whether_the_probe_or_the_host_is_at_fault(statuses, has_passed, its_fault):
    assert is_the_probes_fault(statuses, has_passed) == its_fault


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 3), st.sampled_from([None, 100])
)
def test_retention_keeps_the_newest_the_needed_and_one_to_roll_back_to(gaps, keep, keep_every):
    steps, kept = list(itertools.accumulate(gaps)), set()
    needed = set(steps[3:4])
    for count, step in enumerate(steps, 1):
        kept.add(step)
        assert deletable(RetentionFacts(kept, None, keep_every, needed)) == []
        kept -= set(deletable(RetentionFacts(kept, keep, keep_every, needed)))
        milestones = {old for old in steps[:count] if keep_every and old % keep_every == 0}
        assert kept >= {*steps[:count][-keep:], *(needed & set(steps[:count])), *milestones}
        assert min(kept) <= max(steps[0], step - ROLLBACK_STEPS)
        assert len(kept - milestones - needed) <= keep + 3


def rolled_back(fall, cure):
    fields = {name: value for name, value in vars(fall).items() if name not in ("is_rise", "suspects")}
    return RollbackOrdered(**fields, trusted=fall.to_step, replay=cure.replay, skip=cure.skip)


def test_a_replay_tells_the_data_from_the_host():
    first = Divergence(73, 70, "", origin_step=73, host="a")
    cure = plan_rollback(first, [], [50], 3, can_replay=True)
    assert (cure.replay, cure.skip, cure.exclude) == (True, None, None)
    earlier = [rolled_back(first, cure)]
    moved, stayed = (plan_rollback(Divergence(73, 70, "", 73, host), earlier, [50], 3, True) for host in "ba")
    assert (moved.skip, moved.exclude, stayed.skip, stayed.exclude) == ((73, 73), None, None, "a")
    assert plan_rollback(Divergence(900, 890, ""), earlier * 3, [50], 3, True).replay


def test_a_checkpoint_that_diverges_at_once_is_gone_past():
    fall = Divergence(30, 20, "")
    assert (
        plan_rollback(
            fall, [rolled_back(fall, plan_rollback(fall, [], [10, 20], 3, False))], [10, 20], 3, False
        ).to_step
        == 10
    )


@pytest.mark.parametrize("late", [0, 1])
def test_the_cost_of_a_save_is_read_from_the_log(late):
    times = itertools.accumulate(1 + 7 * (step % 10 == late) for step in range(2, 60))
    points = [Point(moment, step, 1.0, None) for step, moment in enumerate(times, 2)]
    assert infer_save_cost(points, range(10, 60, 10)) == 7
    assert infer_save_cost(points, []) is None


def test_a_launcher_that_refuses_what_has_trained_is_waited_for_and_then_left():
    refusal = Diagnosis("software", Cause.SOFTWARE, 'The program failed: "srun: Unable to create step"')
    attempts, actions = [attempt(step=5)], []
    while "handover" not in actions:
        verdict = classify_attempt(
            AttemptFacts(1, refusal, refusals=earlier_refusals([*attempts, attempt()]))
        )
        assert not verdict.counts
        attempts.append(attempt(scope=verdict.diagnosis.scope))
        actions.append(verdict.decision.action)
    assert actions == ["relaunch"] * 4 + ["handover"]
    assert earlier_refusals([*attempts, replace(attempt(), slot=2)]) == 0
    assert earlier_refusals([attempt(), attempt()]) is None
    assert earlier_refusals([attempt(step=5), replace(attempt(), revision=2)]) is None

"""The watchdog and the naming of culprits, on a clock that costs nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.journal.events import HostIncident
from campaign.journal.fold import fold
from campaign.journal.history import AttemptRecord, History, StageHistory
from campaign.journal.snapshot import Snapshot
from campaign.policy.diagnose import Observations, RankExit, diagnose
from campaign.policy.hang_attribution import RankState, Stragglers, holding_up
from campaign.policy.hosts import judge_hosts
from campaign.policy.watchdog import MAX_BAR_SECONDS, Watchdog
from campaign.spec.stage import WatchdogSettings

WAITING = RankState("a", "0", {"0": 6}, waiting=True, busy=True)


def ranks(**second):
    return [WAITING, RankState("b", "1", {"0": 5}, **second)]


def training(**limits):
    watchdog = Watchdog(WatchdogSettings(**limits))
    for step in range(1, 11):
        watchdog.saw_step(step, step)
    return watchdog


def first_kill(watchdog, seen, chatty=False):
    for now in range(11, 4000):
        if chatty:
            watchdog.saw_output(now)
        if watchdog.verdict(now, seen):
            return now
    return None


@pytest.mark.parametrize(
    ("seen", "at"),
    [
        (ranks(), 70),
        (ranks(stale=True, stack=["t.py:3 in save"]), 70),
        (ranks(busy=True), 1810),
        (ranks(stack=["t.py:9 in evaluate"]), 1810),
        (ranks(stack=["checkpoint.py:9 in checkpoint", "eval_frame.py:1 in forward"]), 70),
        (ranks(stack=["t.py:9 in validate"]), 1810),
        (ranks(stack=["trainer.py:9 in _save_checkpoint"]), 1810),
        (ranks(stack=["t.py:9 in validate_batch", "t.py:20 in save_metrics"]), 70),
        (ranks(stack=["eval_frame.py:1 in compile_wrapper", "t.py:2 in _maybe_log_save_evaluate"]), 70),
        (ranks(awaits=0), 1810),
        (ranks(awaits=5000), 70),
        (None, 1810),
    ],
)
def test_the_learned_limit_ignores_chatter_and_stretches_for_work(seen, at):
    assert first_kill(training(), seen, chatty=True) == at


def test_only_the_first_save_is_waited_for_and_then_its_length_is_known():
    watchdog = training()
    watchdog.saw_phase("save")
    assert watchdog.verdict(300, ranks()) is None
    watchdog.saw_checkpoint(310)
    watchdog.saw_step(311, 11)
    watchdog.saw_phase("save")
    assert first_kill(watchdog, ranks()) == 311 + 3 * 300


def test_an_evaluation_before_the_first_step_is_not_the_first_evaluation():
    watchdog = Watchdog(WatchdogSettings())
    watchdog.saw_phase("evaluation")
    for step in range(1, 11):
        watchdog.saw_step(step, step)
    watchdog.saw_phase("evaluation")
    assert first_kill(watchdog, ranks()) == 1810


def test_work_in_bursts_or_a_growing_save_restarts_the_limit():
    busy, writing = training(), training()
    for now in range(70, 500, 5):
        if now % 50 == 20:
            writing.saw_write(now)
        assert writing.verdict(now, ranks()) is None
        assert busy.verdict(now, ranks(busy=now % 50 == 20)) is None
    assert first_kill(busy, ranks()) == first_kill(writing, ranks()) == 470 + 60


@pytest.mark.parametrize(
    ("steps", "has_loss", "at"), [(2, False, None), (2, True, 1802), (3, True, 63), (10, False, 70)]
)
def test_the_limit_is_learned_only_from_what_looks_like_training(steps, has_loss, at):
    watchdog = Watchdog(WatchdogSettings())
    for step in range(1, steps + 1):
        watchdog.saw_step(step, step, has_loss)
    assert first_kill(watchdog, ranks(), chatty=True) == at


def live_through(pause, steps, progressed=False, **wedged):
    """Each attempt pauses at the next of `steps`, on a new host. Returns their pauses and who is suspect."""
    attempts, strikes = [], []
    for number, last in enumerate(steps, 1):
        watchdog, host = Watchdog.after(attempts, WatchdogSettings()), f"n{number}"
        for step in range(1, last + 1):
            watchdog.saw_step(step - last, step)
        killed = next((now for now in range(pause) if watchdog.verdict(now, ranks(**wedged))), None)
        if killed:
            strikes.append(
                HostIncident(stage="s", attempt=number, host=host, verdict="strike", reason="", weight=1)
            )
        else:
            watchdog.saw_step(pause, last + 1)
        seen = {
            "longest_gap": watchdog.longest_pause,
            "timed_out_after": watchdog.timed_out_after,
            "step": last,
        }
        attempts.append(
            AttemptRecord(number, 1, 1, 1, "1", (host,), 0, 0, progressed=progressed, blame=(host,), **seen)
        )
        history = fold(strikes, History({"s": StageHistory(tuple(attempts))}))
        yield killed, sorted(judge_hosts(Snapshot(history=history), 0))


def test_a_pause_that_comes_again_at_its_step_is_waited_for_and_the_strike_withdrawn():
    assert list(live_through(400, [7, 7, 14])) == [(60, ["n1"]), (None, []), (None, [])]


def test_a_wedge_at_one_step_on_any_host_is_waited_out_once_and_is_no_hosts_fault():
    assert list(live_through(9999, [7, 7, 7])) == [(60, ["n1"]), (1800, []), (60, [])]


@pytest.mark.parametrize(("progressed", "kills"), [(False, [60, 60, None]), (True, [60, 60, 120, 240, None])])
def test_pauses_at_ever_other_steps_are_given_more_time(progressed, kills):
    story = list(live_through(400, range(7, 7 + len(kills)), progressed))
    assert ([killed for killed, _ in story], story[-1][1]) == (kills, [])


def test_a_rank_that_has_stopped_responding_gets_no_benefit_of_the_doubt():
    assert list(live_through(400, [7, 7, 7], stale=True))[-1] == (60, ["n1", "n2", "n3"])


def test_set_limits_hold_and_zero_turns_them_off():
    assert first_kill(training(step=20), ranks(busy=True)) == 30
    assert first_kill(training(step=0), ranks()) is None
    assert first_kill(Watchdog(WatchdogSettings(startup=40)), [], chatty=True) == 40


def test_with_no_sign_of_progress_only_idle_output_counts():
    assert first_kill(Watchdog(WatchdogSettings()), []) == 1800
    assert first_kill(Watchdog(WatchdogSettings()), [], chatty=True) is None


def test_the_collectives_of_setting_up_are_not_training():
    for count, seen in ((8, ranks()), (600, [RankState("a", "0"), RankState("b", "1")])):
        watchdog = Watchdog(WatchdogSettings())
        watchdog.saw_collectives(5, count, ranks=2)
        assert first_kill(watchdog, seen) >= 1800


@given(st.floats(0.01, 1700), st.lists(st.floats(0.4, 1), min_size=1, max_size=40))
def test_a_steady_job_is_never_killed_however_slow(pace, shares):
    watchdog, now = Watchdog(WatchdogSettings()), 0
    for step, share in enumerate(shares):
        now += pace * share
        assert watchdog.verdict(now, ranks()) is None
        watchdog.saw_step(now, step)


def rank(host, waiting, **fields):
    return RankState(host, host, fields.pop("groups", {"0": 6}), waiting, **fields)


@pytest.mark.parametrize(
    ("seen", "culprits"),
    [
        ([rank("a", True), rank("b", False, groups={"0": 5}), rank("c", True)], "b"),
        ([rank("a", True), rank("b", False, stale=True), rank("c", False, groups={"0": 5})], "b"),
        (
            [
                rank("a", True, groups={"x": 2}),
                rank("b", True, groups={"x": 1, "y": 9}),
                rank("c", False, groups={"y": 8}),
            ],
            "c",
        ),
        ([rank("a", True, gone=True), rank("b", False, groups={"0": 5})], "b"),
        ([rank("a", True), rank("b", True)], ""),
        ([rank("a", False, stale=True, size=2)], ""),
        ([rank("a", False), rank("b", False)], ""),
        ([rank("a", True), rank("b", False), rank("c", False), rank("d", False)], ""),
    ],
)
def test_the_culprit_is_named_and_never_a_victim(seen, culprits):
    assert "".join(state.host for state in holding_up(seen)) == culprits


@pytest.mark.parametrize(
    ("slow", "named"), [(["b"] * 100, ["b"]), (["b"] * 25 + [None] * 75, []), (["a", "b", "c"] * 40, [])]
)
def test_a_straggler_has_to_keep_slowing_the_others(slow, named):
    stragglers = Stragglers()
    looks = ({host: 0.1 if late in (host, None) else 0.7 for host in "abc"} for late in slow)
    assert [host for now, waited in enumerate(looks) for host in stragglers.observe(now, waited)] == named


PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.9]:1"
NOTHING = Diagnosis("software", Cause.UNEXPLAINED, "")


@pytest.mark.parametrize(
    ("exits", "more", "blame"),
    [
        ([("a", -6, PEER), ("b", -9, "")], {}, "b"),
        ([("b", 134, ""), ("a", 1, PEER)], {}, "b"),
        ([("b", -11, ""), ("a", 1, PEER)], {}, ""),
        ([("b", -15, "")], {}, ""),
        ([("a", -9, ""), ("b", -9, "")], {}, ""),
        ([("b", -9, "")], {"log": Diagnosis("software", Cause.SOFTWARE, "out of memory")}, ""),
        ([("a", 1, PEER)], {"silent": ["c"]}, "c"),
        ([], {"silent": ["b", "c"], "isolated": True}, ""),
    ],
)
def test_exits_and_silence(exits, more, blame):
    endings = [RankExit(host, "abc".index(host), status, words) for host, status, words in exits]
    assert (
        "".join(diagnose(Observations("abc", 3, **{"log": NOTHING, "exits": endings, **more})).blame) == blame
    )


def evaluate(watchdog, start, seconds, every=5):
    """A bar advances while the ranks are idle. Returns when the attempt is ended, if it is."""
    for now in range(start, start + seconds, every):
        if watchdog.verdict(now, ranks()):
            return now
        watchdog.saw_bar(now)
    return None


@pytest.mark.parametrize("limits", [{}, {"step": 20}])
def test_a_bar_that_advances_is_no_hang_up_to_a_limit(limits):
    killed = evaluate(training(**limits), 15, 2 * MAX_BAR_SECONDS)
    assert killed == 10 + MAX_BAR_SECONDS + limits.get("step", 60)


def test_a_bar_that_stops_is_a_hang_and_a_long_evaluation_does_not_blunt_the_limit():
    stopped, finished = training(), training()
    assert evaluate(stopped, 15, 1000) is evaluate(finished, 15, 1000) is None
    finished.saw_step(1015, 11)
    assert (first_kill(stopped, ranks(), chatty=True), first_kill(finished, ranks())) == (1070, 1075)


def test_a_bar_before_the_first_step_stretches_only_the_default_startup():
    assert evaluate(Watchdog(WatchdogSettings(), expects_steps=True), 0, 4000) is None
    assert evaluate(Watchdog(WatchdogSettings(startup=100)), 0, 4000) == 100

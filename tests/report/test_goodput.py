from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.report.goodput import PARTS, JobTimes, account, milliseconds
from campaign.report.phases import AttemptTimes
from campaign.report.step_times import StepTime

NODES, SPARES, SAVE_EVERY = 4, 1, 200


def seconds(jobs):
    """Node-seconds by part."""
    parts = sum((job.parts for job in account(jobs).jobs), Counter())
    return {part: amount / 1000 for part, amount in parts.items()}


def alone(*attempts):
    return [JobTimes(None, attempts[0].started, attempts[-1].ended, 1, attempts=attempts)]


def steps(began, first, last):
    return [StepTime(began + step - first, step) for step in range(first + 1, last + 1)]


@st.composite
def lives(draw, log_every):
    """A simulated chain, each job on a clock of its own, and the truth about where its time went."""
    pace, startup = draw(st.sampled_from([0.25, 2])), draw(st.integers(1, 90))
    stall, tells = draw(st.sampled_from([0, 1, 20])), draw(st.booleans())
    lengths = draw(st.lists(st.integers(1, 700), min_size=1, max_size=5))
    finishes, jobs, truth, saved = draw(st.booleans()), [], Counter(), 0
    for number, length in enumerate(lengths, 1):
        started = 1e9 + 1e5 * number + draw(st.integers(-(10**6), 10**6))
        now, resumed, logged, committed = started + 5 + startup, saved, [], []
        finished = finishes and number == len(lengths)
        length = max(length, 400) if number == 1 else length  # one attempt has to show the pace
        last = resumed + length + (-length % SAVE_EVERY if finished else 0)
        for step in range(resumed + 1, last + 1):
            now += pace
            if log_every and step % log_every == 0:
                logged.append(StepTime(now, step))
            if step % SAVE_EVERY == 0:
                now, saved = now + stall, step
                committed.append(StepTime(now, step))
        dead = 0 if finished else draw(st.sampled_from([1, 600]))
        truth.update(useful=(saved - resumed) * pace, redone=(last - saved) * pace, hung=dead)
        truth.update(starting=5 + startup, saving=stall * len(committed))
        ending, told = "finished" if finished else "failed", stall * len(committed) * tells
        launch = AttemptTimes(
            number, started + 5, now + dead, NODES, ending, 1, resumed or None, logged, committed, told
        )
        jobs.append(JobTimes(started - 60, started, launch.ended, NODES + SPARES, attempts=[launch]))
    jobs = [replace(job, attempts=[replace(job.attempts[0], resumable=saved)]) for job in jobs]
    truth = {part: NODES * amount for part, amount in truth.items()}
    return jobs, truth | {"spare": sum(truth.values()) / NODES * SPARES}, pace, stall


@pytest.mark.parametrize("log_every", [1, 50, 0])
@settings(max_examples=40)
@given(data=st.data())
def test_the_account_is_as_near_the_truth_as_the_log_allows(log_every, data):
    jobs, truth, pace, stall = data.draw(lives(log_every))
    found = seconds(jobs)
    # A crash lies somewhere before the next mark, and may cover a save that came just before it.
    unknown = len(jobs) * NODES * ((log_every or SAVE_EVERY) * pace + stall)
    unseen_saves = 0 if log_every else truth["saving"]
    assert sum(found.values()) == pytest.approx(sum(truth.values()))
    assert found["spare"] == pytest.approx(truth["spare"])
    for part in PARTS:
        assert found.get(part, 0) == pytest.approx(truth[part], abs=unknown + unseen_saves), part
    if log_every:
        assert found["useful"] == pytest.approx(truth["useful"])


moments = st.floats(0, 1000)
marks = st.lists(st.builds(StepTime, moments, st.integers(0, 60)), max_size=12)
any_launch = st.builds(
    AttemptTimes,
    started=moments,
    ended=moments,
    nodes=st.integers(1, 9),
    generation=st.integers(1, 2),
    resumed_from=st.none() | st.integers(0, 60),
    logged=marks | marks.map(sorted),
    committed=marks,
    save_stall=st.just(0) | moments,
    expects_steps=st.booleans(),
    resumable=st.none() | st.integers(0, 60),
)
any_job = st.builds(
    JobTimes,
    submitted=st.none() | moments,
    started=st.none() | moments,
    ended=st.none() | moments,
    nodes=st.integers(1, 8),
    running=st.booleans(),
    attempts=st.lists(any_launch, max_size=3),
)


@settings(max_examples=150)
@given(st.lists(any_job, max_size=3))
def test_the_parts_are_the_whole_whatever_the_clocks_and_logs_say(jobs):
    numbers = iter(range(1, 100))
    jobs = [replace(job, attempts=[replace(a, number=next(numbers)) for a in job.attempts]) for job in jobs]
    for job, result in zip(jobs, account(jobs).jobs, strict=True):
        ran = job.started is not None and job.ended is not None
        lasted = max(0, milliseconds(job.ended) - milliseconds(job.started)) if ran else 0
        assert sum(result.parts.values()) == lasted * job.nodes
        assert min(result.parts.values(), default=0) >= 0
        assert result.queue_wait >= 0
        assert [span.end for span in result.spans[:-1]] == [span.start for span in result.spans[1:]]


def test_a_successor_waits_in_the_queue_only_once_its_predecessor_is_gone():
    jobs = [
        JobTimes(0, 100, 1000, 2),
        JobTimes(101, None, 500, 2),  # withdrawn while it was held
        JobTimes(501, 1030, 2000, 2),
        JobTimes(1031, 1990, 3000, 2, running=True),  # on a clock that is behind
        JobTimes(1991, None, 3500, 2),
    ]
    assert [job.queue_wait for job in account(jobs).jobs] == [100_000, 0, 30_000, 0, 0]


def test_of_the_jobs_that_never_started_only_the_first_waits():
    results = account([JobTimes(0, None, 70, 8), JobTimes(1, None, 70, 8)]).jobs
    assert [(job.queue_wait, job.parts.total()) for job in results] == [(70_000, 0), (0, 0)]


def test_a_rollback_takes_back_the_work_of_earlier_attempts():
    first = AttemptTimes(
        1, 0, 110, 1, "left", logged=steps(10, 0, 100), committed=[StepTime(50, 40), StepTime(110, 100)]
    )
    second = AttemptTimes(2, 110, 170, 1, "failed", resumed_from=100, logged=steps(120, 100, 150))
    third = AttemptTimes(3, 170, 340, 1, "finished", resumed_from=40, logged=steps(180, 40, 200))
    assert seconds(alone(first, second, third)) == {"starting": 30, "useful": 200, "redone": 110}


def test_with_every_checkpoint_set_aside_nothing_is_kept():
    first = AttemptTimes(1, 0, 50, 1, "left", logged=steps(10, 0, 40), committed=[StepTime(50, 40)])
    second = AttemptTimes(2, 50, 80, 1, "failed", resumed_from=40, logged=steps(60, 40, 60), resumable=None)
    assert seconds(alone(first, second)) == {"starting": 20, "redone": 60}


def test_a_rerun_takes_nothing_from_a_generation_that_finished():
    first = AttemptTimes(1, 0, 60, 1, "finished", logged=steps(10, 0, 50))
    second = AttemptTimes(2, 60, 120, 1, "finished", generation=2, logged=steps(70, 0, 50))
    assert seconds(alone(first, second)) == {"starting": 20, "useful": 100}


def test_a_save_that_comes_before_its_step_is_logged_is_found():
    logged = steps(10, 0, 49) + steps(66, 49, 100)
    launch = AttemptTimes(1, 0, 117, 1, "finished", logged=logged, committed=[StepTime(66, 50)])
    assert seconds(alone(launch)) == {"starting": 10, "useful": 100, "saving": 7}


def test_a_trainer_that_resumes_by_itself_is_followed():
    first = AttemptTimes(1, 0, 110, 1, "failed", logged=steps(10, 0, 100))
    second = AttemptTimes(2, 110, 160, 1, "finished", logged=steps(120, 80, 120))
    assert seconds(alone(first, second)) == {"starting": 20, "useful": 120, "redone": 20}


def test_a_progress_bar_that_shows_zero_before_it_resumes_is_still_starting():
    launch = AttemptTimes(
        1, 0, 60, 1, "finished", resumed_from=500, logged=[StepTime(2, 0), *steps(10, 500, 550)]
    )
    assert seconds(alone(launch)) == {"starting": 10, "useful": 50}


@pytest.mark.parametrize("number", [lambda step: step % 30, lambda step: 0], ids=["by epoch", "not at all"])
def test_steps_that_do_not_count_up_are_still_training(number):
    logged = [StepTime(10 + step, number(step)) for step in range(101)]
    launch = AttemptTimes(
        1, 0, 110, 1, "failed", logged=logged, committed=[StepTime(50, 40), StepTime(90, 80)], resumable=80
    )
    assert seconds(alone(launch)) == {"starting": 10, "useful": 80, "redone": 20}


@pytest.mark.parametrize(
    ("ending", "expects_steps", "part"),
    [
        ("finished", True, "useful"),
        ("running", False, "useful"),
        ("running", True, "starting"),
        ("failed", False, "redone"),
        ("failed", True, "starting"),
    ],
)
def test_an_attempt_that_shows_nothing(ending, expects_steps, part):
    assert seconds(alone(AttemptTimes(1, 0, 60, 1, ending, expects_steps=expects_steps))) == {part: 60}


def test_a_running_attempt_hangs_once_its_next_step_is_long_overdue():
    launch = AttemptTimes(1, 0, 62, 1, "running", logged=steps(10, 0, 50))
    assert seconds(alone(launch)) == {"starting": 10, "useful": 52}
    assert seconds(alone(replace(launch, ended=660)))["hung"] == pytest.approx(600, abs=1)

"""An adapter that counts the updates of a script's own loop, beside a log that has the total."""

import pytest

from campaign.logs.progress import Reading
from campaign.supervisor.step_source import StepSource
from campaign.supervisor.trainer_state import TrainerState

HELLO = {"kind": "hello", "name": "engine", "can": ["skip", "steps"], "counts": True}


def train(clock, logged, updates=200, seconds=0.05, batched=4, more_epochs=False):
    """`logged(update)` gives the step and the total that the script prints. Returns what the job hears."""
    trainer, heard = TrainerState(), []
    source = StepSource(trainer, [heard.append], [heard.clear], pytest.fail, pytest.fail)
    source.take_report(HELLO)
    for update in range(1, updates + 1):
        clock.sleep(seconds)
        if update % batched == 0:
            rows = [(step, 1.0, None) for step in range(update - batched + 1, update + 1)]
            source.take_report({"kind": "steps", "rows": rows})
        if line := logged(update):
            source.take_logged(Reading(line[0], 2.0, total=line[1], more_epochs=more_epochs))
    source.take_report(HELLO)  # as after a new connection
    return trainer, heard


@pytest.mark.parametrize(("seconds", "batched"), [(0.001, 20), (0.05, 4), (30, 1)])
@pytest.mark.parametrize(("every", "first"), [(1, 1), (1, 0), (25, 1)])
def test_a_log_that_agrees_gives_only_the_total(fake_clock, seconds, batched, every, first):
    def logged(update):
        return update % every == 0 and (update - 1 + first, 1000)

    trainer, heard = train(fake_clock, logged, seconds=seconds, batched=batched)
    assert [reading.step for reading in heard] == list(range(1, 201))
    assert (heard[-1].total, heard[-1].loss, trainer.can) == (1000, 1.0, {"skip", "steps"})


@pytest.mark.parametrize(("seconds", "batched"), [(0.05, 4), (30, 1)])
@pytest.mark.parametrize(
    ("logged", "last"),
    [
        pytest.param(lambda update: (2 * update, 1000), 400, id="micro-batches"),
        pytest.param(lambda update: update % 4 == 0 and (update // 4, 1000), 50, id="rounds"),
        pytest.param(lambda update: (500 + update, 1000), 700, id="resumed"),
    ],
)
def test_a_log_that_counts_otherwise_stays_the_source(fake_clock, seconds, batched, logged, last):
    trainer, heard = train(fake_clock, logged, seconds=seconds, batched=batched)
    assert {(reading.loss, reading.total) for reading in heard} == {(2.0, 1000)}
    assert (heard[-1].step, trainer.can) == (last, set())


def test_an_epochs_total_is_not_the_runs(fake_clock):
    _, heard = train(fake_clock, lambda update: (update % 50, 50), more_epochs=True)
    assert [(reading.step, reading.total) for reading in heard] == [(step, None) for step in range(1, 201)]


def test_the_last_step_is_known_before_the_adapter_reports_it(fake_clock):
    _, heard = train(fake_clock, lambda update: (update, 30), updates=30, batched=20, seconds=0.001)
    assert [(reading.step, reading.total) for reading in heard[-2:]] == [(20, 30), (30, 30)]

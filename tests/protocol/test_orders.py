"""Ranks take each order at one step, whichever of them sees it, and whatever fails."""

import concurrent.futures
import math
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from campaign.node.trainer import schedule
from campaign.node.trainer.job import TrainerJob

TOTAL = 200


class Ranks:
    """Threads with a sum over all of them, which breaks if their calls do not match."""

    def __init__(self, size):
        self.size, self.exchanges = size, 0
        self._barrier, self._parts = threading.Barrier(size, timeout=20), {}

    def add_up(self, rank, values):
        self._parts[rank] = values
        self._barrier.wait()
        sums = [sum(column) for column in zip(*self._parts.values(), strict=True)]
        self.exchanges += self._barrier.wait() == 0
        return sums

    def train(self, at_step=lambda rank, step, job: None, write=None, loss=lambda rank: 1.0):
        """Each rank's last step, whether it left, and the steps that it was told to save."""

        def one(rank):
            job, saves = TrainerJob("toy"), []
            run = job.new_run(None)
            can = {"steps", "save", "skip"}
            run.begin(0, TOTAL, leader=rank == 0, add_up=lambda values: self.add_up(rank, values), can=can)
            for step in range(1, TOTAL + 1):
                at_step(rank, step, job)
                try:
                    if run.step(step, loss(rank)):
                        saves.append(step)
                        run.save(step, f"step-{step}", lambda path: (write or save)(rank, path))
                except SystemExit as leaving:
                    return step, leaving.code, saves
            return TOTAL, None, saves

        with concurrent.futures.ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(one, range(self.size)))


def save(rank, path):
    os.makedirs(path, exist_ok=True)
    Path(path, str(rank)).touch()


@pytest.fixture
def attempt(tmp_path, monkeypatch, reports):
    def prepare(**keys):
        folders = {"folder": str(tmp_path), "claims": str(tmp_path / "claims")}
        reports.use(monkeypatch, **folders, owner="a/1", orders_saves=True, **keys)

    monkeypatch.setenv("CAMPAIGN_CHECKPOINTS", str(tmp_path / "saved"))
    monkeypatch.setenv("CAMPAIGN_STOP_FILE", str(tmp_path / "stop"))
    prepare()
    return prepare


def saved(tmp_path):
    folder = tmp_path / "saved/_ordered"
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))


@pytest.mark.parametrize("seed", range(12))
def test_all_ranks_save_and_leave_at_one_step(attempt, tmp_path, seed):
    chance = random.Random(seed)
    size, asked_at = chance.randint(1, 5), chance.randint(1, 150)
    asker = chance.randrange(size)
    results = Ranks(size).train(lambda rank, step, job: (rank, step) == (asker, asked_at) and stop(tmp_path))
    step = results[0][0]
    assert results == [(step, 75, [step])] * size
    assert asked_at - 1 <= step + 20 <= asked_at + 60  # ranks run apart between two exchanges
    assert saved(tmp_path) == [f"step-{step}/{rank}" for rank in range(size)]


def stop(tmp_path):
    (tmp_path / "stop").touch()


@pytest.mark.parametrize("seed", range(6))
def test_an_error_on_one_rank_makes_all_step_aside_and_train_on(attempt, tmp_path, reports, seed):
    chance = random.Random(seed)
    victim, at = chance.randrange(3), chance.randint(1, 100)

    def at_step(rank, step, job):
        with job.guard("count"):
            assert (rank, step) != (victim, at)
        if step == 160:
            stop(tmp_path)

    assert Ranks(3).train(at_step) == [(TOTAL, None, [])] * 3
    assert reports.of_kind("aside")


def test_a_save_that_fails_on_one_rank_is_not_kept_and_nobody_leaves(attempt, tmp_path):
    def write(rank, path):
        save(rank, path)
        if rank == 1:
            raise OSError("No space left on device")

    stop(tmp_path)
    assert Ranks(2).train(write=write) == [(TOTAL, None, [1])] * 2
    assert saved(tmp_path) == []


def test_every_step_is_reported_with_the_mean_loss_in_few_exchanges(attempt, reports):
    attempt(skip=[[7, 8]], save_at=[33])
    ranks = Ranks(3)
    assert ranks.train(loss=lambda rank: [1.0, None, 4.0][rank]) == [(TOTAL, None, [33])] * 3
    rows = [row for report in reports.of_kind("steps") for row in report["rows"]]
    assert rows == [[step, None if step in (7, 8) else 2.5, None] for step in range(1, TOTAL + 1)]
    assert ranks.exchanges < TOTAL


def test_one_slow_step_does_not_make_a_trainer_leave_early(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(schedule, "time", SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0]))
    monkeypatch.setenv("CAMPAIGN_DEADLINE", "3600")
    plan, gaps = schedule.SaveSchedule(None, None, leader=True), iter([1300, 10, 10, 1000])
    while now[0] == 0 or not plan.should_stop():
        now[0] += next(gaps, 10)
    assert now[0] == 3580


def test_a_quick_first_step_does_not_put_off_the_next_look_for_orders(attempt, tmp_path):
    ((step, code, _),) = Ranks(1).train(lambda rank, step, job: step == 2 and stop(tmp_path))
    assert (step <= 3, code) == (True, 75)


def test_a_nan_on_any_rank_shows(attempt, reports):
    Ranks(2).train(loss=lambda rank: [1.0, math.nan][rank])
    assert math.isnan(reports.of_kind("steps")[0]["rows"][0][1])

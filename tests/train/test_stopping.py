"""Leaving when asked, and being killed without warning."""

import itertools
import os
import random
import re
import signal
import threading
import time

import pytest
import torch
from torch import nn

from campaign.train import Checkpointer, setup
from tests.train.ranks import Job
from tests.train.toy import Toy, names

pytestmark = pytest.mark.torch

KILLS = int(os.environ.get("CHECKPOINT_KILLS", 25))


def ask_one_rank_to_stop(how):
    toy = Toy()
    for step in toy.checkpointer.steps(50):
        toy.advance()
        if step == 3 and how == "file" and toy.rank == 0:
            open(os.environ["CAMPAIGN_STOP_FILE"], "w").close()
        elif step == 3 and how != "file" and toy.rank == 1:
            signal.raise_signal(getattr(signal, how))


@pytest.mark.parametrize("how", ["file", "SIGTERM", "SIGUSR1"])
def test_all_ranks_save_the_same_step_and_exit_75(tmp_path, how):
    env = {"CAMPAIGN_CHECKPOINTS": tmp_path / "saved", "CAMPAIGN_STOP_FILE": tmp_path / "stop"}
    assert Job(2, ask_one_rank_to_stop, how, env=env).join() == [75, 75]
    assert names(tmp_path / "saved") == ["step-3"]


def test_it_leaves_while_another_step_and_a_save_still_fit(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setenv("CAMPAIGN_DEADLINE", "1000")

    def train():
        for _ in Checkpointer(nn.Linear(1, 1), folder=tmp_path).steps(50):
            now[0] += 100

    with pytest.raises(SystemExit, match="75"):
        train()
    assert names(tmp_path) == ["step-8"]

    (moved := tmp_path / "deadline").write_text("2000\n")
    monkeypatch.setenv("CAMPAIGN_DEADLINE_FILE", str(moved))
    with pytest.raises(SystemExit, match="75"):
        train()
    assert "step-18" in names(tmp_path)


def test_a_signal_in_the_last_step_lets_the_run_finish_and_reaches_the_programs_handler(tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: heard.append(True))
    with Checkpointer(nn.Linear(1, 1), folder=tmp_path) as checkpointer:
        for _ in checkpointer.steps(1):
            signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, before) is handler
    assert (heard, names(tmp_path)) == ([True], ["step-1"])


def save_until_killed(folder, victim, saves, delay):
    """Every value is the step's number, so that a mix of two steps shows."""
    rank = setup().rank
    model = nn.ParameterList(torch.zeros(20_000) for _ in range(4)).requires_grad_(False)
    own = {"step": 0}
    checkpointer = Checkpointer(model, state={"own": own}, folder=folder, keep=2)
    start = checkpointer.load()
    whole = own["step"] == start and all((each == start).all() for each in model)
    print(f"start {start} whole {whole}", flush=True)
    torch.distributed.barrier()  # no rank dies before the other has said so too
    for step in itertools.count(start + 1):
        own["step"] = step
        for each in model:
            each.fill_(step)
        checkpointer.save(step)
        if step == start + saves and rank == victim:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


@pytest.mark.slow
def test_sigkill_during_saves_never_tears_or_loses_a_checkpoint(tmp_path):
    chance, committed, torn = random.Random(0), 0, 0
    for kill in itertools.count():
        if kill >= KILLS and committed >= 200:
            break
        victim = chance.randrange(2)
        env = {"CAMPAIGN_NODE_LOCAL": tmp_path / "local" if kill % 2 else ""}
        saves = chance.randint(1, max(2, 400 // KILLS))
        job = Job(2, save_until_killed, tmp_path / "saved", victim, saves, chance.uniform(0, 0.03), env=env)
        job.processes[victim].join(120)
        assert job.kill()[victim] == -signal.SIGKILL, job.log(victim)

        starts = [re.search(r"start (\d+) whole (\w+)", job.log(rank)).groups() for rank in range(2)]
        assert starts[0] == starts[1]
        assert starts[0][1] == "True"
        assert int(starts[0][0]) >= committed
        assert "passing over" not in job.log()
        committed = max([committed, *map(int, re.findall(r"saved step-(\d+)", job.log()))])
        torn += any((tmp_path / "saved").glob(".partial-*"))
    print(f"{kill} kills, {torn} of them with a checkpoint half written, over {committed} commits")
    assert torn

"""A user's loop with the guard: where a NaN began, and what a replay changes."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from campaign.logs.progress import ProgressReader, Reading
from campaign.train import Guard
from tests.train.ranks import Job
from tests.train.toy import Toy

pytestmark = pytest.mark.torch


def spoil_rank_one(folder, wrap, what):
    toy = Toy(wrap, folder=folder)
    os.environ["CAMPAIGN_HOST"] = f"host-{toy.rank}"
    guard = Guard(toy.model)
    for step in (1, 2, 3):
        guard.begin(step)
        loss = toy.model(torch.randn(4, 5)).square().mean()
        if (step, toy.rank, what) == (2, 1, "loss"):
            loss = loss * math.inf
        elif (step, toy.rank) == (2, 1):
            loss.register_hook(lambda gradient: gradient * math.nan)
        loss.backward()
        guard.report(step, loss, nn.utils.clip_grad_norm_(toy.model.parameters(), 1))
        toy.optimizer.step()
        toy.optimizer.zero_grad()


@pytest.mark.parametrize(("wrap", "what"), [("ddp", "loss"), ("ddp", "gradient"), ("fsdp", "gradient")])
def test_all_ranks_stop_and_only_the_first_to_go_bad_says_so(tmp_path, reports, wrap, what):
    job = Job(2, spoil_rank_one, tmp_path / "saved", wrap, what, env=reports.env)
    assert all("NaN or infinite at step 2" in line for line in job.errors())
    assert reports.of_kind("not-finite") == [{"kind": "not-finite", "step": 2, "host": "host-1"}]
    assert [report["rows"][0][0] for report in reports.of_kind("steps")] == [1, 2]


def test_its_lines_are_read_as_steps_and_its_notes_are_not(reports, monkeypatch, capsys):
    reports.use(monkeypatch, skip=[[2, 2]], replay=[[3, 3]])
    guard, modes = Guard(), []
    for step in (1, 2, 3, 4):
        if not guard.begin(step).skip:
            guard.report(step, torch.tensor(step / 2), 0.25, log=step < 4)
        modes.append(torch.are_deterministic_algorithms_enabled())
    assert modes == [False, False, True, False]
    readings = ProgressReader().feed(capsys.readouterr().out.encode())
    assert readings == [Reading(1, 0.5, 0.25), Reading(3, 1.5, 0.25)]


def test_a_replay_leaves_an_xpus_kernels_alone(reports, monkeypatch, capsys):
    reports.use(monkeypatch, replay=[[1, 1]])
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    Guard().begin(1)
    assert not torch.are_deterministic_algorithms_enabled()
    assert capsys.readouterr().out == "replaying steps 1 to 1\n"


def test_a_replay_on_cuda_is_strict_in_attention_alone(reports, monkeypatch):
    """The CPU's fused kernel stands in for CUDA's."""
    strict = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not torch.is_deterministic_algorithms_warn_only_enabled() and "attention" in operation.name():
                strict.add(operation.name())
            elif "mul" in operation.name():
                assert torch.is_deterministic_algorithms_warn_only_enabled()
            return operation(*args, **(kwargs or {}))

    reports.use(monkeypatch, replay=[[1, 1]])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    guard, attention = Guard(), nn.functional.scaled_dot_product_attention
    guard.begin(1)
    with Watch():
        inputs = torch.ones(3, 1, 2, 4, 8, requires_grad=True) * 2
        (nn.functional.scaled_dot_product_attention(*inputs) * 2).sum().backward()
    guard.close()
    assert sorted(name.endswith("backward") for name in strict) == [False, True]
    assert nn.functional.scaled_dot_product_attention is attention


@pytest.mark.parametrize("why", ["loss scaling", "guard off"])
def test_an_overflow_may_be_only_logged(reports, monkeypatch, capsys, why):
    reports.use(monkeypatch, guard=why != "guard off")
    Guard(loss_scaling=why == "loss scaling").report(1, 2.0, math.inf)
    assert capsys.readouterr().out == "step: 1  loss: 2  grad_norm: inf\n"
    assert reports.of_kind("not-finite") == []


@pytest.mark.parametrize(("hosts", "on_a_host", "per_share"), [(2, 1, 1), (3, 4, 1), (2, 12, 2), (4, 2, 4)])
def test_in_a_replay_every_share_goes_to_another_host(reports, monkeypatch, hosts, on_a_host, per_share):
    size = hosts * on_a_host
    reports.use(monkeypatch, replay=[[2, 2]])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_a_host))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: size)
    before, during = [], []
    for rank in range(size):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        guard = Guard(ranks_per_share=per_share)
        before.append((guard.begin(1).share, rank // on_a_host))
        during.append((guard.begin(2).share, rank // on_a_host))
        guard.close()
    assert sorted(share for share, _ in during) == [share for share, _ in before]
    assert not set(before) & set(during)


def test_the_settings_of_another_version_of_the_protocol_are_not_followed(reports, monkeypatch):
    reports.use(monkeypatch, version=2, skip=[[1, 1]])
    assert not Guard().begin(1).skip
    assert reports.of_kind("hello") == []


LOOP = """
import json, os, torch
from campaign.train import Checkpointer, Guard

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
guard, trained = Guard(model), {"steps": []}
with Checkpointer(model, optimizer, {"trained": trained}, every_steps=3) as checkpointer:
    for step in checkpointer.steps(12):
        if guard.begin(step).skip:
            continue
        loss = model(torch.randn(8, 4)).tanh().square().mean()
        loss.backward()
        guard.report(step, loss)
        optimizer.step()
        optimizer.zero_grad()
        trained["steps"] = [*trained["steps"], step]
        if step == 5:
            model.weight.data *= 1e6  # finite, and so is every loss after it
json.dump(trained, open(os.environ["CAMPAIGN_OUTPUT_RESULT"], "w"))
"""


@pytest.mark.slow
def test_a_failed_probe_is_rolled_back_replayed_and_skipped(project, tmp_path):
    (project.folder / "loop.py").write_text(LOOP)
    stage = {"command": "python loop.py", "outputs": {"result": "metrics"}}
    project.write({"train": stage}, site={"name": "local", "node_local": str(tmp_path / "local")})
    attempts = project.run()["stages"]["train"]["attempts"]

    assert [attempt["action"] for attempt in attempts] == ["rollback", "rollback", "finish"]
    assert "step 6 failed its probe: the norm of the weights" in attempts[0]["reason"]
    assert project.result()["steps"] == [1, 2, 3, 7, 8, 9, 10, 11, 12]
    log = project.cli("logs", "train").stdout
    assert "replaying steps 4 to 6" in log
    assert "did not come back" not in log
    assert log.count("and 0.000 MB from the shared one") == 2
    assert not list((tmp_path / "local").rglob("*.distcp"))

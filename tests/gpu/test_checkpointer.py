"""The checkpointer and the guard's replay, with their tensors on the device."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from campaign.train import Checkpointer, Guard, setup
from tests.support.trainer_reports import settings
from tests.train.ranks import Job

pytestmark = [pytest.mark.gpu, pytest.mark.torch]


def train(folder, wrap, total):
    """Dropout draws on the device, and each update overwrites the weights right behind a save."""
    runtime = setup()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 2048), nn.Dropout(0.2), nn.Linear(2048, 1)).to(runtime.device)
    if wrap == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh(runtime.device.type, (runtime.world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(runtime.rank + 1)
    with Checkpointer(model, optimizer, folder=folder, every_steps=1, keep=2) as checkpointer:
        for _ in checkpointer.steps(total):
            model(torch.randn(16, 512, device=runtime.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]


def whole_and_resumed(folder, wrap):
    train(folder / "resumed", wrap, 3)
    return train(folder / "whole", wrap, 6), train(folder / "resumed", wrap, 6)


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_a_resumed_run_is_bit_identical(tmp_path, device, ranks, wrap):
    job = Job(ranks, whole_and_resumed, tmp_path, wrap, env={"CAMPAIGN_DEVICE": device})
    whole, resumed = job.results()[0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert f"resumed from {tmp_path}/resumed/step-3" in job.log()


def attention_gradients_in_a_replay():
    os.environ |= settings(replay=[[1, 2]])
    device, guard, gradients = setup().device, Guard(), []
    for step in (1, 2):
        guard.begin(step)
        torch.manual_seed(0)
        inputs = torch.randn(3, 1, 4, 2048, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
        nn.functional.scaled_dot_product_attention(*inputs, is_causal=True).square().sum().backward()
        gradients.append(inputs.grad.float().cpu())
        torch.histc(gradients[-1].to(device))  # has no deterministic kernel on CUDA, and must only warn
    return gradients, torch.are_deterministic_algorithms_enabled()


def test_a_replay_repeats_attentions_gradients_except_on_an_xpu(device):
    job = Job(1, attention_gradients_in_a_replay, env={"CAMPAIGN_DEVICE": device})
    (first, second), is_deterministic = job.results()[0]
    assert is_deterministic == (device != "xpu")
    assert torch.equal(first, second) or device == "xpu"

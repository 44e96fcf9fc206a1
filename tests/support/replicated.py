"""A loop with every kind of state under DDP or HSDP, which strikes itself at a chosen phase of a step.

Its argument is JSON. `faults` has an entry for each attempt: the ranks, a step, a phase and what happens.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from campaign.node.trainer import failure_save
from campaign.train import Checkpointer, setup, survivor_writer

options = json.loads(sys.argv[1])
rank, attempt, step = setup().rank, int(os.environ["CAMPAIGN_ATTEMPT"]), 0
faults = options.get("faults", [])[attempt - 1 : attempt]


def reach(phase):
    for ranks, at, where, what in (fault for each in faults for fault in each):
        if rank in ranks and where == phase and at in (step, None):
            if what == "raise":
                raise ValueError("a bad batch")
            if what == "flip":
                next(model.parameters()).data.view(torch.int32).view(-1)[0] ^= 1
            elif what == "decay":
                next(model.parameters()).data.mul_(0.5)
            elif what == "nan":
                raise FloatingPointError(f"the loss or its gradient is NaN or infinite at step {step}")
            elif what == "stick":
                print("stuck", flush=True)
                time.sleep(1000)
            else:
                os.kill(os.getpid(), getattr(signal, what))


def write_shard(*arguments, write=survivor_writer.write_shard):
    reach("write")
    return write(*arguments)


survivor_writer.write_shard = write_shard
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
if options["wrap"] == "hsdp":
    grid = (dist.get_world_size() // 2, 2)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", grid, mesh_dim_names=("copy", "shard")))
    model[1].momentum = 0  # only DDP gives every rank the first one's running means
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
data = {"seen": 0}
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(rank + 1)


class Wrapper(torch.optim.Optimizer):
    """Like Accelerate's, it passes all on and has no hooks of its own."""

    def __init__(self, inner):
        self.optimizer = inner

    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


failure_save.BARRIER_SECONDS = options.get("patience", failure_save.BARRIER_SECONDS)
optimizer.register_step_pre_hook(lambda *_: reach("gradients"))
with Checkpointer(
    model,
    Wrapper(optimizer) if "cursor" in options else optimizer,
    {"scheduler": scheduler, "data": data},
    every_steps=options.get("every"),
    files={"notes.txt": b"of rank 0"} if rank == 0 else {},
    check=lambda: attempt != options.get("refuses_in"),
) as checkpointer:
    for number, step in enumerate(checkpointer.steps(options["steps"])):
        if number == 0:
            optimizer.register_step_pre_hook(lambda *_: reach("barrier"))
        data["seen"] += rank + 1
        inputs = torch.randn(4, 5) + random.random() + np.random.rand() + data["seen"] / 100
        loss = model(inputs).sub(1).square().mean()
        reach("forward")
        loss.backward()
        if [rank, step] != options.get("skips"):
            optimizer.step()
        if "skips" in options:
            dist.barrier()
        reach("update")
        optimizer.zero_grad()
        scheduler.step()
        if "cursor" in options and (step + rank) % 2:
            data["cursor"] = step
        if rank == 0:
            print(f"step: {step}  loss: {1 / step:.5f}", flush=True)

digest = hashlib.sha256()
for tensor in model.state_dict().values():
    digest.update((tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).numpy().tobytes())
if rank == 0:
    with open(os.environ["CAMPAIGN_OUTPUT_RESULT"], "w") as file:
        json.dump(
            {"digest": digest.hexdigest(), "nccl": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")}, file
        )

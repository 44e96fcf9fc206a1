"""A small training run that uses every kind of state."""

import hashlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from campaign.train import Checkpointer, setup


class Toy:
    def __init__(self, wrap="fsdp", optimizer=torch.optim.AdamW, width=7, **options):
        self.rank = setup().rank if "RANK" in os.environ else 0
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(width) if wrap == "ddp" else nn.LayerNorm(width)
        self.model = nn.Sequential(nn.Linear(5, width), norm, nn.Dropout(0.2), nn.Linear(width, 1))
        if wrap == "hsdp":
            grid = (dist.get_world_size() // 2, 2)
            fully_shard(self.model, mesh=dist.init_device_mesh("cpu", grid, mesh_dim_names=("copy", "shard")))
        elif dist.is_initialized() and wrap == "fsdp":
            fully_shard(self.model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        elif dist.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.data = {"seen": 0}
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(self.rank + 1)
        state = {"scheduler": self.scheduler, "data": self.data}
        self.checkpointer = Checkpointer(self.model, self.optimizer, state, **options)

    def advance(self):
        self.data["seen"] += self.rank + 1
        inputs = torch.randn(4, 5) + random.random() + np.random.rand() + self.data["seen"] / 100
        self.model(inputs).sub(1).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def train(self, total):
        with self.checkpointer:
            for _ in self.checkpointer.steps(total):
                self.advance()
        return self.digest()

    def digest(self):
        """Of the whole weights and optimizer state, however they are sharded."""
        moments = [
            state[key] for state in self.optimizer.state_dict()["state"].values() for key in sorted(state)
        ]
        digest = hashlib.sha256()
        for tensor in [*self.model.state_dict().values(), *moments]:
            digest.update((tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).numpy().tobytes())
        return digest.hexdigest()


def names(folder):
    return sorted(os.listdir(folder))


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)

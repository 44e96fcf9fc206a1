"""How the ranks divide the model and the batch."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from campaign.base.errors import BadInput
from campaign.train import Runtime

Number = TypeVar("Number", int, float)


class Layout:
    """A grid of replicas x shards x tensor_parallel. Neighbours on the last axis see the same data."""

    def __init__(self, runtime: Runtime, tensor_parallel: int, shards: int | None) -> None:
        self.device, self.world_size, self.tensor_parallel = (
            runtime.device,
            runtime.world_size,
            tensor_parallel,
        )
        if self.world_size % tensor_parallel:
            raise BadInput(
                f"tensor_parallel is {tensor_parallel}, which does not divide {self.world_size} ranks"
            )
        self.data_size = self.world_size // tensor_parallel
        self.data_rank = runtime.rank // tensor_parallel  # in a replay, the loop sets another rank's
        self.shards = min(shards or self.data_size, self.data_size)
        if self.data_size % self.shards:
            raise BadInput(f"shards is {shards}, which does not divide {self.data_size} data-parallel ranks")
        self.replicas = self.data_size // self.shards
        self.data_mesh: DeviceMesh | None = None  # None for one process, which needs no sharding
        self.tensor_mesh: DeviceMesh | None = None
        if self.world_size > 1:
            self._make_meshes()

    def __str__(self) -> str:
        grid = f"{self.replicas} replicas x {self.shards} shards x {self.tensor_parallel} tensor-parallel"
        return (
            f"{self.world_size} {self.device.type} ranks ({grid})"
            if self.data_mesh
            else f"1 {self.device.type} rank"
        )

    def share(self, count: int) -> range:
        """This rank's part of `count` items. Parts differ by at most one, and may be empty."""
        return range(
            -(-count * self.data_rank // self.data_size), -(-count * (self.data_rank + 1) // self.data_size)
        )

    def total(self, values: Sequence[Number]) -> list[Number]:
        """Sums over the data-parallel ranks."""
        if self.world_size == 1:
            return list(values)
        summed = torch.tensor(values, device=self.device)
        dist.all_reduce(summed)
        rounding = None if summed.is_floating_point() else "floor"
        return summed.div(self.tensor_parallel, rounding_mode=rounding).tolist()

    def most(self, *values: int) -> list[int]:
        if self.world_size == 1:
            return list(values)
        largest = torch.tensor(values, device=self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def _make_meshes(self) -> None:
        sizes = {"replicas": self.replicas, "shards": self.shards, "tensor": self.tensor_parallel}
        axes = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
        mesh = init_device_mesh(self.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        self.data_mesh = mesh[tuple(name for name in axes if name != "tensor")]
        self.tensor_mesh = mesh["tensor"] if "tensor" in axes else None

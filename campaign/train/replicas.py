"""Passes loaded tensors on to their replicas, over the trainer's own process groups and fast network."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from campaign.train.load_plan import ReplicaGroup, Sources
from campaign.train.pieces import local_part


class Replicas:
    """Finds the group over which each tensor is replicated. A plain tensor's is taken to be the world."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._groups = {key: _process_group(tensor) for key, tensor in tensors.items()}
        self._names = {group: _describe(group) for group in set(self._groups.values()) if group is not None}

    def group_of(self, key: str) -> ReplicaGroup | None:
        group = self._groups[key]
        return None if group is None else self._names[group]

    @torch.no_grad()
    def broadcast(self, sources: Sources, count: Callable[[int], None]) -> None:
        """All ranks go through the keys in one order, so that no two groups wait for each other."""
        for key in sorted(self._tensors):
            group = self._groups[key]
            source = None if group is None else sources.get(self._names[group].name, {}).get(key)
            if group is None or source is None:
                continue
            part = local_part(self._tensors[key]).detach()
            buffer = part.to(_device_for(part, group)).contiguous()
            # As bytes, since no backend takes every dtype.
            dist.broadcast(buffer.as_strided((buffer.numel(),), (1,)).view(torch.uint8), source, group)
            if buffer is not part:
                part.copy_(buffer)
            count(part.nbytes)


def _process_group(tensor: Tensor) -> dist.ProcessGroup | None:
    if not isinstance(tensor, DTensor):
        return dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None
    mesh = tensor.device_mesh
    axes = [axis for axis, way in enumerate(tensor.placements) if way.is_replicate() and mesh.size(axis) > 1]
    if not axes or mesh.get_coordinate() is None:
        return None
    return mesh.get_group(max(axes, key=mesh.size))


def _describe(group: dist.ProcessGroup) -> ReplicaGroup:
    members = dist.get_process_group_ranks(group)
    return ReplicaGroup(xxhash.xxh3_64_hexdigest(repr(members).encode()), len(members))


def _device_for(tensor: Tensor, group: dist.ProcessGroup) -> torch.device:
    backends = dict(pair.split(":", 1) for pair in dist.get_backend_config(group).split(","))
    if backends.get(tensor.device.type, "gloo") != "gloo":
        return tensor.device
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))

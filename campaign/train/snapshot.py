"""A copy of this rank's shards in host memory, reused from save to save."""

import torch
from torch import Tensor

from campaign.train.pieces import local_part
from campaign.train.state import CapturedState

_PINNING = ("cuda", "xpu")


class StateSnapshot:
    """Holds the copy that a background thread writes while training changes the live tensors."""

    def __init__(self) -> None:
        self.copies: dict[str, Tensor] = {}
        self.state = CapturedState({}, frozenset())  # only its shapes and placements are read after `take`

    @torch.no_grad()
    def take(self, state: CapturedState) -> None:
        """Copy the tensors to the host. This is the only part of a save for which training waits."""
        self.state = state
        self.copies = {key: copy for key, copy in self.copies.items() if key in state.tensors}
        busy = set()
        for key, tensor in state.tensors.items():
            shard = local_part(tensor)
            pinned = shard.device.type in _PINNING
            copy = self.copies.get(key)
            if copy is None or copy.shape != shard.shape or copy.dtype != shard.dtype:
                copy = torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=pinned)
                self.copies[key] = copy
            copy.copy_(shard, non_blocking=pinned)
            if pinned:
                busy.add(shard.device)
        for device in busy:
            torch.get_device_module(device).synchronize(device)

    @property
    def size(self) -> int:
        return sum(copy.nbytes for copy in self.copies.values())

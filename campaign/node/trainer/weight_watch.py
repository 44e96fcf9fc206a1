"""Tells whether weights have changed, cheaply enough for each step."""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from collections.abc import Iterable
from typing import Any, Callable

Stream = Callable[[Any], "contextlib.AbstractContextManager[object]"]

SAMPLES = 4  # elements of a tensor
MOST_SAMPLED = 32  # tensors in one step


class WeightWatch:
    """Goes by each tensor's version. A write to `.data` has none, so it also reads some tensors, in turn."""

    def __init__(self, weights: Iterable[Any]) -> None:
        self._weights = list(weights)
        self._rounds = max(1, math.ceil(len(self._weights) / MOST_SAMPLED))
        self._views: dict[int, tuple[int, Any]] = {}  # by a weight's place: its address, and a view of it
        self._steps = 0
        self._noted: object = None

    def take(self, at_end: bool) -> None:
        """On the training thread. A program that changes weights before each update is soon found out."""
        if at_end:
            self._steps += 1
            self._noted = self._read(contextlib.nullcontext)
        elif 0 < self._steps <= self._rounds:
            self.check(contextlib.nullcontext)

    def check(self, stream: Stream | None = None) -> None:
        """On any thread: raise if any has changed since the step's end."""
        if self._read(stream or own_stream) != self._noted:
            raise RuntimeError("a weight has changed outside the optimizer's step")

    def _read(self, stream: Stream) -> object:
        torch, views, contents = sys.modules["torch"], collections.defaultdict(list), []
        for place in range(self._steps % self._rounds, len(self._weights), self._rounds):
            view = self._view(place)
            views[view.device, view.dtype].append(view)
        for (device, _), some in views.items():
            with stream(device):
                contents.append(bytes(torch.cat(some).cpu().view(torch.uint8).numpy().data))
        return [each._version for each in self._weights], contents

    def _view(self, place: int) -> Any:
        shard = getattr(self._weights[place], "_local_tensor", self._weights[place])
        if self._views.get(place, (None,))[0] != shard.data_ptr():
            count = min(SAMPLES, shard.numel())
            view = shard.detach().as_strided((count,), (shard.numel() // max(1, count),))
            self._views[place] = shard.data_ptr(), view
        return self._views[place][1]


def wait_for_device(device: Any) -> None:
    """Return once the device has done what the trainer has enqueued."""
    torch = sys.modules["torch"]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the update is part of a CUDA graph")
    if device.type == "mps":  # which has one stream, and no name for it
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def own_stream(device: Any) -> contextlib.AbstractContextManager[object]:
    """For reading a device after a failure, when the trainer's stream may be stuck behind a collective."""
    if device.type in ("cpu", "mps"):
        return contextlib.nullcontext()
    module = sys.modules["torch"].get_device_module(device)
    stream: contextlib.AbstractContextManager[object] = module.stream(module.Stream(device))
    return stream

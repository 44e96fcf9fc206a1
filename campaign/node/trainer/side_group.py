"""A gloo group that training does not use, and the binomial tree along which its ranks talk."""

from __future__ import annotations

import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

# The hook leaves groups of this description out of its counts, since their ranks' counts differ.
SIDE_GROUP = "campaign_side_group"
_LAZY = "TORCH_GLOO_LAZY_INIT"


def parent_of(rank: int) -> int:
    return rank & (rank - 1)


def subtrees_of(rank: int, size: int) -> Iterator[range]:
    """The ranks under each child, which is the first of them. Together they follow `rank` without a gap."""
    span = 1
    while rank + span < size and not rank & span:
        yield range(rank + span, min(rank + 2 * span, size))
        span *= 2


def new_side_group(timeout: datetime.timedelta | None = None) -> Any:
    """Collective. It connects two ranks when they first talk; by default gloo connects every pair."""
    dist = sys.modules["torch.distributed"]
    world = dist.group.WORLD
    before, device = os.environ.get(_LAZY), world.bound_device_id
    os.environ.setdefault(_LAZY, "1")
    world.bound_device_id = None  # or torch looks in the new group for a backend of the XPU
    try:
        return dist.new_group(backend="gloo", timeout=timeout, group_desc=SIDE_GROUP)
    finally:
        world.bound_device_id = device
        if before is None:
            del os.environ[_LAZY]

"""Keeps the order of DDP's gradient buckets with a checkpoint. `node/trainer/ddp_buckets.py` says why."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from campaign.node.trainer.ddp_buckets import GradientBuckets

_FILE, _VERSION = "ddp_buckets.json", 1


def save_buckets(buckets: GradientBuckets, checkpoint: str) -> None:
    """On one rank, after `capture`."""
    if buckets.orders:
        with open(os.path.join(checkpoint, _FILE), "w", encoding="utf-8") as file:
            json.dump({"version": _VERSION, "orders": buckets.orders}, file)


def load_buckets(buckets: GradientBuckets, checkpoint: str) -> None:
    """Collective."""
    if os.path.exists(path := os.path.join(checkpoint, _FILE)):
        with open(path, encoding="utf-8") as file:
            saved = json.load(file)
        if saved["version"] == _VERSION:
            buckets.restore(saved["orders"])

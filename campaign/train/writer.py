"""Turns a snapshot into a committed checkpoint. `reader.py` does the reverse."""

import functools
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from campaign.base.disk import discard
from campaign.base.storage import optional
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.local import LocalCopies
from campaign.train.outages import RankWaiter
from campaign.train.probe import CheckpointProbe, TakenSnapshot
from campaign.train.ranks import Ranks
from campaign.train.shards import ShardTarget, ShardWriter
from campaign.train.store import Store


class CheckpointWriter:
    """Runs on each rank's background thread, and all ranks make every call together."""

    def __init__(
        self,
        ranks: Ranks,
        store: Store,
        probe: CheckpointProbe,
        copies: LocalCopies | None,
        files: Mapping[str, bytes],
    ) -> None:
        self._ranks, self._store, self._probe, self._copies, self._files = ranks, store, probe, copies, files
        self._shards = ShardWriter(ranks)

    def commit(self, taken: TakenSnapshot, interpreter: InterpreterTime) -> Path:
        """Probe, write and rename."""
        ranks, store, copies, step = self._ranks, self._store, self._copies, taken.step
        begun = time.monotonic()
        figures = self._probe.examine(taken, interpreter)
        node_local = functools.partial(copies.begin, step, taken.snapshot.size) if copies else None
        waiter, scratch = RankWaiter(ranks.rank), None
        try:
            scratch = ranks.first(lambda: waiter.call(lambda: store.begin(step)))
            target = ShardTarget(scratch, node_local, taken.released.set, waiter, interpreter)
            sums = self._shards.write(taken.snapshot, target)
            record = {
                "world_size": ranks.size,
                "torch": str(torch.__version__),
                "write_seconds": round(time.monotonic() - begun, 3),
                **figures,
            }
            path = ranks.first(lambda: store.commit(scratch, step, sums, record, self._files, waiter))
        except Exception:
            if scratch and ranks.rank == 0:
                discard(scratch)
            if copies:
                copies.keep_only(self._probe.previous.get("step"))
            with optional("read the lease"):
                store.check_lease()  # the likelier cause of a folder that vanished
            raise
        self._probe.previous = {"step": step, **figures}
        if copies:
            copies.keep_only(step)
        return path

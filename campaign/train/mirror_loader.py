"""Finds the newest whole snapshot in the nodes' memory, and brings each rank its part."""

import functools
from collections.abc import Callable, Sequence

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.base.storage import optional
from campaign.node.snapshot_keeper import NodeMemory, PartLabel
from campaign.node.trainer.protocol import MirrorSettings
from campaign.train.mirror_plan import Fetch, choose_snapshot, plan_fetches
from campaign.train.ranks import Ranks
from campaign.train.shard_files import LoadProgress
from campaign.train.snapshot_parts import PartReader, SnapshotPart, exchange_parts
from campaign.train.state import TrainingState, rank_key, unpack


class NoSnapshot(CampaignError):
    """Says why, in words that follow "because"."""


class MirrorLoader:
    """One load. All ranks make every call together, and rank 0 plans. `hosts` is needed there alone."""

    def __init__(self, ranks: Ranks, memory: NodeMemory, hosts: Sequence[str]) -> None:
        self._ranks, self._memory, self._hosts = ranks, memory, hosts
        self._progress = LoadProgress(ranks.say)
        # These are filled on rank 0 alone.
        self._held: dict[str, list[PartLabel]] = {}  # by host
        self._snapshot: tuple[int, int] | None = None
        self._tried: dict[int, tuple[str, PartLabel]] = {}  # by rank

    def fetch(self, held: dict[str, list[PartLabel]], owner: str, settings: MirrorSettings) -> SnapshotPart:
        """This rank's part, with its hash checked. A damaged copy gives way to the other one."""
        ranks, part, self._held = self._ranks, None, held
        failed: list[int] = []  # on rank 0
        while True:
            fetch = ranks.scatter(ranks.only_first(functools.partial(self._plan, failed, owner, settings)))
            fetched = ranks.each(functools.partial(self._fetch, fetch))
            part = fetched if fetch.own else part
            failed = [rank for rank, has_part in enumerate(ranks.gather(part is not None)) if not has_part]
            if not ranks.broadcast(bool(failed)) and part:
                return part

    def prepare(self, part: SnapshotPart, state: TrainingState) -> Callable[[], Record]:
        """Check that it fits. What is returned overwrites the state, and gives the snapshot's notes."""
        ranks = self._ranks
        reader = ranks.each(lambda: PartReader(part))
        ranks.each(lambda: reader.check_fit(state.model_state()[0]))
        own = ranks.each(lambda: unpack(reader.shard(rank_key(ranks.rank))))
        tensors = ranks.each(lambda: state.targets(own, reader.header.shapes))
        ranks.each(lambda: reader.check_fit(tensors))

        def load() -> Record:
            state.buckets.restore(own["buckets"])
            ranks.each(lambda: reader.fill(tensors, self._progress.count_local))
            ranks.each(lambda: state.restore(own, tensors, same_rank=True))
            return reader.header.notes

        return load

    def bytes_exchanged(self) -> int:
        """By all ranks, over the network."""
        return self._ranks.total([self._progress.exchanged])[0]

    def _plan(self, failed: Sequence[int], owner: str, settings: MirrorSettings) -> list[Fetch]:
        for rank in failed:
            host, label = self._tried[rank]
            self._held[host].remove(label)
            if rank == failed[0]:
                self._ranks.say(
                    f"passing over rank {rank}'s part of the snapshot on {host}: it is not intact"
                )
        snapshot = choose_snapshot(self._held, owner, self._ranks.size, settings)
        if isinstance(snapshot, str):
            raise NoSnapshot(snapshot)
        wanted = set(failed if snapshot == self._snapshot else range(self._ranks.size))
        self._snapshot = snapshot
        fetches, self._tried = plan_fetches(snapshot, self._held, self._hosts, wanted)
        return fetches

    def _fetch(self, fetch: Fetch) -> SnapshotPart | None:
        sends = [(label.rank, self._open(label)) for label in fetch.sends]
        part = exchange_parts(self._ranks, sends, fetch.source, self._progress.count_exchanged)
        if fetch.own and fetch.source is None:
            part = self._open(fetch.own)
            return part if part and part.is_intact(self._progress.count_local) else None
        return part

    def _open(self, label: PartLabel) -> SnapshotPart | None:
        with optional(f"get {label} from the agent"):
            if (descriptor := self._memory.get(label)) is not None:
                return SnapshotPart(label, open(descriptor, "rb", buffering=0))
        return None

"""Whether several ranks hold each shard of the model, as under DDP or HSDP."""

from collections.abc import Sequence
from typing import NamedTuple

from campaign.train.live_state import LiveState
from campaign.train.ranks import Ranks
from campaign.train.state import TrainingState


class ReplicaLayout(NamedTuple):
    """One rank's place among the replicas."""

    shard: str  # the same on ranks that hold the same tensors
    shards: int  # how many different ones there are
    is_lowest: bool  # of the ranks that hold its shard
    obstacle: str | None  # why some rank's state could not be read after a failure


class _Holdings(NamedTuple):
    """What some ranks hold. Its size follows the number of different shards."""

    obstacle: str | None
    models: frozenset[str]
    shards: dict[str, tuple[int, int]]  # each with its lowest rank, and how many ranks hold it

    @staticmethod
    def combine(parts: Sequence["_Holdings"]) -> "_Holdings":
        shards: dict[str, tuple[int, int]] = {}
        for part in parts:
            for shard, (lowest, count) in part.shards.items():
                first, before = shards.get(shard, (lowest, 0))
                shards[shard] = first, before + count
        obstacle = next((part.obstacle for part in parts if part.obstacle), None)
        return _Holdings(obstacle, frozenset().union(*(part.models for part in parts)), shards)


def find_replicas(state: TrainingState, ranks: Ranks) -> ReplicaLayout | None:
    """None if a shard has no replica, or the ranks train different models. All ranks call it together."""
    live = LiveState(state)
    model, shard = live.digests()
    own = _Holdings(live.obstacle, frozenset([model]), {shard: (ranks.rank, 1)})
    obstacle, models, shards = ranks.broadcast(ranks.reduce(own, _Holdings.combine))
    if len(models) > 1 or any(count == 1 for _, count in shards.values()):
        return None
    return ReplicaLayout(shard, len(shards), shards[shard][0] == ranks.rank, obstacle)

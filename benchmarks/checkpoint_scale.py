"""Rank 0's cost of a save in the 20B layout, at thousands of ranks.

Rank 0 runs the real `Checkpointer` on torch's fake process group. The model has the 20B profile's tensors,
sharded 12 ways, but they are narrow, so copying and writing their bytes is left out. What the other ranks
would send up the tree is constructed from rank 0's own message, and that construction is not counted.
"""

import argparse
import dataclasses
import pickle
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from campaign.train import Checkpointer, checkpointer, rank_tree
from campaign.train.figures import Summary
from campaign.train.pieces import Piece, listing_of, merge_listings
from campaign.train.ranks import Ranks
from campaign.train.save_plan import Offer, WrittenPiece
from campaign.train.state import rank_key

SHARDS = 12
LAYERS = 64


def moved(piece: Piece, shard: int) -> Piece:
    """The same piece of another shard."""
    if piece.sizes == piece.whole:
        return piece
    return piece._replace(offsets=(shard * piece.sizes[0], *piece.offsets[1:]))


class FirstOfMany(Ranks):
    """Rank 0, with made-up children. It pickles what it sends and unpickles what it gets, as it would."""

    not_counted = 0.0  # seconds of CPU

    def __init__(self) -> None:
        super().__init__()
        self.peers: set[int] = set()
        self._pieces: dict[str, Piece] = {}
        self._keys: Any = None
        self._inbox: dict[int, bytes] = {}

    def reduce(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        began = time.process_time()
        self._inbox = {ranks.start: pickle.dumps(self._from(ranks, value)) for ranks in self._subtrees}
        FirstOfMany.not_counted += time.process_time() - began
        return super().reduce(value, combine)

    def scatter(self, values: Any) -> Any:
        self._keys = values
        return super().scatter(values)

    def _send(self, packed: bytes, rank: int) -> None:
        self.peers.add(rank)

    def _receive(self, rank: int) -> bytes:
        self.peers.add(rank)
        return self._inbox.pop(rank)

    def _from(self, ranks: range, value: Any) -> Any:
        if isinstance(value, Summary):
            groups = {
                f"{name}{shard or ''}": pickle.loads(pickle.dumps(group))
                for shard in {rank % SHARDS for rank in ranks[:SHARDS]}
                for name, group in value.groups.items()
            }
            return dataclasses.replace(value, groups=groups)
        if isinstance(value, dict):
            return self._listings(ranks, pickle.loads(next(iter(value.values()))[0]))
        if isinstance(value, list) and value and isinstance(value[0], list):
            return [self._written(rank, value[0][-1]) for rank in ranks]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [value[0] | {"xxh3_128": f"{rank:032x}"} for rank in ranks]
        return value

    def _listings(self, ranks: range, items: list[Offer]) -> Any:
        self._pieces = {item.piece.key: item.piece for item in items}
        parts = []
        for first in ranks[:SHARDS]:
            own = [item._replace(piece=moved(item.piece, first % SHARDS)) for item in items]
            ((digest, (packed, _)),) = listing_of(own, first).items()
            parts.append({digest: (packed, list(range(first, ranks.stop, SHARDS)))})
        return merge_listings(parts)

    def _written(self, rank: int, own: WrittenPiece) -> list[WrittenPiece]:
        pieces = [moved(self._pieces[key], rank % SHARDS) for key in self._keys[rank]]
        pieces.append(own.piece._replace(key=rank_key(rank)))
        return [WrittenPiece(piece, torch.float32, 2000 * at, 2000) for at, piece in enumerate(pieces)]


def build(size: int) -> tuple[Any, Any]:
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    mesh = dist.init_device_mesh("cpu", (size // SHARDS, SHARDS), mesh_dim_names=("replicas", "shards"))
    shape = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, **shape))  # type: ignore[no-untyped-call]
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return model, optimizer


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, help="a multiple of 12, such as 6144 or 61440")
    size = parser.parse_args().ranks
    model, optimizer = build(size)
    patched: Any = checkpointer, rank_tree
    patched[0].Ranks, patched[0].anywhere = FirstOfMany, list
    patched[1].new_side_group = lambda: None
    before, seconds = peak_megabytes(), []
    with tempfile.TemporaryDirectory() as folder:
        saver = Checkpointer(model, optimizer, folder=folder)
        for step in range(1, 7):
            began = time.process_time() - FirstOfMany.not_counted
            saver.save(step)
            saver.wait()
            seconds.append(time.process_time() - FirstOfMany.not_counted - began)
    ranks: Any = saver._ranks
    print(
        f"{size} ranks, {len(saver._snapshot.copies)} tensors each: "
        f"rank 0 spent {seconds[0]:.2f} s of CPU on the first save, "
        f"and {min(seconds[1:]):.2f} to {max(seconds[1:]):.2f} s on later ones. "
        f"Its peak memory grew by {peak_megabytes() - before:.0f} MB, "
        f"and it talked to {len(ranks.peers)} ranks."
    )


if __name__ == "__main__":
    main()

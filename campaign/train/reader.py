"""Verifies a checkpoint against its checksums, and loads it. A storage outage is waited out.

Rank 0 alone reads the metadata, and plans. Each shard is hashed by one rank, which loads it from memory and
passes its pieces on to their replicas. So the shared disk is read once, however many replicas there are.
"""

import contextlib
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata

from campaign.artifacts.checksums import COMPLETE, OWN_SUMS, Sums, find_damage
from campaign.base.disk import FORMAT, Record, read_record
from campaign.base.files import exists
from campaign.train.errors import CheckpointMismatch, CheckpointUnreadable
from campaign.train.load_plan import RankReads, StoredTensor, Want, owner_of, plan_reads, stored_tensors
from campaign.train.local import LocalCopies
from campaign.train.outages import RankWaiter
from campaign.train.pieces import Holders, Piece, Shape, find_holders, local_part, pieces_of
from campaign.train.ranks import Ranks
from campaign.train.replicas import Replicas
from campaign.train.save_plan import SHARD_SUFFIX
from campaign.train.shard_files import LoadProgress, ShardFiles
from campaign.train.state import MODEL, TrainingState, check_fit, rank_key, unpack
from campaign.train.store import BOOKKEEPING, METADATA

SPARE_BYTES = 64 << 20  # that a rank may keep in memory, whatever its model's size
STATE_FACTOR = 5  # its state over its weights, at most: bf16 weights with two moments in fp32


class Reader:
    """One checkpoint, of which nothing is loaded before it is hashed. All ranks make every call together."""

    def __init__(self, path: Path, ranks: Ranks, copies: LocalCopies | None = None) -> None:
        self._path, self._ranks, self._copies = path, ranks, copies
        self._progress = LoadProgress(ranks.say)
        self._files = ShardFiles(path, RankWaiter(ranks.rank), self._progress)
        # These three are filled on rank 0 alone.
        self._sums: Sums = {}
        self._stored: dict[str, StoredTensor] = {}
        self._rank_sizes: list[int] = []  # of each saving rank's own state
        self.record, self._shapes = ranks.first(self._read_small_files)

    def load_state(self, state: TrainingState) -> None:
        ranks = self._ranks
        self._verify(self._sums, SPARE_BYTES + STATE_FACTOR * state.local_weight_bytes)
        own = self._load_own_state()
        state.buckets.restore(own.get("buckets", {}))
        with _naming_mismatch(self._path):
            tensors = ranks.each(lambda: state.targets(own, self._shapes))
        self._read_into(tensors)
        ranks.each(lambda: state.restore(own, tensors, same_rank=ranks.rank < self.record["world_size"]))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Fill a model's state dict."""
        tensors = {MODEL + name: tensor for name, tensor in weights.items()}
        with _naming_mismatch(self._path):
            self._ranks.each(lambda: check_fit(tensors, self._shapes))
        stored = (tensor for key, tensor in self._stored.items() if key.startswith(MODEL))
        room = SPARE_BYTES + sum(local_part(tensor).nbytes for tensor in tensors.values())
        self._verify({box.file for tensor in stored for box in tensor.boxes}, room)
        self._read_into(tensors)

    def bytes_read(self) -> list[int]:
        """Of the shards, by all ranks: from their nodes' own disks, and from the shared one."""
        return self._ranks.total([self._progress.local, self._progress.shared])

    def _read_small_files(self) -> tuple[Record, dict[str, Shape]]:
        """On rank 0. Returns the bookkeeping, and the shapes of the tensors that the ranks share."""
        files = self._files
        self._sums = files.on_shared_disk(lambda: _read_sums(self._path))
        for name, expected in self._sums.items():
            if not name.endswith(SHARD_SUFFIX):
                files.verify(name, expected, keep=name == METADATA)
        self._progress.shared = 0
        record = files.on_shared_disk(lambda: _read_bookkeeping(self._path))
        packed = files.take(METADATA)

        def index() -> dict[str, Shape]:
            metadata = pickle.loads(packed)
            self._stored = stored_tensors(metadata)
            shapes = {key: tuple(entry.size) for key, entry in metadata.state_dict_metadata.items()}
            self._rank_sizes = [shapes.pop(rank_key(rank))[0] for rank in range(record["world_size"])]
            return shapes

        return record, files.on_shared_disk(index)

    def _verify(self, names: Iterable[str], room: int) -> None:
        """Hash rank 0's choice of shards, each on its owner, which keeps up to `room` bytes of them."""
        ranks = self._ranks

        def share_out() -> list[Sums]:
            shares: list[Sums] = [{} for _ in range(ranks.size)]
            for name in sorted(names):
                if name.endswith(SHARD_SUFFIX):
                    shares[owner_of(name, ranks.size)][name] = self._sums[name]
            return shares

        def verify(share: Sums, left: int) -> None:
            copy = self._copies.folder_of(self.record["step"]) if self._copies else None
            for name, expected in share.items():
                left -= expected["size"]
                self._files.verify(name, expected, keep=left >= 0, copy=copy)

        share = ranks.scatter(ranks.only_first(share_out))
        ranks.each(lambda: verify(share, room))

    def _load_own_state(self) -> dict[str, Any]:
        """A rank that did not exist gets another's."""
        ranks = self._ranks

        def plan() -> list[tuple[Piece, RankReads]]:
            saved = [
                Piece(rank_key(old), (0,), (size,), (size,)) for old, size in enumerate(self._rank_sizes)
            ]
            pieces = [saved[rank % len(saved)] for rank in range(ranks.size)]
            wants = [Holders([rank], [Want(piece, None)]) for rank, piece in enumerate(pieces)]
            return list(zip(pieces, plan_reads(wants, self._stored, ranks.size)[0], strict=True))

        piece, reads = ranks.scatter(ranks.only_first(plan))
        packed = ranks.each(lambda: torch.empty(piece.whole, dtype=torch.uint8, device="cpu"))
        self._read({piece.key: packed}, reads)
        # The bytes are the ones that were saved, so what fails from here on is the program.
        return ranks.each(lambda: unpack(packed))

    def _read_into(self, tensors: dict[str, Tensor]) -> None:
        ranks = self._ranks
        replicas, pieces = ranks.each(lambda: (Replicas(tensors), pieces_of(tensors)))
        wants = [Want(piece, replicas.group_of(piece.key)) for piece in pieces if 0 not in piece.sizes]
        groups = find_holders(ranks, wants)
        reads, sources = ranks.only_first(lambda: plan_reads(groups, self._stored, ranks.size)) or ([], {})
        self._read(tensors, ranks.scatter(reads))
        replicas.broadcast(ranks.broadcast(sources), self._progress.count_exchanged)

    def _read(self, tensors: dict[str, Tensor], reads: RankReads) -> None:
        def verify_for_others() -> None:
            for name in sorted(reads.for_others):
                self._files.verify_shared(name)

        def load() -> None:
            planner = DefaultLoadPlanner()
            planner.set_up_planner(tensors, Metadata({}))
            self._files.load(reads.pieces, planner)

        self._ranks.each(verify_for_others)
        self._ranks.each(load)


def _read_sums(path: Path) -> Sums:
    if not exists(path / COMPLETE):
        raise CheckpointUnreadable(f"{path}: {COMPLETE if exists(path) else 'the folder'} is missing")
    try:
        record = json.loads((path / OWN_SUMS).read_bytes())
        sums: Sums = record["files"]
        version = record["format"]
        intact = all(set(entry) >= {"size", "xxh3_128"} for entry in sums.values())
    except FileNotFoundError:
        raise CheckpointUnreadable(f"{path}: {OWN_SUMS} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact or not {METADATA, BOOKKEEPING} <= set(sums):
        raise CheckpointUnreadable(f"{path}: {OWN_SUMS} is damaged")
    if version != FORMAT and not find_damage(path, {BOOKKEEPING: sums[BOOKKEEPING]}):
        read_record(path / BOOKKEEPING)  # refuses a newer release's format, which is not damage
    return sums


def _read_bookkeeping(path: Path) -> Record:
    record = read_record(path / BOOKKEEPING)
    if record is None:
        raise CheckpointUnreadable(f"{path}: {BOOKKEEPING} is missing")
    return record


@contextlib.contextmanager
def _naming_mismatch(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointMismatch as error:
        raise CheckpointMismatch(f"{path} does not fit this run: {error}") from None

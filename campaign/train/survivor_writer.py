"""The `Checkpointer`'s part of a save on failure: each survivor writes a DCP shard with no collective."""

import base64
import math
import pickle
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from campaign.artifacts.checksums import FileSum
from campaign.base.disk import read_record, sync
from campaign.base.files import exists
from campaign.node.trainer.failure_save import WriteResult
from campaign.node.trainer.rank_states import Parts
from campaign.node.trainer.weight_watch import own_stream
from campaign.train.errors import CheckpointFailed
from campaign.train.figures import norm_of, quantity_of
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.live_state import LiveState, buffers_in
from campaign.train.outages import RankWaiter
from campaign.train.pieces import Piece, Shape, local_part, pieces_of
from campaign.train.probe import CheckpointProbe
from campaign.train.save_plan import WrittenPiece, build_metadata, check_coverage, shard_name, share_out
from campaign.train.shards import write_shard
from campaign.train.state import rank_key
from campaign.train.store import METADATA, Store

_FILE = "file."  # the parts that hold the checkpoint's further files, which only rank 0 need have


class _Listing(NamedTuple):
    """One survivor's file."""

    pieces: list[WrittenPiece]
    norms: list[float | None]  # of each that is learned
    owners: list[int]  # of each: the rank whose state it is. Of a buffer's copies the lowest rank's counts
    file_sum: FileSum


class SurvivorWriter:
    """`node/trainer/failure_save.py` describes the methods. `has_buffers`: no lower rank is its replica."""

    def __init__(
        self,
        live: LiveState,
        store: Store,
        probe: CheckpointProbe,
        files: Mapping[str, bytes],
        has_buffers: bool,
    ) -> None:
        self._live, self._store, self._probe, self._has_buffers = live, store, probe, has_buffers
        self._rank, self._size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._files = {_FILE + name: content for name, content in files.items() if self._rank == 0}
        self.device = live.device
        self._first_ranks_files: dict[str, bytes] = {}
        self._began = 0.0

    def own_state(self, at_end: bool) -> Parts:
        return self._live.parts(at_end, self._has_buffers) | self._files

    def check(self) -> None:
        self._live.check_unchanged()

    def begin(self, step: int) -> str:
        self._began = time.monotonic()
        return str(self._store.begin(step))

    @torch.no_grad()
    def write(self, folder: str, step: int, share: tuple[int, int], states: dict[int, Parts]) -> WriteResult:
        tensors, outlines = self._live.learned()
        pieces = pieces_of(tensors)
        mine = share_out({piece.key: local_part(tensors[piece.key]).nbytes for piece in pieces}, *share)
        digest = xxhash.xxh3_128()
        norms: list[float | None] = []
        owners: list[int] = []

        def contents() -> Iterator[tuple[Piece, Tensor]]:
            """One tensor at a time, so that a host needs no room for a second snapshot."""
            for piece in pieces:
                live = local_part(tensors[piece.key])
                copy = torch.empty(live.shape, dtype=live.dtype, device="cpu").copy_(live)
                digest.update(copy.view(-1).view(torch.uint8).numpy().data)
                if piece.key in mine:
                    norms.append(norm_of(copy))
                    owners.append(self._rank)
                    yield piece, copy
            for rank, parts in states.items():
                own = {rank_key(rank): self._live.own_tensor(parts, outlines)}
                for entry in (*buffers_in(parts), *zip(pieces_of(own), own.values(), strict=True)):
                    norms.append(None)
                    owners.append(rank)
                    yield entry

        path = Path(folder) / shard_name(self._rank)
        with own_stream(self.device):
            written, file_sum = write_shard(path, contents(), InterpreterTime())
        sync(path)
        self._first_ranks_files = {
            name.removeprefix(_FILE): part
            for name, part in states.get(0, {}).items()
            if name.startswith(_FILE)
        }
        packed = zlib.compress(pickle.dumps(_Listing(written, norms, owners, file_sum)))
        return WriteResult(digest.hexdigest(), base64.b64encode(packed).decode())

    def commit(self, folder: str, step: int, listings: str) -> None:
        if exists(self._store.path(step)):  # a save that was under way has come first
            return
        found: dict[int, _Listing] = {
            int(rank): pickle.loads(zlib.decompress(base64.b64decode(packed)))
            for rank, packed in (read_record(Path(listings)) or {})["listings"].items()
        }
        files, norms = _without_copies(found, self._size)
        check_coverage([each.piece for pieces in files for each in pieces])
        record = {
            "world_size": self._size,
            "torch": str(torch.__version__),
            "write_seconds": round(time.monotonic() - self._began, 3),
            **self._probe.examine_norms(step, norms),
        }
        (Path(folder) / METADATA).write_bytes(pickle.dumps(build_metadata(files)))
        sums = {shard_name(rank): each.file_sum for rank, each in found.items()}
        self._store.commit(Path(folder), step, sums, record, self._first_ranks_files, RankWaiter(self._rank))


def _without_copies(
    found: Mapping[int, _Listing], size: int
) -> tuple[list[list[WrittenPiece]], dict[str, float]]:
    """Each rank's pieces, and the norms. What ranks with different shards all hold, each has written."""
    entries = [
        (owner, rank, written, norm)
        for rank, listing in found.items()
        for written, norm, owner in zip(listing.pieces, listing.norms, listing.owners, strict=True)
    ]
    files: list[list[WrittenPiece]] = [[] for _ in range(size)]
    squares: dict[str, float] = defaultdict(float)
    seen: set[tuple[str, Shape]] = set()
    for _, rank, written, norm in sorted(entries, key=lambda entry: entry[0]):
        key = written.piece.key
        if norm is not None and not math.isfinite(norm):
            raise CheckpointFailed(f"{key} holds NaN or infinity")
        if (key, written.piece.offsets) not in seen:
            seen.add((key, written.piece.offsets))
            files[rank].append(written)
            if norm is not None:
                squares[quantity_of(key)] += norm * norm
    return files, {quantity: math.sqrt(square) for quantity, square in squares.items()}

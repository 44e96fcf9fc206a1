"""Writes snapshots as DCP shards, hashing the bytes on their way out.

The plan and the metadata are made at the first save, and again only when a rank's tensors have changed.
"""

import io
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from campaign.artifacts.checksums import FileSum, Sums
from campaign.base.disk import sync
from campaign.base.storage import optional
from campaign.train.errors import CheckpointFailed, one_line
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.outages import RankWaiter
from campaign.train.pieces import Piece, find_holders, pieces_of
from campaign.train.ranks import Ranks
from campaign.train.save_plan import Offer, WrittenPiece, assign_writers, build_metadata, shard_name
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import rank_key
from campaign.train.store import METADATA

ShardContents = tuple[list[WrittenPiece], FileSum]


@dataclass(frozen=True)
class ShardTarget:
    """Where and how one save writes this rank's file."""

    folder: Path
    node_local: Callable[[], Path] | None  # gives a folder to write to first
    release: Callable[[], None]  # called once the snapshot has been read
    waiter: RankWaiter
    interpreter: InterpreterTime


class ShardWriter:
    """Writes each rank's share of a checkpoint, and its metadata. All ranks make every call together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._offers: list[Offer] | None = None  # for which `_keys` was planned
        self._keys: list[str] = []
        self._written: list[WrittenPiece] | None = None  # which `_metadata` describes
        self._metadata = b""  # on rank 0

    def write(self, snapshot: StateSnapshot, target: ShardTarget) -> Sums:
        """Returns the shards' sums, on rank 0."""
        ranks = self._ranks
        pieces = self._plan(snapshot)
        written, own_sum = ranks.each(lambda: self._write_own(snapshot, pieces, target))
        if ranks.any(written != self._written):
            files = ranks.gather(written)
            self._metadata = ranks.only_first(lambda: pickle.dumps(build_metadata(files)))
            self._written = written
        path = target.folder / METADATA
        ranks.only_first(lambda: target.waiter.call(lambda: path.write_bytes(self._metadata)))
        return {shard_name(rank): each for rank, each in enumerate(ranks.gather(own_sum))}

    def _plan(self, snapshot: StateSnapshot) -> list[Piece]:
        """The pieces that this rank writes."""
        ranks, state, own = self._ranks, snapshot.state, rank_key(self._ranks.rank)
        pieces = {piece.key: piece for piece in ranks.each(lambda: pieces_of(state.tensors))}
        offers = [
            Offer(piece, snapshot.copies[key].nbytes, key in state.learned)
            for key, piece in pieces.items()
            if key != own
        ]
        if ranks.any(offers != self._offers):
            groups = find_holders(ranks, offers)
            self._keys = ranks.scatter(ranks.only_first(lambda: assign_writers(groups, ranks.size)))
            self._offers = offers
        return [pieces[key] for key in (*self._keys, own)]

    def _write_own(self, snapshot: StateSnapshot, pieces: list[Piece], target: ShardTarget) -> ShardContents:
        name = shard_name(self._ranks.rank)
        copies = [(piece, snapshot.copies[piece.key]) for piece in pieces]
        try:
            return _write_durably(lambda path: write_shard(path, copies, target.interpreter), name, target)
        except Exception as error:
            raise CheckpointFailed(f"{one_line(error)} (rank {self._ranks.rank})") from None


def _write_durably(write: Callable[[Path], ShardContents], name: str, target: ShardTarget) -> ShardContents:
    """To the node's own disk and on from there if that works, and else straight to the shared disk."""
    path, local = target.folder / name, None
    if target.node_local:
        try:
            local = target.node_local() / name
            contents = write(local)
        except OSError as error:
            local = None
            message = f"the node's own disk is unusable ({error}); writing straight to the shared disk"
            warnings.warn(message, stacklevel=1)
    if local is None:
        contents = target.waiter.call(lambda: write(path))
    target.release()
    size = contents[1]["size"]

    def flush() -> None:
        with target.interpreter.unless_bulk(size):
            if local:
                shutil.copyfile(local, path)
            sync(path)
        if (taken := path.stat().st_size) != size:
            raise OSError(f"{path} took {taken} of {size} bytes")

    if local:
        target.waiter.call(flush)
    else:
        flush()  # not repeated: a failed fsync may have dropped the data, and the snapshot is gone
    return contents


def write_shard(
    path: Path, copies: Iterable[tuple[Piece, torch.Tensor]], interpreter: InterpreterTime
) -> ShardContents:
    """One `torch.save` after another, which is DCP's format."""
    file, written = _HashedFile(path), []
    try:
        with file:
            for piece, copy in copies:
                start = file.tell()
                with interpreter.unless_bulk(copy.nbytes):
                    torch.save(copy, file)
                written.append(WrittenPiece(piece, copy.dtype, start, file.tell() - start))
            size = file.tell()
    except Exception as error:
        with optional(f"delete {path}"):
            path.unlink()  # or it would keep a node's own disk full
        # torch.save buries a full disk under an assertion about its own file position.
        cause = file.error or error
        if isinstance(cause, OSError):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise
    return written, {"size": size, "xxh3_128": file.digest.hexdigest()}


class _HashedFile(io.BufferedWriter):
    """Hashes what is written, and remembers the first I/O error."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = xxhash.xxh3_128()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.digest.update(data)
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            raise

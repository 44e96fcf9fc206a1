"""One rank's part of a snapshot as a file in memory: how it is written, sent to another rank and loaded.

The file holds a pickled `PartHeader` after its length, and then the tensors' bytes. It lives no longer than
its job, and only the program that wrote it reads it.
"""

import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from campaign.base.disk import Record
from campaign.node.snapshot_keeper import PartLabel
from campaign.train.errors import CheckpointMismatch
from campaign.train.free_memory import SHARED_MEMORY
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.pieces import Piece, Shape, local_part, pieces_of
from campaign.train.ranks import Ranks
from campaign.train.snapshot import StateSnapshot

_BLOCK = 16 << 20
_LENGTH = 8  # bytes

Bytes = NDArray[np.uint8]


class StoredShard(NamedTuple):
    start: int  # after the header
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class PartHeader:
    notes: Record  # the checkpointer's own
    shards: dict[str, StoredShard]
    shapes: dict[str, Shape]  # of the whole tensors
    pieces: frozenset[Piece]


@dataclass(frozen=True)
class SnapshotPart:
    """The file is closed with the last reference to it."""

    label: PartLabel
    file: IO[bytes]

    def is_intact(self, count: Callable[[int], None]) -> bool:
        digest = xxhash.xxh3_128()
        for block in _blocks(self.label.size):
            self.read_into(block.buffer, block.start)
            digest.update(block.buffer.data)
            count(len(block.buffer))
        return digest.hexdigest() == self.label.xxh3_128

    def read_into(self, buffer: Bytes, start: int) -> None:
        """What lies past the file's end reads as zeros, which the hash then tells."""
        done = 0
        while done < len(buffer) and (
            size := os.preadv(self.file.fileno(), [buffer[done:].data], start + done)
        ):
            done += size
        buffer[done:] = 0


class _Block(NamedTuple):
    start: int
    buffer: Bytes


def _blocks(size: int) -> Iterator[_Block]:
    """They all share one buffer."""
    buffer = np.empty(min(size, _BLOCK), np.uint8)
    for start in range(0, size, _BLOCK):
        yield _Block(start, buffer[: size - start])


def _bytes_of(tensor: Tensor) -> Bytes:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _new_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=SHARED_MEMORY)


def write_part(
    snapshot: StateSnapshot, label: PartLabel, notes: Record, interpreter: InterpreterTime
) -> SnapshotPart:
    """The label gets its size and hash here."""
    shards, start, tensors = {}, 0, snapshot.state.tensors
    for key, copy in snapshot.copies.items():
        shards[key] = StoredShard(start, tuple(copy.shape), copy.dtype)
        start += copy.nbytes
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    header = pickle.dumps(PartHeader(notes, shards, shapes, frozenset(pieces_of(tensors))))
    contents = [_bytes_of(copy).data for copy in snapshot.copies.values()]
    file, digest = _new_file(), xxhash.xxh3_128()
    for content in (memoryview(len(header).to_bytes(_LENGTH) + header), *contents):
        with interpreter.unless_bulk(len(content)):
            digest.update(content)
            file.write(content)
    file.flush()
    return SnapshotPart(label._replace(size=file.tell(), xxh3_128=digest.hexdigest()), file)


class TransferAbandoned(Exception):
    """The sender has stopped, since a save waits for its thread."""


def exchange_parts(
    ranks: Ranks,
    sends: Sequence[tuple[int, SnapshotPart | None]],
    source: int | None,
    count: Callable[[int], None] = lambda _: None,
    gives_way: Callable[[], bool] = lambda: False,
) -> SnapshotPart | None:
    """Send each part to its rank, and receive one from `source`. None if that had none, or it is damaged.

    A thread sends while this one receives, or ranks that form a ring would wait for each other. Once
    `gives_way`, it sends no more, and the receiver raises TransferAbandoned.
    """
    sent: Future[None] = Future()

    def send() -> None:
        try:
            for target, part in sends:
                ranks.send(part and part.label, target)
                for block in _blocks(part.label.size) if part else ():
                    assert part
                    ranks.send(ends := gives_way(), target)
                    if ends:
                        break
                    part.read_into(block.buffer, block.start)
                    ranks.send_tensor(torch.from_numpy(block.buffer), target)
            sent.set_result(None)
        except Exception as error:
            sent.set_exception(error)

    threading.Thread(target=send, name="checkpoint-mirror", daemon=True).start()
    received = None if source is None else _receive_part(ranks, source, count)
    sent.result()
    if isinstance(received, Exception):
        raise received
    return received


def _receive_part(ranks: Ranks, source: int, count: Callable[[int], None]) -> SnapshotPart | Exception | None:
    """All of it is received even if it cannot be stored, since the sender waits."""
    label: PartLabel | None = ranks.receive(source)
    if label is None:
        return None
    digest, file, failure = xxhash.xxh3_128(), None, None
    for block in _blocks(label.size):
        if ranks.receive(source):
            return TransferAbandoned()
        ranks.receive_tensor(torch.from_numpy(block.buffer), source)
        digest.update(block.buffer.data)
        count(len(block.buffer))
        try:
            if not failure:
                file = file or _new_file()
                file.write(block.buffer.data)
                file.flush()
        except OSError as error:
            failure = error
    return failure or (SnapshotPart(label, file) if file and digest.hexdigest() == label.xxh3_128 else None)


class PartReader:
    """Reads a part whose hash has been checked."""

    def __init__(self, part: SnapshotPart) -> None:
        self._part = part
        length = int.from_bytes(self._read(0, _LENGTH))
        self._start = _LENGTH + length
        self.header: PartHeader = pickle.loads(self._read(_LENGTH, length))

    def check_fit(self, tensors: Mapping[str, Tensor]) -> None:
        if other := [piece.key for piece in pieces_of(tensors) if piece not in self.header.pieces]:
            raise CheckpointMismatch(f"it lacks this rank's shard of {other[0]}")

    def shard(self, key: str) -> Tensor:
        start, shape, dtype = self.header.shards[key]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._part.read_into(_bytes_of(tensor), self._start + start)
        return tensor

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], count: Callable[[int], None]) -> None:
        for key, tensor in tensors.items():
            local_part(tensor).copy_(shard := self.shard(key))
            count(shard.nbytes)

    def _read(self, start: int, size: int) -> bytes:
        self._part.read_into(buffer := np.empty(size, np.uint8), start)
        return buffer.tobytes()

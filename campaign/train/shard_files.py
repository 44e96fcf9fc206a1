"""One rank's reading of a checkpoint's files: hashed first, and then loaded from memory where they fit."""

import contextlib
import io
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from campaign.artifacts.checksums import FileSum, find_damage
from campaign.node.trainer.link import report
from campaign.train.damage import WatchedFiles, read_or_prove_damage
from campaign.train.errors import CheckpointUnreadable
from campaign.train.load_plan import Stored
from campaign.train.outages import RankWaiter
from campaign.train.pieces import Piece

REPORT_SECONDS = 4
LOG_SECONDS = 60
_BLOCK = 4 << 20

T = TypeVar("T")

log = logging.getLogger(__name__)


class LoadProgress:
    """Counts a rank's bytes. While they grow it tells the job, whose watchdog does not count that time."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.local = self.shared = self.exchanged = 0
        self._say = say
        self._reported = self._logged = time.monotonic()

    def count_local(self, size: int) -> None:
        self.local += size
        self.advance()

    def count_shared(self, size: int) -> None:
        self.shared += size
        self.advance()

    def count_exchanged(self, size: int) -> None:
        self.exchanged += size
        self.advance()

    def advance(self) -> None:
        if (now := time.monotonic()) - self._reported >= REPORT_SECONDS:
            self._reported = now
            report({"kind": "storage-wait"})
        if now - self._logged >= LOG_SECONDS:
            self._logged = now
            read, passed = (self.local + self.shared) / 1e9, self.exchanged / 1e9
            self._say(f"still loading: rank 0 has read {read:.1f} GB, and exchanged {passed:.1f} GB")


class ShardFiles:
    """The files of the checkpoint at `path`. Nothing here is a collective, so an outage is waited out."""

    def __init__(self, path: Path, waiter: RankWaiter, progress: LoadProgress) -> None:
        self._path, self._waiter, self._progress = path, waiter, progress
        self._kept: dict[str, io.BytesIO] = {}
        self._local: dict[str, tuple[Path, FileSum]] = {}  # verified on the node's own disk alone

    def on_shared_disk(self, work: Callable[[], T]) -> T:
        """Do `work`, telling damage from an outage."""
        return self._waiter.call(lambda: read_or_prove_damage(self._path, work))

    def verify(self, name: str, expected: FileSum, *, keep: bool, copy: Path | None = None) -> None:
        """Hash the node's own `copy`, or the shared file if that is not the one that was committed."""
        if copy:
            before = self._progress.local
            try:
                self._hash(copy, name, expected, keep, self._progress.count_local)
            except (OSError, CheckpointUnreadable) as error:
                log.debug("Passing over %s: %r", copy, error)
                self._progress.local = before
            else:
                self._local[name] = copy, expected
                return
        self.on_shared_disk(lambda: self._hash(self._path, name, expected, keep, self._progress.count_shared))

    def verify_shared(self, name: str) -> None:
        """Before the shared file is read, where only a copy of it has been hashed."""
        if name in self._local:
            self.verify(name, self._local.pop(name)[1], keep=False)

    def take(self, name: str) -> bytes:
        """The content of a file that was kept."""
        return self._kept.pop(name).getvalue()

    def load(self, pieces: Sequence[tuple[Piece, list[Stored]]], planner: LoadPlanner) -> None:
        items: dict[str, list[tuple[ReadItem, Stored]]] = defaultdict(list)
        for piece, boxes in pieces:
            for box in boxes:
                items[box.file].append((_read_item(piece, box), box))
        for name, wanted in items.items():
            self._load_file(name, wanted, planner)

    def _load_file(self, name: str, items: list[tuple[ReadItem, Stored]], planner: LoadPlanner) -> None:
        def read(folder: Path, files: filesystem.FileSystem, count: Callable[[int], None]) -> None:
            reader = filesystem.FileSystemReader(folder)
            reader.fs = files
            for item, box in items:
                place = filesystem._StorageInfo(name, box.start, box.length)
                reader.set_up_storage_reader(Metadata({}, storage_data={item.storage_index: place}), False)
                reader.read_data(LoadPlan([item]), planner).wait()
                count(box.length)

        if name in self._kept:
            kept = _InMemory(self._kept[name])  # whose bytes were counted as they were hashed
            self.on_shared_disk(lambda: read(self._path, kept, lambda _: self._progress.advance()))
            return
        if name in self._local:
            try:
                read(self._local[name][0], WatchedFiles(), self._progress.count_local)
                return
            except Exception as error:  # the node's own disk failed, which says nothing of the checkpoint
                log.debug("Cannot load the copy of %s, so the shared file is read: %r", name, error)
                self.verify_shared(name)
        self.on_shared_disk(lambda: read(self._path, WatchedFiles(), self._progress.count_shared))

    def _hash(
        self, folder: Path, name: str, expected: FileSum, keep: bool, count: Callable[[int], None]
    ) -> None:
        if damage := find_damage(folder, {name: expected}, read=False):
            raise CheckpointUnreadable(f"{folder}: {damage}")
        digest, content = xxhash.xxh3_128(), io.BytesIO()
        with open(folder / name, "rb", buffering=0) as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                if keep:
                    content.write(block)
                count(len(block))
        if digest.hexdigest() != expected["xxh3_128"]:
            raise CheckpointUnreadable(f"{folder}: {Path(name).name} does not match its checksum")
        if keep:
            self._kept[name] = content


def _read_item(piece: Piece, box: Stored) -> ReadItem:
    """What DCP needs to copy the part that the two have in common."""
    stored, wanted = (
        ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in (box, piece)
    )
    unknown: Any = None  # the dtype is the stored tensor's own
    entry = TensorStorageMetadata(unknown, torch.Size(piece.whole), [stored])
    return create_read_items_for_chunk_list(piece.key, entry, [wanted])[0]


class _InMemory(filesystem.FileSystem):
    def __init__(self, content: io.BytesIO) -> None:
        self._content = content

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        yield self._content

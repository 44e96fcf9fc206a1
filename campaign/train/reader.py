"""Verifies a checkpoint against its checksums, and loads it. A storage outage is waited out."""

import contextlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from campaign.artifacts.checksums import COMPLETE, OWN_SUMS, Sums, find_damage
from campaign.base.disk import FORMAT, Record, read_record
from campaign.base.files import exists
from campaign.train.damage import dcp_reader, read_or_prove_damage
from campaign.train.errors import CheckpointMismatch, CheckpointUnreadable
from campaign.train.local import LocalCopies
from campaign.train.outages import RankWaiter
from campaign.train.ranks import Ranks
from campaign.train.state import MODEL, TrainingState, check_fit, rank_key, unpack
from campaign.train.store import BOOKKEEPING, METADATA

_SHARD = ".distcp"

T = TypeVar("T")

log = logging.getLogger(__name__)


class Reader:
    """One checkpoint, of which nothing is read before it is hashed. All ranks make every call together.

    A rank reads a shard from its node's own disk if a true copy lies there, and else from `path`.
    """

    def __init__(self, path: Path, ranks: Ranks, copies: LocalCopies | None = None) -> None:
        self._path, self._ranks, self._copies = path, ranks, copies
        self._waiter = RankWaiter(ranks.rank)
        self._sums = ranks.first(lambda: self._read(lambda: _read_sums(path)))
        self._verified: set[str] = set()
        self._local: dict[str, Path | None] = {}
        self._bytes_read = [0, 0]  # from the node's own disk, and from the shared one
        self._verify([name for name in self._sums if not name.endswith(_SHARD)])
        self.record = ranks.first(lambda: self._read(lambda: _read_bookkeeping(path)))
        self._metadata = ranks.each(lambda: self._read(dcp_reader(path).read_metadata))

    def load_state(self, state: TrainingState) -> None:
        ranks, key = self._ranks, rank_key(self._ranks.rank % self.record["world_size"])

        def allocate() -> Tensor:
            size = cast(TensorStorageMetadata, self._metadata.state_dict_metadata[key]).size
            return torch.empty(size, dtype=torch.uint8, device="cpu")

        def prepare() -> tuple[dict[str, Any], dict[str, Tensor]]:
            # The bytes are the ones that were saved, so what fails from here on is the program.
            own = unpack(packed)
            with _naming_mismatch(self._path):
                return own, state.targets(own, self._metadata)

        packed = ranks.each(lambda: self._read(allocate))
        self._read_into({key: packed})
        own, tensors = ranks.each(prepare)
        self._read_into(tensors)
        ranks.each(lambda: state.restore(own, tensors, same_rank=ranks.rank < self.record["world_size"]))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Fill a model's state dict."""
        tensors = {MODEL + name: tensor for name, tensor in weights.items()}
        with _naming_mismatch(self._path):
            self._ranks.each(lambda: check_fit(tensors, self._metadata))
        self._read_into(tensors)

    def bytes_read(self) -> list[int]:
        """By all ranks: from their nodes' own disks, and from the shared one."""
        return self._ranks.total(self._bytes_read)

    def _read(self, work: Callable[[], T]) -> T:
        """Do one rank's work on the shared disk. It is repeated after an error, so it has no collective."""
        return self._waiter.call(lambda: read_or_prove_damage(self._path, work))

    def _read_into(self, tensors: dict[str, Tensor]) -> None:
        # Each rank finds its own slices in the metadata, so no plan has to pass through a coordinator.
        planner = DefaultLoadPlanner()

        def make_plans() -> dict[str, list[ReadItem]]:
            by_file: dict[str, list[ReadItem]] = defaultdict(list)
            planner.set_up_planner(tensors, self._metadata)
            for item in planner.create_local_plan().items:
                by_file[self._metadata.storage_data[item.storage_index].relative_path].append(item)
            for name in by_file.keys() - self._local.keys():
                expected, step = self._sums[name], self.record["step"]
                self._local[name] = self._copies.find(step, name, expected) if self._copies else None
            return by_file

        plans = self._ranks.each(lambda: self._read(make_plans))
        names = sorted(self._sums.keys() - self._verified)
        wanted = self._ranks.total([name in plans and not self._local[name] for name in names])
        self._verify([name for name, count in zip(names, wanted, strict=True) if count])

        def read_files() -> None:
            for name, items in plans.items():
                self._read_file(name, items, planner)

        self._ranks.each(read_files)

    def _read_file(self, name: str, items: list[ReadItem], planner: DefaultLoadPlanner) -> None:
        def read(folder: Path) -> None:
            reader = dcp_reader(folder)
            reader.set_up_storage_reader(self._metadata, False)
            reader.read_data(LoadPlan(items), planner).wait()

        size = sum(self._metadata.storage_data[item.storage_index].length for item in items)
        if copy := self._local[name]:
            try:
                read(copy.parent)
            except Exception as error:  # the node's own disk failed, which says nothing of the checkpoint
                log.debug("Cannot load %s, so the shared copy is read: %r", copy, error)
                self._hash([name])
            else:
                self._bytes_read[0] += size
                return
        self._read(lambda: read(self._path))
        self._bytes_read[1] += size

    def _verify(self, names: list[str]) -> None:
        """Hash these files on the shared disk, a share on each rank."""
        self._ranks.each(lambda: self._hash(sorted(names)[self._ranks.rank :: self._ranks.size]))
        self._verified.update(names)

    def _hash(self, names: list[str]) -> None:
        def compare() -> None:
            if damage := find_damage(self._path, {name: self._sums[name] for name in names}):
                raise CheckpointUnreadable(f"{self._path}: {damage}")

        self._read(compare)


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

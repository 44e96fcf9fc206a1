"""Verifies and loads a checkpoint, and tells damage from every other failure."""

import contextlib
import errno
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from campaign.artifacts.checksums import COMPLETE, OWN_SUMS, Sums, find_damage
from campaign.base.disk import FORMAT, Record, read_record
from campaign.base.errors import CampaignError
from campaign.train.errors import CheckpointMismatch, CheckpointUnreadable, one_line
from campaign.train.ranks import Ranks, first_cause
from campaign.train.state import MODEL, TrainingState, check_fit, rank_key, unpack
from campaign.train.store import BOOKKEEPING, METADATA

_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO)
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "not enough memory")


def verify(path: Path, ranks: Ranks) -> Record:
    """Hash every file, a share on each rank, and return the bookkeeping."""

    def my_share() -> None:
        with _blaming(path):
            share = dict(sorted(sums.items())[ranks.rank :: ranks.size])
            if damage := find_damage(path, share):
                raise CheckpointUnreadable(f"{path}: {damage}")

    sums = ranks.first(lambda: _read_sums(path))
    ranks.each(my_share)
    return cast(Record, ranks.first(lambda: read_record(path / BOOKKEEPING)))


def load_state(path: Path, state: TrainingState, ranks: Ranks) -> Record:
    def read() -> tuple[dict[str, Any], dict[str, Tensor]]:
        with _blaming(path):
            metadata = FileSystemReader(path).read_metadata()
            key = rank_key(ranks.rank % record["world_size"])
            size = cast(TensorStorageMetadata, metadata.state_dict_metadata[key]).size
            packed = torch.empty(size, dtype=torch.uint8, device="cpu")
            _read_into({key: packed}, path)
        # The bytes are the ones that were saved, so what fails from here on is the program.
        own = unpack(packed)
        with _naming(path):
            tensors = state.targets(own, metadata)
        with _blaming(path):
            _read_into(tensors, path)
        return own, tensors

    record = verify(path, ranks)
    own, tensors = ranks.each(read)
    ranks.each(lambda: state.restore(own, tensors, same_rank=ranks.rank < record["world_size"]))
    return record


def load_weights(path: Path, weights: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Fill a model's state dict from a verified checkpoint."""

    def read() -> None:
        tensors = {MODEL + name: tensor for name, tensor in weights.items()}
        with _naming(path):
            check_fit(tensors, FileSystemReader(path).read_metadata())
        with _blaming(path):
            _read_into(tensors, path)

    ranks.each(read)


def _read_into(tensors: dict[str, Tensor], path: Path) -> None:
    # Each rank finds its own slices in the metadata, so no plan has to pass through a coordinator.
    state_dict_loader.load(tensors, storage_reader=FileSystemReader(path), no_dist=True)


def _read_sums(path: Path) -> Sums:
    with _blaming(path):
        if not (path / COMPLETE).exists():
            raise CheckpointUnreadable(f"{path}: {COMPLETE if path.exists() else 'the folder'} is missing")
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


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointMismatch as error:
        raise CheckpointMismatch(f"{path} does not fit this run: {error}") from None


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Hold the checkpoint responsible for an error, unless the machine is."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        cause = first_cause(error)[1] if isinstance(error, CheckpointException) else error
        if not _is_damage(cause):
            raise cause from None
        raise CheckpointUnreadable(f"{path}: {one_line(cause)}") from None


def _is_damage(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _DAMAGE
    if isinstance(error, CampaignError | MemoryError | torch.OutOfMemoryError) or not isinstance(
        error, Exception
    ):
        return False
    device_fault = isinstance(error, getattr(torch, "AcceleratorError", ()))
    return not device_fault and not any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)

"""Writes a snapshot as DCP shards, hashing the bytes on their way out."""

import contextlib
import dataclasses
import io
import os
import shutil
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import xxhash
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from campaign.artifacts.checksums import Sums
from campaign.base.disk import sync
from campaign.base.storage import optional
from campaign.train.errors import CheckpointFailed, one_line
from campaign.train.outages import RankWaiter
from campaign.train.ranks import Ranks, first_cause
from campaign.train.snapshot import StateSnapshot

warnings.filterwarnings("ignore", message=r"torch\.distributed is .* assuming the intent is to")


def write_shards(
    snapshot: StateSnapshot,
    folder: Path,
    ranks: Ranks,
    node_local: Callable[[], Path] | None,
    release: Callable[[], None],
    waiter: RankWaiter,
) -> Sums:
    """Write this rank's share durably into `folder`, by way of the folder that `node_local` gives.

    `release` is called once the snapshot has been read.
    """
    writer = _Writer(folder, node_local, release, waiter)
    try:
        state_dict_saver.save(
            dict(snapshot.state.tensors),
            storage_writer=writer,
            planner=_Planner(snapshot),
            process_group=ranks.group,
            no_dist=ranks.group is None,
        )
    except CheckpointException as error:
        rank, cause = first_cause(error)
        raise CheckpointFailed(f"{one_line(cause)} (rank {rank})") from None
    return writer.files.sums


class _Planner(DefaultSavePlanner):
    """Plans from the live tensors' placements, and takes the values from the snapshot."""

    def __init__(self, snapshot: StateSnapshot) -> None:
        super().__init__()
        self._copies, self._learned = snapshot.copies, snapshot.state.learned

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._copies[index.fqn]

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        # DCP takes a replicated tensor from any rank, but under DDP it is rank 0's buffers that count.
        taken: set[str] = set()
        plans = []
        for plan in all_plans:
            items = [item for item in plan.items if item.index.fqn not in taken]
            taken |= {item.index.fqn for item in items if item.type == WriteItemType.TENSOR} - self._learned
            plans.append(dataclasses.replace(plan, items=items))
        return super().create_global_plan(plans)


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


class _HashedFiles(FileSystem):
    """Gives DCP hashed files, and collects the shards' sums."""

    def __init__(self) -> None:
        self.sums: Sums = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        path = Path(path)
        file = _HashedFile(path)
        try:
            with file:
                yield file
        except Exception as error:
            with optional(f"delete {path}"):
                path.unlink()  # or it would keep a node's own disk full
            # torch.save buries a full disk under an assertion about its own file position.
            cause = file.error or error
            if isinstance(cause, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from None
            raise
        if path.suffix == ".distcp":
            self.sums[path.name] = {"size": path.stat().st_size, "xxh3_128": file.digest.hexdigest()}

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 made the folder. Making it again could revive one that a successor has withdrawn."""


class _Writer(FileSystemWriter):
    """Writes to the node's own disk and copies from there if it can, and else straight to the shared disk."""

    def __init__(
        self,
        folder: Path,
        node_local: Callable[[], Path] | None,
        release: Callable[[], None],
        waiter: RankWaiter,
    ) -> None:
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = self.files = _HashedFiles()
        self._folder, self._node_local, self._release = folder, node_local, release
        self._waiter = waiter

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if written_locally := self._write_locally(plan, planner):
            local, results = written_locally
            self._release()
            self._waiter.call(lambda: self._copy_from(local))
            return results
        write = super().write_data
        results = self._waiter.call(lambda: write(plan, planner))
        self._release()
        self._flush()  # not repeated: a failed fsync may have dropped the data, and the snapshot is gone
        return results

    def _copy_from(self, local: Path) -> None:
        for name in self.files.sums:
            shutil.copyfile(local / name, self._folder / name)
        self._flush()

    def _flush(self) -> None:
        for name, written in self.files.sums.items():
            sync(self._folder / name)
            if (size := (self._folder / name).stat().st_size) != written["size"]:
                raise OSError(f"{self._folder / name} took {size} of {written['size']} bytes")

    def _write_locally(
        self, plan: SavePlan, planner: SavePlanner
    ) -> tuple[Path, Future[list[WriteResult]]] | None:
        if self._node_local is None:
            return None
        try:
            self.path = local = self._node_local()
            return local, super().write_data(plan, planner)
        except OSError as error:
            message = f"the node's own disk is unusable ({error}); writing straight to the shared disk"
            warnings.warn(message, stacklevel=1)
            return None
        finally:
            self.path = self._folder

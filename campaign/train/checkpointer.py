"""Asynchronous, verified checkpoints for any training loop."""

import hashlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from campaign.base.errors import BadInput, CampaignError
from campaign.train.cadence import Cadence
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable, one_line
from campaign.train.ranks import Ranks, anywhere
from campaign.train.reader import load_state
from campaign.train.shards import write_shards
from campaign.train.snapshot import Snapshot
from campaign.train.state import TrainingState
from campaign.train.store import Store

NOT_FINISHED = 75


@dataclass(frozen=True)
class Save:
    """A committed checkpoint, and what it cost this rank in seconds."""

    step: int
    path: Path
    stall: float  # training stood still: the wait for the previous write, plus staging
    seconds: float  # from the call to the commit


class Checkpointer:
    """Saves in the background and resumes. Every rank makes the same calls, in the same order.

        with Checkpointer(model, optimizer, {"scheduler": scheduler}, folder="checkpoints") as checkpointer:
            for step in checkpointer.steps(1000):
                train(step)

    Under a campaign, the stage's folder, resume point and retention replace `folder` and `keep`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] = (),
        state: Mapping[str, Any] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        for name, value in (("every_steps", every_steps), ("every_seconds", every_seconds), ("keep", keep)):
            if value is not None and not value > 0:
                raise BadInput(f"{name} must be positive, not {value}")
        managed = _path("CAMPAIGN_CHECKPOINTS")
        if not (where := managed or folder):
            raise BadInput("Checkpointer needs folder=... outside a campaign")
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._state = TrainingState(model, optimizers, state or {})
        self._store = Store(Path(where).absolute(), _path("CAMPAIGN_STAGING") if managed else None)
        self._keep = None if managed else keep
        self._files = dict(files or {})
        self._ranks = Ranks()
        self._cadence = Cadence(every_steps, every_seconds, leader=self._ranks.rank == 0)
        self._cadence.expect(3 * sum(_local_bytes(parameter) for parameter in model.parameters()))
        self._snapshot = Snapshot()
        self._released = threading.Event()  # the snapshot may be overwritten
        self._released.set()
        self._writer: threading.Thread | None = None
        self._failure: CheckpointFailed | None = None
        self._saved: int | None = None
        self._closed = False
        self.saves: list[Save] = []
        self._cadence.listen()

    def steps(self, total: int) -> Iterator[int]:
        """Resume, then yield the remaining steps of 1 to `total`, saving on schedule and after the last."""
        start = self.load()
        if start > total:
            raise CheckpointMismatch(f"the checkpoint is at step {start}, beyond this run's {total} steps")
        for step in range(start + 1, total + 1):
            yield step
            if step < total:
                self.step(step)
        self.save(total)
        self.wait()

    def load(self) -> int:
        """Restore everything in place and return the checkpoint's step, or 0 if there has been none."""
        self.wait()
        if "CAMPAIGN_RESUME" not in os.environ or not _path("CAMPAIGN_CHECKPOINTS"):
            self._saved = self._load_newest()
        elif chosen := _path("CAMPAIGN_RESUME"):
            self._saved = self._load(chosen)
        self._cadence.restart()
        return self._saved or 0

    def step(self, step: int) -> None:
        """Say that `step` is done. Saves if one is due; if the job has to end, saves and exits 75."""
        stop, timed, failed = anywhere(
            [self._cadence.should_stop(), self._cadence.time_is_up(), self._failure is not None]
        )
        if failed:
            self.wait()
        if stop or timed or self._cadence.save_due(step):
            self.save(step)
        if stop:
            self.close()
            self._ranks.say(f"leaving as asked; the next attempt resumes from {self._store.path(step).name}")
            sys.exit(NOT_FINISHED)

    def save(self, step: int) -> None:
        """Copy the state and return, while it is written. Raises if an earlier save has failed."""
        if self._closed:
            raise CampaignError("this Checkpointer is closed")
        if step == self._saved:
            return
        started = time.monotonic()
        self._released.wait()
        if anywhere([self._failure is not None])[0]:
            self.wait()
        self._snapshot.take(self._state.capture(self._ranks.rank))
        self._released = threading.Event()
        arguments = (step, started, time.monotonic() - started, self._writer, self._released)
        # Not a daemon: a program that just ends still commits its last checkpoint.
        self._writer = threading.Thread(target=self._write, args=arguments, name=f"checkpoint-{step}")
        self._writer.start()
        self._saved = step
        self._cadence.restart()

    def wait(self) -> None:
        """Return once every save is committed, or raise CheckpointFailed."""
        if self._writer:
            self._writer.join()
        failure, self._failure = self._failure, None
        if failure:
            self._saved = None
            raise failure

    def close(self) -> None:
        """Wait, then give back the buffer, the signal handlers and the process group."""
        if self._closed:
            return
        self._closed = True
        try:
            self.wait()
        finally:
            self._cadence.close()
            self._snapshot = Snapshot()
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._cadence.close()  # the other ranks may be anywhere, so the error must not wait for them

    def _load(self, path: Path) -> int:
        record = load_state(path, self._state, self._ranks)
        self._cadence.save_seconds = record["write_seconds"]
        before = record["world_size"]
        resharded = (
            "" if before == self._ranks.size else f", resharded from {before} to {self._ranks.size} ranks"
        )
        self._ranks.say(f"resumed from {path}{resharded}")
        return int(record["step"])

    def _load_newest(self) -> int | None:
        damaged: dict[Path, CheckpointUnreadable] = {}
        for _, path in self._ranks.first(self._store.newest_first):
            try:
                step = self._load(path)
            except CheckpointUnreadable as error:
                self._ranks.say(f"passing over {error}")
                damaged[path] = error
                continue
            # Only now: with all of them set aside, the next run would start from nothing.
            self._ranks.first(lambda: [self._store.set_aside(each, "damaged") for each in damaged])
            return step
        if damaged:
            newest = next(iter(damaged.values()))
            raise CheckpointUnreadable(
                f"{newest}, and no earlier one is whole; to start over, move them away"
            )
        return None

    def _write(
        self,
        step: int,
        started: float,
        stall: float,
        previous: threading.Thread | None,
        released: threading.Event,
    ) -> None:
        try:
            if previous:
                previous.join()
            if self._failure is None:
                path = self._commit(step, released)
                seconds = self._cadence.save_seconds = time.monotonic() - started
                self.saves.append(Save(step, path, stall, seconds))
                self._ranks.say(f"saved {path.name} in {seconds:.2f} s; training stalled {stall:.3f} s")
        except BaseException as error:
            self._failure = CheckpointFailed(f"{self._store.path(step)} was not saved: {one_line(error)}")
            self._failure.__cause__ = None if isinstance(error, CampaignError) else error
            self._ranks.say(str(self._failure))
        finally:
            released.set()

    def _commit(self, step: int, released: threading.Event) -> Path:
        ranks, store, begun = self._ranks, self._store, time.monotonic()
        ranks.each(self._snapshot.check_finite)
        scratch = None
        try:
            scratch = ranks.first(lambda: store.begin(step))
            shares = ranks.gather(
                write_shards(self._snapshot, scratch, ranks, self._node_local(), released.set)
            )
            sums = {name: entry for share in shares for name, entry in share.items()}
            record = {
                "world_size": ranks.size,
                "torch": str(torch.__version__),
                "write_seconds": round(time.monotonic() - begun, 3),
            }
            path = ranks.first(lambda: store.commit(scratch, step, sums, record, self._files))
        except Exception:
            if scratch and ranks.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
            store.check_lease()  # the likelier cause of a folder that vanished
            raise
        if self._keep and ranks.rank == 0:
            try:
                store.prune(self._keep, step)
            except OSError as error:
                ranks.say(f"old checkpoints stay: {error}")
        return path

    def _node_local(self) -> Path | None:
        """The same folder in every attempt, so that what a killed one left is cleared."""
        root = _path("CAMPAIGN_NODE_LOCAL")
        owner = hashlib.sha256(os.fsencode(self._store.folder)).hexdigest()[:12]
        return root and root / f"checkpoint-{owner}-{self._ranks.rank}"


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value) if value else None


def _local_bytes(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "to_local", lambda: parameter)().nbytes)

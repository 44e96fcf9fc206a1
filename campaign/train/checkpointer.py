"""Asynchronous, verified checkpoints for any training loop."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from campaign.base.diagnosis import NOT_FINISHED
from campaign.base.disk import discard
from campaign.base.errors import BadInput, CampaignError
from campaign.base.storage import optional
from campaign.node.trainer.link import report
from campaign.node.trainer.schedule import SaveSchedule
from campaign.train import reporting
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable, one_line
from campaign.train.local import LocalCopies
from campaign.train.outages import RankWaiter
from campaign.train.probe import CheckpointProbe, CheckpointRejected, UserChecks
from campaign.train.ranks import Ranks, anywhere
from campaign.train.reader import Reader
from campaign.train.shards import write_shards
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import TrainingState
from campaign.train.store import Store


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
    A checkpoint is committed only if it passes a probe, to which `check` and `fixed_loss` add.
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
        compare: bool = True,
        check: Callable[[], bool] | None = None,
        fixed_loss: Callable[[], torch.Tensor | float] | None = None,
    ) -> None:
        for name, value in (("every_steps", every_steps), ("every_seconds", every_seconds), ("keep", keep)):
            if value is not None and not value > 0:
                raise BadInput(f"{name} must be positive, not {value}")
        for name, function in (("check", check), ("fixed_loss", fixed_loss)):
            if function is not None and not callable(function):
                raise BadInput(f"{name} must be a function without arguments, not {function!r}")
        managed = _path("CAMPAIGN_CHECKPOINTS")
        if not (where := managed or folder):
            raise BadInput("Checkpointer needs folder=... outside a campaign")
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._state = TrainingState(model, optimizers, state or {})
        self._store = Store(Path(where).absolute(), _path("CAMPAIGN_STAGING") if managed else None)
        self._keep = None if managed else keep
        self._files = dict(files or {})
        self._model, self._ranks = model, Ranks()
        unguarded = reporting.guard_is_off()
        self._probe = CheckpointProbe(self._ranks, compare and not unguarded, check, fixed_loss)
        self._replay_ends = {span[-1] for span in reporting.steps_to_replay() if span}
        node_local = _path("CAMPAIGN_NODE_LOCAL")
        self._copies = LocalCopies(node_local, self._store.folder) if node_local else None
        self._schedule = SaveSchedule(every_steps, every_seconds, leader=self._ranks.rank == 0)
        self._schedule.expect(3 * sum(_local_bytes(parameter) for parameter in model.parameters()))
        self._snapshot = StateSnapshot()
        self._released = threading.Event()  # the snapshot may be overwritten
        self._released.set()
        self._writer: threading.Thread | None = None
        self._failure: CheckpointFailed | None = None
        self._saved: int | None = None
        self._closed = False
        self.saves: list[Save] = []
        self._schedule.listen()

    def steps(self, total: int) -> Iterator[int]:
        """Resume, then yield the remaining steps of 1 to `total`, saving on schedule and after the last."""
        start = self.load()
        if start > total:
            raise CheckpointMismatch(f"the checkpoint is at step {start}, beyond this run's {total} steps")
        if self._ranks.rank == 0:
            report({"kind": "total", "step": total})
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
        if self._copies:
            self._copies.keep_only(self._saved)
            self._copies.remove_expired()
        self._schedule.restart()
        if self._ranks.rank == 0:
            reporting.announce("save", "keep", step=self._saved or 0)
        return self._saved or 0

    def step(self, step: int) -> None:
        """Say that `step` is done. Saves if one is due; if the job has to end, saves and exits 75."""
        stop, timed, failed = anywhere(
            [self._schedule.should_stop(), self._schedule.interval_has_passed(), self._failure is not None]
        )
        if failed:
            self.wait()
        if stop or timed or self._schedule.save_due(step) or step in self._replay_ends:
            self.save(step)
        if step in self._replay_ends:
            self.wait()  # a replay has passed only once its result has passed the probe
        if stop:
            self.close()
            if self._ranks.rank == 0:
                report({"kind": "leaving", "step": step})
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
        checks = self._probe.run_user_checks(self._model)
        self._released = threading.Event()
        arguments = (step, checks, started, time.monotonic() - started, self._writer, self._released)
        # Not a daemon, so that a program that just ends still commits its last checkpoint.
        # Not `start_thread` either: this is the user's process, and `_write` hands on its own errors.
        self._writer = threading.Thread(target=self._write, args=arguments, name=f"checkpoint-{step}")
        self._writer.start()
        self._saved = step
        self._schedule.restart()

    def wait(self) -> None:
        """Return once every save is committed, or raise CheckpointFailed."""
        if self._writer:
            self._writer.join()
        failure, self._failure = self._failure, None
        if failure:
            self._saved = None
            raise failure

    def close(self) -> None:
        """Wait, then give back the buffer, the node's own disk, the signal handlers and the process group."""
        if self._closed:
            return
        self._closed = True
        try:
            self.wait()
        finally:
            self._schedule.close()
            self._snapshot = StateSnapshot()
            if self._copies:
                self._copies.remove()
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._schedule.close()  # the other ranks may be anywhere, so the error must not wait for them

    def _load(self, path: Path) -> int:
        reader = Reader(path, self._ranks, self._copies)
        reader.load_state(self._state)
        record = self._probe.previous = reader.record
        self._schedule.save_seconds = record["write_seconds"]
        before = record["world_size"]
        resharded = (
            "" if before == self._ranks.size else f", resharded from {before} to {self._ranks.size} ranks"
        )
        local, shared = (f"{count / 1e6:,.3f} MB" for count in reader.bytes_read())
        sources = f"; read {local} from the nodes' own disks and {shared} from the shared one"
        self._ranks.say(f"resumed from {path}{resharded}{sources if self._copies else ''}")
        return int(record["step"])

    def _load_newest(self) -> int | None:
        """Load the newest whole checkpoint, if there is one, and set aside the damaged ones after it."""
        damaged: dict[Path, CheckpointUnreadable] = {}
        waiter = RankWaiter(self._ranks.rank)

        def set_damaged_aside() -> None:
            for each in damaged:
                self._store.set_aside(each, "damaged")

        for _, path in self._ranks.first(lambda: waiter.call(self._store.newest_first)):
            try:
                step = self._load(path)
            except CheckpointUnreadable as error:
                self._ranks.say(f"passing over {error}")
                damaged[path] = error
                continue
            # Only now: with all of them set aside, the next run would start from nothing.
            self._ranks.first(lambda: waiter.call(set_damaged_aside))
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
        checks: UserChecks,
        started: float,
        stall: float,
        previous: threading.Thread | None,
        released: threading.Event,
    ) -> None:
        """The background thread of one save. A failure is kept, and raised by the trainer's next call."""
        try:
            if previous:
                previous.join()
            if self._failure is None:
                path = self._commit(step, checks, released)
                seconds = self._schedule.save_seconds = time.monotonic() - started
                self.saves.append(Save(step, path, stall, seconds))
                if self._ranks.rank == 0:
                    report({"kind": "saved", "step": step, "stall": stall})
                self._ranks.say(f"saved {path.name} in {seconds:.2f} s; training stalled {stall:.3f} s")
        except BaseException as error:
            why = (
                f"it failed its probe: {error}" if isinstance(error, CheckpointRejected) else one_line(error)
            )
            self._failure = CheckpointFailed(f"{self._store.path(step)} was not saved: {why}")
            self._failure.__cause__ = None if isinstance(error, CampaignError) else error
            self._ranks.say(str(self._failure))
        finally:
            released.set()

    def _commit(self, step: int, checks: UserChecks, released: threading.Event) -> Path:
        """Probe, write and rename. Every rank's background thread makes the same collective calls."""
        ranks, store, begun = self._ranks, self._store, time.monotonic()
        figures = self._probe.examine(step, self._snapshot, checks)
        copies = self._copies
        node_local = functools.partial(copies.begin, step, self._snapshot.size) if copies else None
        waiter, scratch = RankWaiter(ranks.rank), None
        try:
            scratch = ranks.first(lambda: waiter.call(lambda: store.begin(step)))
            own_sums = write_shards(self._snapshot, scratch, ranks, node_local, released.set, waiter)
            shares = ranks.gather(own_sums)
            sums = {name: entry for share in shares for name, entry in share.items()}
            record = {
                "world_size": ranks.size,
                "torch": str(torch.__version__),
                "write_seconds": round(time.monotonic() - begun, 3),
                **figures,
            }
            path = ranks.first(lambda: store.commit(scratch, step, sums, record, self._files, waiter))
        except Exception:
            if scratch and ranks.rank == 0:
                discard(scratch)
            if self._copies:
                self._copies.keep_only(self._probe.previous.get("step"))
            with optional("read the lease"):
                store.check_lease()  # the likelier cause of a folder that vanished
            raise
        self._probe.previous = {"step": step, **figures}
        if self._copies:
            self._copies.keep_only(step)
        if self._keep and ranks.rank == 0:
            try:
                store.prune(self._keep, step)
            except OSError as error:
                ranks.say(f"old checkpoints stay: {error}")
        return path


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value) if value else None


def _local_bytes(parameter: torch.Tensor) -> int:
    return int((parameter.to_local() if isinstance(parameter, DTensor) else parameter).nbytes)

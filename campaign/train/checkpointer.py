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
from torch.optim import Optimizer

from campaign.base.diagnosis import NOT_FINISHED
from campaign.base.errors import BadInput, CampaignError
from campaign.node.trainer.link import report
from campaign.node.trainer.schedule import SaveSchedule
from campaign.train import reporting
from campaign.train.errors import CheckpointFailed, CheckpointMismatch, CheckpointUnreadable, one_line
from campaign.train.interpreter_time import InterpreterTime
from campaign.train.local import LocalCopies
from campaign.train.mirror import Mirror, ResumePoint
from campaign.train.on_failure import SaveOnFailure
from campaign.train.outages import RankWaiter
from campaign.train.probe import LAST_CHECKED, CheckpointProbe, CheckpointRejected, TakenSnapshot
from campaign.train.ranks import Ranks, anywhere
from campaign.train.reader import Reader
from campaign.train.replica_layout import find_replicas
from campaign.train.snapshot import StateSnapshot
from campaign.train.state import TrainingState
from campaign.train.store import Store
from campaign.train.writer import CheckpointWriter


@dataclass(frozen=True)
class Save:
    """A committed checkpoint, and what it cost this rank in seconds."""

    step: int
    path: Path
    stall: float  # training stood still: the wait for the last write, staging, and the writer's Python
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
        self._model, self._ranks = model, Ranks()
        unguarded = reporting.guard_is_off()
        self._probe = CheckpointProbe(self._ranks, compare and not unguarded, check, fixed_loss)
        self._replay_ends = {span[-1] for span in reporting.steps_to_replay() if span}
        node_local = _path("CAMPAIGN_NODE_LOCAL")
        self._copies = LocalCopies(node_local, self._store.folder) if node_local else None
        self._schedule = SaveSchedule(every_steps, every_seconds, leader=self._ranks.rank == 0)
        self._schedule.expect(3 * self._state.local_weight_bytes)
        self._snapshot, files = StateSnapshot(), dict(files or {})
        self._writer = CheckpointWriter(self._ranks, self._store, self._probe, self._copies, files)
        self._on_failure = SaveOnFailure(self._state, self._ranks, self._store, self._probe, files)
        self._mirror: Mirror | None = None
        self._is_unchecked = False  # it has resumed from a save on failure
        self._released = threading.Event()  # the snapshot may be overwritten
        self._released.set()
        self._thread: threading.Thread | None = None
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
            else:
                self._on_failure.end_step(step)
        self.save(total)
        self.wait()

    @torch.inference_mode(False)
    def load(self) -> int:
        """Restore everything in place and return the checkpoint's step, or 0 if there has been none."""
        self.wait()
        replicas = functools.cache(lambda: find_replicas(self._state, self._ranks))  # only if it matters
        mirror = self._mirror = self._mirror or Mirror.if_wanted(self._ranks, self._probe, replicas)
        resumed = mirror.resume(self._state) if mirror else None
        if resumed:
            self._saved = self._probe.previous.get("step")
            self._schedule.save_seconds = resumed.save_seconds
        elif "CAMPAIGN_RESUME" not in os.environ or not _path("CAMPAIGN_CHECKPOINTS"):
            self._saved = self._load_newest()
        elif chosen := _path("CAMPAIGN_RESUME"):
            self._saved = self._load(chosen)
        if self._copies:
            self._copies.keep_only(self._saved)
            self._copies.remove_expired()
        self._on_failure.start(replicas)
        self._schedule.restart(resumed.unsaved if resumed else 0)
        step = resumed.step if resumed else self._saved or 0
        if self._ranks.rank == 0:
            reporting.announce("save", "keep", step=step, from_mirror=bool(resumed))
        if mirror and resumed:
            self._in_background(step, mirror.spread)
        return step

    def step(self, step: int) -> None:
        """Say that `step` is done. Saves if one is due; if the job has to end, saves and exits 75."""
        self._on_failure.end_step(step)
        self._check_resumed(step)
        # A snapshot is never waited for, nor does it wait: it is put off while any rank still writes.
        is_busy = bool(self._thread and self._thread.is_alive()) or not (self._mirror and self._mirror.is_on)
        is_due = bool(self._mirror and self._mirror.is_due())
        schedule = self._schedule
        own = schedule.should_stop(), schedule.interval_has_passed(), self._failure is not None
        stop, timed, failed, is_busy, is_due = anywhere([*own, is_busy, is_due])
        if failed:
            self.wait()
        if stop or timed or schedule.save_due(step) or step in self._replay_ends:
            self.save(step)
        elif self._mirror and is_due and not is_busy and step != self._saved:
            taken = self._take_snapshot(step, time.monotonic())
            position = ResumePoint(step, schedule.unsaved_seconds, schedule.save_seconds)
            self._in_background(step, functools.partial(self._mirror.keep, taken, position))
        if step in self._replay_ends:
            self.wait()  # a replay has passed only once its result has passed the probe
        if stop:
            self.close()
            if self._ranks.rank == 0:
                report({"kind": "leaving", "step": step})
            self._ranks.say(f"leaving as asked; the next attempt resumes from {self._store.path(step).name}")
            sys.exit(NOT_FINISHED)

    @torch.inference_mode(False)
    def save(self, step: int) -> None:
        """Copy the state and return, while it is written. Raises if an earlier save has failed."""
        if self._closed:
            raise CampaignError("this Checkpointer is closed")
        self._check_resumed(step)
        if step == self._saved:
            return
        started = time.monotonic()
        if self._mirror:
            self._mirror.give_way()
        self._released.wait()
        if anywhere([self._failure is not None])[0]:
            self.wait()
        taken = self._take_snapshot(step, started)
        self._in_background(step, functools.partial(self._write, taken, self._thread))
        self._saved = step
        self._schedule.restart()

    def wait(self) -> None:
        """Return once every save is committed, or raise CheckpointFailed."""
        if self._thread:
            self._thread.join()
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
            if self._mirror:
                self._mirror.close(self._saved)
        finally:
            self._on_failure.close()
            self._schedule.close()
            self._snapshot = StateSnapshot()
            if self._copies:
                self._copies.remove()
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._on_failure.fail(error or BaseException())
            self._schedule.close()  # the other ranks may be anywhere, so the error must not wait for them

    @torch.inference_mode(False)  # or training could not write to the buffers that are made here
    def _take_snapshot(self, step: int, began: float) -> TakenSnapshot:
        self._snapshot.take(self._state.capture(self._ranks.rank))
        checks = self._probe.run_user_checks(self._model)
        self._released = threading.Event()
        return TakenSnapshot(step, self._snapshot, checks, began, time.monotonic() - began, self._released)

    def _in_background(self, step: int, work: Callable[[], None]) -> None:
        # Not a daemon, so that a program that just ends still commits its last checkpoint.
        # Not `start_thread` either: this is the user's process, and the work hands on its own errors.
        self._thread = threading.Thread(target=work, name=f"checkpoint-{step}")
        self._thread.start()

    def _check_resumed(self, step: int) -> None:
        if self._is_unchecked:
            self._is_unchecked = False
            try:
                self._probe.catch_up(step, self._model)
            except CheckpointRejected as error:
                raise CheckpointFailed(f"step {step} failed its probe: {error}") from None

    def _load(self, path: Path) -> int:
        reader = Reader(path, self._ranks, self._copies)
        reader.load_state(self._state)
        record = self._probe.previous = reader.record
        self._is_unchecked = LAST_CHECKED in record and reporting.runs_in_a_job()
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

    def _write(self, taken: TakenSnapshot, previous: threading.Thread | None) -> None:
        """The background thread of one save. A failure is kept, and raised by the trainer's next call."""
        step = taken.step
        try:
            if previous:
                previous.join()
            if self._mirror:
                self._mirror.begin_save(step)
            if self._failure is None:
                interpreter = InterpreterTime()
                path = self._writer.commit(taken, interpreter)
                self._prune(step)
                stall = taken.stall + interpreter.seconds
                seconds = self._schedule.save_seconds = time.monotonic() - taken.began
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
            taken.released.set()

    def _prune(self, newest: int) -> None:
        if self._keep and self._ranks.rank == 0:
            try:
                self._store.prune(self._keep, newest)
            except OSError as error:
                self._ranks.say(f"old checkpoints stay: {error}")


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value) if value else None

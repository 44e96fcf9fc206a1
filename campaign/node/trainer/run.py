"""One training, such as a call of `train()` or `fit()`, as an adapter drives it."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .failure_save import FailureSaver, Replication, say_off
from .failure_writer import Replica, ReplicaWriter
from .imports import preloadable
from .link import report, say, warn
from .metrics import numbers_in
from .protocol import NOT_FINISHED, AttemptSettings, Capability, HelloReport, TrainerReport, spans
from .saves import EARLIER_RUN, SaveFolders, is_adapters_checkpoint
from .saving import ORDERED_SAVE, AddUp, OwnSaves, write_ordered_save
from .schedule import SaveSchedule
from .trainings import earlier_trainings, note_training

if TYPE_CHECKING:
    from .job import TrainerJob

EXCHANGE_SECONDS = 0.2  # between two exchanges of the ranks, each of which waits for the device
MOST_STEPS_UNEXCHANGED = 20
UNSAVED_SECONDS = 60  # of training that are worth a save at the last step, in case the export fails
RETRY_SECONDS = 10  # after a save that failed
RETRY_RATIO = 10  # and so many times as long as it took, unless the trainer is to leave


class TrainingRun:
    """Every rank makes the same calls. Only `step`, `save` and those for a save on failure are collective.

    Steps count updates from 1. Only an attempt's first training is resumed and saved, since the stage has
    one series of checkpoints. Later ones are reported, with their steps counted on from the one before.
    """

    def __init__(
        self, job: TrainerJob, settings: AttemptSettings, save_folder: str | None, would_overwrite: bool
    ) -> None:
        self.save_folder = save_folder  # where the script's own checkpoints are to go
        self.start_from: str | None = None  # a checkpoint or an export whose weights a branch starts with
        self._job, self._settings = job, settings
        self._folders: SaveFolders | None = None
        self._schedule: SaveSchedule | None = None
        self._number, self._offset = 1, 0
        self._skips = spans(settings.get("skip", []))
        self._leader = self._exchanging = self._leaving = False
        self._saved: int | None = None
        self._pending: list[tuple[int, Any, Any]] = []
        self._phase: str | None = None
        self._failed_at = -math.inf  # when an ordered save last did
        self._is_finite = True  # the last step's loss and gradient norm
        self._own_saves: OwnSaves | None = None
        self._failure_saver: FailureSaver | None = None
        self._imported: list[str] = []
        with job.guard("prepare for training"):
            self._imported = preloadable(settings)
            earlier, self._offset = earlier_trainings(settings["folder"])
            self._number = earlier + 1
            # A script with checkpoints of another kind is handed those, and could not read the adapter's.
            if self._number == 1 and settings.get("script_layout", job.name) == job.name:
                self._folders = SaveFolders(settings, job.name, save_folder, would_overwrite)
                self.save_folder = self._folders.own
                self._own_saves = OwnSaves(self._folders)
            if self._number == 1 and not os.environ.get("CAMPAIGN_RESUME"):
                self.start_from = settings.get("start_from")

    @property
    def is_first(self) -> bool:
        return self._number == 1

    @property
    def is_followed(self) -> bool:
        """From `begin` until training ends or the adapter steps aside. It changes on all ranks at once."""
        return self._exchanging

    @property
    def takes_orders(self) -> bool:
        """After `begin`: whether it answers the job's orders and signals with a save."""
        return self._exchanging and self._schedule is not None

    @property
    def is_asked_to_save_on_failure(self) -> bool:
        return self._settings.get("on_failure") == "always" and self.is_first

    def resume_from(self, named: str | os.PathLike[str] | None, means_newest: bool = False) -> str | None:
        """The checkpoint to load, or None for step 0.

        `named` is the one that the script would load. `means_newest`: it has asked for the last one, or
        `named` is the newest in its own folder.
        """
        chosen = None if named is None else os.fspath(named)
        if self._folders and not self._job.aside:
            with self._job.guard("choose a checkpoint"):
                chosen = self._folders.choose(chosen, means_newest)
        elif chosen and not self.is_first and is_adapters_checkpoint(chosen):
            chosen = None  # the script has passed on `CAMPAIGN_RESUME`, which is of the first training
        if chosen:
            self.start_from = None
        return chosen

    def begin(
        self, step: int, total: int | None, *, leader: bool, add_up: AddUp, can: Collection[Capability]
    ) -> None:
        """Call once the checkpoint is loaded. `add_up` returns the sums of its numbers over all ranks."""
        self._close()  # a framework may begin again, as with a smaller batch
        self._leader, self._add_up, self._total, self._saved = leader, add_up, total, step
        self._exchanging, self._exchange_at = True, step + 1
        self._last_exchange, self._saved_at, self._retry_at = (step, time.monotonic()), time.monotonic(), 0.0
        withheld = ["resume", "save"] if self._folders is None else []
        if not self._settings.get("orders_saves"):
            withheld.append("save")
        self._can = [each for each in can if each not in withheld]
        if self._job.aside:
            return
        if "save" in self._can or "leave" in self._can:
            self._schedule = SaveSchedule(None, None, leader=leader)
        if self._schedule and "save" in self._can:
            self._schedule.listen()
        if leader and self._folders:
            self._folders.discard_unfinished()
            if self._folders.other_owner:
                owner = self._folders.other_owner.rpartition("/")[0]
                say(f"{self._folders.wanted} holds saves of {owner}, so these go to {self.save_folder}.")
            if self._folders.other_owner == EARLIER_RUN and step == 0 and not self.start_from:
                warn(
                    "shared folder",
                    f"It starts from step 0, though {self._folders.wanted} holds checkpoints of an earlier "
                    "run. They are left as they are. To go on from them, name that folder in "
                    "`checkpoints.path`.",
                )
            if self._folders.passed_over:
                text = f"It was not resumed from {self._folders.passed_over}, which another stage has saved."
                warn("shared folder", f"{text} To start from that, name it among the inputs.")
        self._hello: HelloReport = {
            "kind": "hello",
            "name": self._job.name,
            "can": sorted(self._can),
            "run": self._number,
            "step": self._offset + step,
            "total": None if total is None else self._offset + total,
            "saves_in": self.save_folder and os.path.abspath(self.save_folder),
            "imported": self._imported,
        }
        self._report(self._hello)

    def save_on_failure(self, new_replica: Callable[[], Replica | str]) -> bool:
        """After `begin`, if it is asked for. `new_replica` may return why it cannot be done.

        If this returns True, call `before_update`, `end_step` and `fail` as `FailureSaver` describes them.
        """
        replica: Replica | str = "the adapter has stepped aside"
        if self._folders is None and not self._job.aside:
            replica = "the script keeps checkpoints of another kind"
        elif not self._job.aside:
            with self._job.guard("prepare to save on failure"):
                replica = new_replica()
        if self._add_up([float(isinstance(replica, str))])[0]:
            if self._leader:
                say_off(replica if isinstance(replica, str) else "another rank cannot do it")
            return False
        assert self._folders
        assert not isinstance(replica, str)
        writer = ReplicaWriter(replica, self._folders)
        self._failure_saver = FailureSaver(writer, Replication(), self._withdraw_save_on_failure)
        self._can.append("save-on-failure")
        self._report({**self._hello, "can": sorted(self._can)})
        return True

    def _withdraw_save_on_failure(self) -> None:
        self._can.remove("save-on-failure")
        self._report({**self._hello, "can": sorted(self._can), "cannot": ["save-on-failure"]})

    def before_update(self) -> None:
        if self._failure_saver:
            self._failure_saver.before_update()

    def end_step(self, step: int) -> None:
        """It may be called again for the same step, once more of what belongs to it is done."""
        if self._failure_saver:
            self._failure_saver.end_step(step)

    def fail(self, error: BaseException) -> None:
        """Training ends with `error`. The last steps go first, since the guard may find the cause there."""
        if self._failure_saver:
            self.report_pending()
            self._failure_saver.fail(error)

    def should_skip(self, step: int) -> bool:
        """Whether this step is to use up its batches and change nothing. All ranks get the same answer."""
        skips = self._exchanging and "skip" in self._can
        return skips and any(self._offset + step in span for span in self._skips)

    def declare_counting(self, reports_steps: bool) -> None:
        """For a loop of the script's own: say whether the count of its updates is taken for its steps."""
        lost: list[Capability] = ["steps", "skip"] if "steps" in self._can and not reports_steps else []
        self._can = [each for each in self._can if each != "steps"]
        if reports_steps:
            self._can.append("steps")
        hello: HelloReport = {"kind": "hello", "name": self._job.name, "run": self._number, "counts": True}
        self._report({**hello, "can": sorted(self._can), "cannot": lost})

    def step(self, step: int, loss: Any = None, grad_norm: Any = None) -> bool:
        """Say that `step` is done. True, on all ranks at once, if `save` is to be called now.

        `loss` is this rank's, or None if it has none. Tensors are read only when the ranks next exchange.
        """
        if not self._exchanging:
            return False
        if self.should_skip(step):
            loss = grad_norm = None
            if self._leader and not self.should_skip(step - 1):
                last = next(span[-1] for span in self._skips if self._offset + step in span)
                say(f"Skipping the batches of steps {self._offset + step} to {last}.")
        self._pending.append((step, loss, grad_norm))
        awaited = step in self._settings.get("save_at", ())
        if step < self._exchange_at and not awaited and step != self._total:
            return False
        return self._exchange(step, awaited)

    def _exchange(self, step: int, awaited: bool) -> bool:
        """One sum tells every rank the orders and the step of the next exchange, and gives the mean loss."""
        rows, self._pending = self._read_pending(), []
        wishes = [0.0, 0.0]
        with self._job.guard("look for orders"):
            wishes = self._wishes(step, awaited)
        gap = self._steps_until_exchange(step) if self._leader else 0
        losses = [part for _, loss, _ in rows for part in ((0.0, 0.0) if loss is None else (loss, 1.0))]
        aside, leave, save, steps, *sums = self._add_up(
            [float(self._job.aside), *wishes, float(gap), *losses]
        )
        if aside:
            self._job.step_aside("it met an error on another rank")
            self._close()
            return False
        self._exchange_at = step + max(1, round(steps))
        means = (total / count if count else None for total, count in zip(sums[::2], sums[1::2]))
        self._report_steps([(each, mean, norm) for (each, _, norm), mean in zip(rows, means)])
        self._leaving = bool(leave) and step != self._total  # the export is all that is left
        return bool(leave or save)

    def _wishes(self, step: int, awaited: bool) -> list[float]:
        """Whether this rank wants all to leave, and to save."""
        now = time.monotonic()
        if self._schedule is None or now < self._failed_at + RETRY_SECONDS:
            return [0.0, 0.0]
        at_end = step == self._total and now - self._saved_at > UNSAVED_SECONDS
        due = awaited or at_end or (self._schedule.interval_has_passed() and now >= self._retry_at)
        return [float(self._schedule.should_stop()), float(due and "save" in self._can)]

    def _steps_until_exchange(self, step: int) -> int:
        """At most twice as many as last time, since one short step, such as the first, says little."""
        (then_step, then), now = self._last_exchange, time.monotonic()
        self._last_exchange = (step, now)
        steps = max(1, step - then_step)
        seconds_a_step = max(1e-6, (now - then) / steps)
        return min(MOST_STEPS_UNEXCHANGED, 2 * steps, math.ceil(EXCHANGE_SECONDS / seconds_a_step))

    def _read_pending(self) -> list[tuple[int, float | None, float | None]]:
        with self._job.guard("read the loss"):
            return [(step, _number(loss), _number(norm)) for step, loss, norm in self._pending]
        return [(step, None, None) for step, _, _ in self._pending]

    def _report_steps(self, rows: list[tuple[int, float | None, float | None]]) -> None:
        self._note_values(rows)
        if rows and "steps" in self._can:
            self._report({"kind": "steps", "rows": [(self._offset + row[0], *row[1:]) for row in rows]})

    def save(self, step: int, name: str, write: Callable[[str], object], spent: float = 0.0) -> None:
        """Have `write` make a whole checkpoint at the path that it is given, and leave if that was ordered.

        `name` is the checkpoint's, in the framework's layout. A save that fails is tried again later.
        `spent` is the seconds that it has taken already, where `write` only links what has been written.
        """
        if step != self._saved:
            assert self._folders
            began = time.monotonic()
            with self.phase("save"):
                saved = write_ordered_save(self._folders, name, write, self._add_up, self._leader)
            if not saved:
                self._failed_at = time.monotonic()
                self._retry_at = self._failed_at + RETRY_RATIO * (self._failed_at - began)
                return
            self._note_save(step, began - spent)
            if self._leader and self._failed_at > -math.inf:
                warn(ORDERED_SAVE, "")
        if self._leaving:
            self.leave(step)

    def leave(self, step: int) -> None:
        """End the process as not finished. It raises, so that the script's export does not run."""
        self._report({"kind": "leaving", "step": self._offset + step})
        if self._leader:
            say(f"Saved step {step}, and leaving as asked.")
        self._close_failure_saver()
        raise SystemExit(NOT_FINISHED)

    @contextlib.contextmanager
    def own_save(
        self, step: int, path: str | os.PathLike[str], name: str, spent: float = 0.0
    ) -> Iterator[None]:
        """Around a save of the script's own that can be resumed from, until it is complete.

        `name` is what the stage calls it: the step, in the framework's layout. It is not collective.
        `spent` is as for `save`.
        """
        began = time.monotonic() - spent
        own = self._own_saves if self._leader and not self._job.aside else None
        if own and "resume" in self._can:  # a script that resumes by itself would not find a copy
            self._note_values(self._read_pending())
            own.keep_last_good(name, self._is_finite)
        linked = own is None or own.begin(os.fspath(path), name)
        with self.phase("save"):
            yield
            linked = own is None or (own.end(os.fspath(path), name) and linked)
        if linked:
            self._note_save(step, began)
        self._saved = step  # the same on every rank

    def _note_values(self, rows: list[tuple[int, float | None, float | None]]) -> None:
        for _, *values in rows[-1:]:
            self._is_finite = all(value is None or math.isfinite(value) for value in values)

    def _note_save(self, step: int, began: float) -> None:
        self._saved, self._saved_at = step, time.monotonic()
        self._report({"kind": "saved", "step": self._offset + step, "stall": self._saved_at - began})
        if self._schedule:
            self._schedule.save_seconds = self._saved_at - began
            self._schedule.restart()

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """Report whatever the framework logs. What is not a number is left out."""
        if self._leader:
            self._report({"kind": "metrics", "step": self._offset + step, "values": numbers_in(values)})

    def later_metrics(self, step: int) -> Callable[[Mapping[str, Any]], None]:
        """For an evaluation after training has ended at `step`. It keeps nothing of the trainer alive."""
        step, is_heard = self._offset + step, self._leader and not self._job.aside

        def metrics(values: Mapping[str, Any]) -> None:
            if is_heard:
                report({"kind": "metrics", "step": step, "values": numbers_in(values)})

        return metrics

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Around a pause in training, such as "evaluation", "save" or "compile"."""
        outer = self._phase
        self.set_phase(name)
        try:
            yield
        finally:
            self.set_phase(outer)

    def set_phase(self, name: str | None) -> None:
        """For frameworks that tell of a pause's start and end apart. None is training."""
        if name != self._phase:
            self._phase = name
            self._report({"kind": "phase", "name": name})

    def report_pending(self, *failed: tuple[int, float | None, float | None]) -> None:
        """Once no step will follow: report those since the last exchange, with this rank's loss.

        `failed` is a step that the framework raises on, with its loss and gradient norm.
        """
        rows, self._pending = self._read_pending(), []
        self._report_steps([*rows, *failed])

    def finish(self, step: int) -> None:
        """Training has come to its own end, at the total or earlier. Not after an exception."""
        if not self._exchanging:
            return
        self.report_pending()
        self._report({"kind": "finished", "step": self._offset + step})
        self._close()
        with self._job.guard("note the end of training"):
            note_training(self._settings["folder"], self._number, self._offset + step, self._leader)

    def _close(self) -> None:
        self._exchanging = False
        if self._schedule:
            self._schedule.close()
        self._close_failure_saver()

    def _close_failure_saver(self) -> None:
        if self._failure_saver:
            self._failure_saver.close()
            self._failure_saver = None

    def _report(self, message: TrainerReport) -> None:
        if self._leader and not self._job.aside:
            report(message)


def _number(value: Any) -> float | None:
    return None if value is None else float(value.item() if hasattr(value, "item") else value)

"""Follows a training loop that the script has written itself, around an engine such as DeepSpeed's.

Such a script keeps its own counters and its place in the data, and only its own saves hold them. So it is
never resumed or ordered to save. Its updates and saves are reported, the update of a bad batch is dropped,
and when it is asked to leave, it does so after its next save.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .deadline import current_deadline
from .link import warn
from .protocol import Capability, read_settings
from .saves import SaveFolders, is_overwritten, is_within
from .saving import AddUp

if TYPE_CHECKING:
    from .job import TrainerJob

# Packages with a loop of their own, which drive an engine for the script.
_TRAINERS = ("transformers", "trl", "lightning", "pytorch_lightning", "lightning_fabric", "megatron")
_COPY = re.compile(r"(?<![a-z])(best|export)(?![a-z])", re.IGNORECASE)


def is_driven(*also: str) -> bool:
    """Whether the caller was called by a trainer or by one of the packages `also`, and not by a script."""
    callers, frame = set(), sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        callers.add(str(frame.f_globals.get("__name__")).partition(".")[0])
    return "campaign.train" in sys.modules or not callers.isdisjoint((*_TRAINERS, *also))


class ScriptLoop:
    """One for each process. All ranks make the same updates, but the leader alone may save."""

    def __init__(self, job: TrainerJob) -> None:
        self.step = 0  # the updates so far, counted on from the checkpoint that the script has loaded
        self.knows_step = True
        self.begun = False
        self._job, self._settings = job, read_settings()
        self.owner = self._settings["owner"]
        self._can: set[Capability] = set()
        self._losses: list[Any] = []
        self._buffers: list[tuple[Any, Any]] = []  # each with a copy from before the step that is skipped
        self._folders: set[str] = set()  # that the script has saved into
        self._following = self._resumes = self._asked = self._just_saved = False
        self._counts_otherwise = False

    @staticmethod
    def hooked(
        original: Callable[..., Any], hook: Callable[..., Any], followed: Container[Any]
    ) -> Callable[..., Any]:
        """A method that calls `hook(original, ...)` for the engines in `followed`, and else the original."""

        @functools.wraps(original)
        def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if engine in followed:
                return hook(original, engine, *args, **kwargs)
            return original(engine, *args, **kwargs)

        return method

    def loaded(self, path: str | None, step: int | None, named: int | None) -> None:
        """The script has loaded `path`, or found nothing to load. `step` is None if it is not known.

        `named` is the step that the job reads in the checkpoint's name, if it does.
        """
        if self.begun and step != self.step:
            self._losses.clear()
            self.knows_step = False
        if not self.begun:
            self._resumes, self.step, self.knows_step = True, step or 0, step is not None
            self._counts_otherwise = path is not None and self._is_misnamed(path, named)

    def keep_buffers(self, buffers: Iterable[Any]) -> None:
        """If the next step is skipped, copy what its forward pass changes, such as a batch norm's means."""
        skips = any(first <= self.step + 1 <= last for first, last in self._settings.get("skip", ()))
        self._buffers = [(buffer, buffer.clone()) for buffer in buffers] if skips else []

    def begin(self, *, leader: bool, add_up: AddUp, can: Iterable[Capability]) -> None:
        """Call on every rank as the first batch is trained."""
        self.begun = self._following = True
        self._leader, self._add_up, self._can = leader, add_up, set(can)
        if not self.knows_step or self._counts_otherwise:
            self._can -= {"steps", "skip"}
        # A script that has loaded nothing in a later attempt may have resumed by means that we cannot see.
        unconfirmed = not (
            self._resumes
            or os.environ.get("CAMPAIGN_ATTEMPT") == "1"
            or self._settings.get("resume_layout") == self._job.name
            or self._settings.get("discarded_since")
        )
        now = self._can - {"steps", "skip"} if unconfirmed else self._can
        self._run = self._job.new_run(None)
        self._run.begin(self.step, None, leader=leader, add_up=add_up, can=now)
        self._reports_steps, self._skips = "steps" in now, "skip" in now
        self._run.declare_counting(self._reports_steps)
        atexit.register(self._report_last_steps, os.getpid())

    def _report_last_steps(self, pid: int) -> None:
        # After an error, reading a tensor may wait for ever on a collective that will not end.
        if self._following and self._leader and os.getpid() == pid and not hasattr(sys, "last_value"):
            self._run.report_pending()

    def stop(self, why: str) -> None:
        """Step aside at once. Only for a reason that all ranks meet at the same step."""
        self._following, self.begun = False, True
        self._job.step_aside(why)

    def take_loss(self, loss: Any) -> None:
        """The loss of one micro-batch."""
        if self._following and "steps" in self._can and not self._job.aside:
            with self._job.guard("read the loss"):
                self._losses.append(loss.detach().float().mean())

    def before_update(self) -> bool:
        """Whether to drop this update. It raises SystemExit if the script is to leave instead.

        By now the script has written whatever it keeps beside its last save, on every rank.
        """
        if self._following and "steps" in self._can and not self.knows_step:
            self.stop("the script has loaded another step in the middle of training")
        if not self._following:
            return False
        if self._asked and self._add_up([float(self._just_saved and self._may_leave())])[0]:
            self._run.leave(self.step)
        self._just_saved = False
        return self._run.should_skip(self.step + 1)

    def _may_leave(self) -> bool:
        """A script that has shown no sign of resuming keeps the rest of its walltime, in which it may end."""
        if not self._leader:
            return False
        grace = self._settings.get("grace", 0)
        return self._resumes or time.time() < (current_deadline() or math.inf) - grace

    def after_update(self, grad_norm: Any, buffers: Callable[[], Iterable[Any]]) -> None:
        self.step += 1
        if not self._following:
            return
        loss = None
        with self._job.guard("follow an update"):
            loss = sum(self._losses) / len(self._losses) if self._losses else None
            if self._skips:
                for buffer, copy in self._buffers:
                    buffer.data.copy_(copy)
                self.keep_buffers(buffers())
        self._losses.clear()
        self._asked |= self._run.step(self.step, loss, grad_norm)
        self._following = self._run.is_followed

    def metrics(self, read: Callable[[], Mapping[str, Any]], step: int | None = None) -> None:
        """Report what `read` returns. `step` is the script's own, for where the updates are not its steps."""
        if self._following and self._leader and not self._job.aside:
            step = self.step if self._reports_steps else step
            with self._job.guard("report metrics"):
                if isinstance(step, int):
                    self._run.metrics(step, read())

    def learning_rate(self, optimizer: Any) -> None:
        """Report that of the first group. One in a tensor is left out, as reading it waits for the device."""

        def read() -> dict[str, float]:
            rate = (getattr(optimizer, "param_groups", None) or [{}])[0].get("lr")
            return {"lr": rate} if isinstance(rate, float) else {}

        self.metrics(read)

    @contextlib.contextmanager
    def save(self, path: str, named: int | None, prefix: str) -> Iterator[None]:
        """Around a save of the script's own. The stage calls it `prefix` and its step."""
        if not self._following or self._job.aside:
            yield
            return
        is_copy, step = True, None
        with self._job.guard("follow a save"):
            is_output = is_within(path, self._settings["folder"])
            is_copy = is_output or bool(_COPY.search(os.sep.join(os.path.normpath(path).split(os.sep)[-2:])))
            if self._leader and not is_copy:
                self._check_save(path, named)
            step = self.step if self.knows_step else named
        if is_copy or step is None or is_overwritten(path):
            saving = self._run.phase("save")
        else:
            saving = self._run.own_save(step, path, f"{prefix}{step}")
        with saving:
            yield
        self._just_saved |= not is_copy

    def _check_save(self, path: str, named: int | None) -> None:
        """A save shows that the script would have resumed through its engine, and how it counts."""
        self._counts_otherwise |= self._is_misnamed(path, named)
        reports_steps = "steps" in self._can and self.knows_step and not self._counts_otherwise
        if reports_steps != self._reports_steps:
            self._reports_steps = reports_steps
            self._run.declare_counting(reports_steps)
        folder = os.path.dirname(os.path.abspath(path))
        if folder not in self._folders:
            self._folders.add(folder)
            if owner := SaveFolders(self._settings, self._job.name, folder).other_owner:
                text = f"It saves into {folder}, as {owner.rpartition('/')[0]} does or did."
                warn("shared folder", f"{text} It may resume from that run's files: give each a folder.")

    def _is_misnamed(self, path: str, named: int | None) -> bool:
        """In the stage's folder the name gives the step, so it must agree with ours. It may count from 0."""
        in_place = is_within(path, os.environ["CAMPAIGN_CHECKPOINTS"])
        return in_place and named is not None and abs(named - self.step) > 1

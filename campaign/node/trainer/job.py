"""What an adapter is given when it is installed."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

from .ddp_buckets import GradientBuckets
from .link import debug, report, say
from .protocol import read_settings
from .run import TrainingRun
from .script_loop import ScriptLoop, is_driven


class TrainerJob:
    """One adapter's way to the job, in one process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.aside = False  # the adapter has met an error, and must change nothing more

    def new_run(
        self, save_folder: str | os.PathLike[str] | None, would_overwrite: bool = False
    ) -> TrainingRun:
        """Call on every rank as training is set up. `save_folder` is where the script's own saves go.

        `would_overwrite`: it holds saves that the script does not resume from, and would replace or delete.
        """
        folder = None if save_folder is None else os.fspath(save_folder)
        return TrainingRun(self, read_settings(), folder, would_overwrite)

    def script_loop(self) -> ScriptLoop:
        """In place of `new_run`, for a library whose user writes the training loop."""
        return ScriptLoop(self)

    is_driven = staticmethod(is_driven)
    gradient_buckets = GradientBuckets

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Around a pause that comes before there is a run, such as "compile"."""
        leads = os.environ.get("RANK", "0") == "0" and not self.aside
        if leads:
            report({"kind": "phase", "name": name})
        try:
            yield
        finally:
            if leads:
                report({"kind": "phase", "name": None})

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """An error inside makes the adapter step aside. Keep the script's own code and `run.step` outside."""
        try:
            yield
        except Exception as error:
            debug(traceback.format_exc())
            self.step_aside(f"it could not {what} ({type(error).__name__}: {error})")

    @staticmethod
    def say(text: str) -> None:
        """Write a line to the attempt's log."""
        say(text)

    def step_aside(self, why: str) -> None:
        """Say so once. The other ranks follow at their next exchange in `run.step`."""
        if not self.aside:
            self.aside = True
            if os.environ.get("LOCAL_RANK", "0") == "0":
                say(f"The {self.name} adapter steps aside, and training goes on without it: {why}.")
                report({"kind": "aside", "why": f"the {self.name} adapter stepped aside, as {why}"})

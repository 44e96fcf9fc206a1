"""The job's side: a thread for each tracker starts its process, and tells it which steps were kept.

The process reads the stored metrics, so training never waits for it, and a later one sends what it missed.
"""

import contextlib
import importlib.util
import json
import logging
import math
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

from campaign.base import clock
from campaign.base.disk import Record
from campaign.base.storage import optional
from campaign.chain.stage_run import StageRun
from campaign.job.tracking.process import JOB_SIGNALS
from campaign.journal.events import StageWarning
from campaign.journal.kept_metrics import has_trained, kept_steps
from campaign.node import threads

SYNC_SECONDS = 10
REPLY_SECONDS = 600
LOOK_SECONDS = 1  # between two looks for a later job, while an answer is awaited
RETRY_SECONDS = 600  # after a failure
CLOSE_SECONDS = 20  # and so the longest that a tracker keeps a job from leaving

_TITLES = {"tensorboard": "TensorBoard", "wandb": "W&B"}
_HEADER_BYTES = 40  # a file of at most this size has no rows

log = logging.getLogger(__name__)


class Trackers:
    """Those that the stage asks for. They stop at once if a later job takes over."""

    def __init__(self, run: StageRun, is_superseded: Callable[[], bool]) -> None:
        self._feeds = [TrackerFeed(run, name, is_superseded) for name in _installed(run)]

    def finish(self) -> None:
        """No attempt will follow, so have the rest sent."""
        for feed in self._feeds:
            feed.finish()

    def close(self) -> None:
        self.finish()
        deadline = clock.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.close(max(0, deadline - clock.monotonic()))


def _installed(run: StageRun) -> list[str]:
    stage, found = run.stage, []
    by_default = stage.tensorboard is None and os.environ.get("CAMPAIGN_TENSORBOARD") != "off"
    for name, is_asked in (("tensorboard", stage.tensorboard), ("wandb", stage.wandb.enabled)):
        if not (is_asked or (name == "tensorboard" and by_default)):
            continue
        advice = f"{name} is not installed for {sys.executable}: pip install {name}"
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:  # a folder of that name, such as a tracker's own logs, has none
            found.append(name)
        elif is_asked:
            _warn(run, name, advice)
        elif not run.attempts:
            log.debug("No TensorBoard run is written, since %s.", advice)
    return found


def _warn(run: StageRun, name: str, why: str) -> None:
    """Once for a stage, until the tracker has worked again."""
    if not run.generation.warnings.get(name):
        reason = f"{_TITLES[name]} does not get all metrics, which the report still has: {why}."
        log.warning("%s", reason)
        with optional("record a tracker's failure"):
            run.record(StageWarning(topic=name, reason=reason))


class TrackerFailed(Exception):
    """Its process has answered with an error, has died, or has not answered."""


class TrackerFeed:
    def __init__(self, run: StageRun, name: str, is_superseded: Callable[[], bool]) -> None:
        self._run, self._name, self._is_superseded = run, name, is_superseded
        self._process: subprocess.Popen[bytes] | None = None
        self._finishing = threading.Event()
        self._is_abandoned = False
        self._thread = threads.start_thread(name, self._feed)

    def finish(self) -> None:
        self._finishing.set()

    def close(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._is_abandoned = True
            if process := self._process:
                process.kill()
            _warn(self._run, self._name, f"it had not caught up {CLOSE_SECONDS} s after the job's work")

    def _must_stop(self) -> bool:
        return self._is_abandoned or self._is_superseded()

    def _feed(self) -> None:
        pause, is_last, has_retried = SYNC_SECONDS, False, False
        while not is_last:
            is_last, pause = self._finishing.wait(pause), SYNC_SECONDS
            if self._must_stop():
                break
            try:
                self._sync(is_last)
            except (TrackerFailed, OSError, ValueError) as error:
                self._end_process()
                if self._must_stop():
                    break
                if is_last and not has_retried:  # the signal that ends a job ends W&B's helper process too
                    is_last, has_retried = False, True
                    continue
                _warn(self._run, self._name, str(error))
                pause = RETRY_SECONDS
        self._end_process()

    def _sync(self, is_last: bool) -> None:
        run = self._run
        if self._process is None:
            if not self._has_rows():
                return
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # which the process inherits
            try:
                self._process = self._start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps(self._request(is_last)).encode() + b"\n")
        self._process.stdin.flush()
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        deadline = clock.monotonic() + REPLY_SECONDS
        while not waiting.poll(1000 * LOOK_SECONDS):
            if self._must_stop() or clock.monotonic() > deadline:
                raise TrackerFailed(f"it has not answered for {REPLY_SECONDS} s")
        if not (reply := self._process.stdout.readline()):
            raise TrackerFailed("its process has died")
        if error := json.loads(reply):
            raise TrackerFailed(error)
        if is_last and run.generation.warnings.get(self._name) and not self._must_stop():
            with optional("record that a tracker works again"):
                run.record(StageWarning(topic=self._name, reason=""))

    def _has_rows(self) -> bool:
        run = self._run
        for attempt in reversed(run.attempts):
            for file in (run.dir.curve(run.name, attempt.number), run.dir.metrics(run.name, attempt.number)):
                with contextlib.suppress(FileNotFoundError):
                    if file.stat().st_size > _HEADER_BYTES:
                        return True
        return False

    def _start(self) -> subprocess.Popen[bytes]:
        stage = self._run.stage
        own = {
            name: value
            for name, value in (stage.site.env | stage.env).items()
            if name.startswith("WANDB_") or name.lower().endswith("_proxy")
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "campaign.job.tracking.process", self._name, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | own | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )

    def _request(self, is_last: bool) -> Record:
        """Each is complete, so that a new process needs no earlier one."""
        run, history = self._run, self._run.state.history
        generation = history.generation(run.version)
        states = {
            each.number: (each.ended is not None, has_trained(each)) for each in history.attempts(run.version)
        }
        trusted = max(generation.checkpoints.keys() - generation.doubted, default=-1)
        return {
            "run_dir": str(run.dir.path),
            "stage": run.name,
            "generation": run.version.generation,
            "wandb": run.stage.wandb.model_dump(),
            "attempts": [[*each, *states[each.attempt]] for each in kept_steps(run.version, history)],
            "settled": math.inf if generation.done else trusted,
            "is_last": is_last,
        }

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

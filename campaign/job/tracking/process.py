"""A tracker's process. For each request from its job it answers with a line of JSON: an error, or nothing."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from campaign.base import clock
from campaign.base.disk import Record, make_folder
from campaign.job.tracking.rows import TrackedAttempt
from campaign.journal.layout import RunDir
from campaign.node import threads

# The job handles these, and then has the rest sent. This process starts with them blocked.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class TrackerRun(Protocol):
    def sync(self, attempts: Sequence[TrackedAttempt], settled: float) -> None:
        """Send what is due. Steps up to `settled` are not expected to be rolled back or done again."""

    def close(self) -> None: ...


def open_run(tracker: str, request: Record) -> TrackerRun:
    run, stage = RunDir(Path(request["run_dir"])), request["stage"]
    folder = run.tracker_folder(tracker, stage, request["generation"])
    make_folder(folder)
    if tracker == "tensorboard":
        from campaign.job.tracking.tensorboard_run import TensorBoardRun

        return TensorBoardRun(run, stage, folder)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    from campaign.job.tracking.wandb_run import WandbRun

    return WandbRun(run, stage, folder, request["wandb"])


def _leave_with(parent: int) -> None:
    """A tracker that hangs must not outlive a job that was killed."""
    while os.getppid() == parent:
        clock.sleep(1)
    os._exit(1)


def main(tracker: str, parent: int) -> None:
    for warning in JOB_SIGNALS:
        signal.signal(warning, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    run = None
    threads.start_thread("parent", lambda: _leave_with(parent))
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # a library may print
        for request in map(json.loads, sys.stdin):
            failure = ""
            try:
                run = run or open_run(tracker, request)
                run.sync([TrackedAttempt(*each) for each in request["attempts"]], request["settled"])
                if request["is_last"]:
                    run.close()
            except Exception as error:
                failure = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
            print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""Stands in for a cluster: waits for one job's turn, runs its script, and enforces its walltime."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from campaign_example.spool import SpooledJob

POLL_SECONDS = 0.1


def main() -> None:
    spool = Path(sys.argv[1])
    job = SpooledJob(spool, sys.argv[2])
    request = job.read("request")
    if request["after"]:
        predecessor = SpooledJob(spool, request["after"])
        while predecessor.is_live() and not job.read("release") and not job.read("cancel"):
            time.sleep(POLL_SECONDS)
    ending, exit_code = ("cancelled", None) if job.read("cancel") else run(job, request)
    job.write("end", {"ending": ending, "exit_code": exit_code})


def run(job: SpooledJob, request: dict) -> tuple[str, int | None]:
    excluded = job.read("exclude")
    hosts = (host for number in itertools.count(1) if (host := f"slot{number}") not in excluded)
    deadline = time.time() + request["walltime"]
    job.write("allocation", {"hosts": list(itertools.islice(hosts, request["nodes"])), "deadline": deadline})
    env = os.environ | {"SPOOL_JOB": str(job.folder)}
    script = subprocess.Popen(["bash", job.folder / "script"], env=env)
    try:
        while (code := script.poll()) is None:
            if job.read("cancel"):
                return "cancelled", None
            if time.time() > deadline:
                return "walltime", None
            time.sleep(POLL_SECONDS)
        return "failed" if code else "completed", code if code >= 0 else 128 - code
    finally:
        kill_processes(job)


def kill_processes(job: SpooledJob) -> None:
    """Nothing of a job may outlive it, or its successor would share its checkpoints with it."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("SPOOL_JOB") == str(job.folder):
            with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended by itself
                process.kill()


if __name__ == "__main__":
    main()

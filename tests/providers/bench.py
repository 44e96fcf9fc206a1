"""One scheduler, with the short forms that its tests share."""

import contextlib
import json
import shlex
import sys
import uuid

import pytest

from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobRequest, SchedulerError
from campaign_providers.local.processes import identify
from tests.support.waiting import wait_for

SLURM_MARKS = [pytest.mark.slurm, pytest.mark.xdist_group("providers-slurm")]
PRINT_ALLOCATION = """
import dataclasses, json, pathlib, sys
from campaign_providers.clients import scheduler_client
clients = {kind: scheduler_client(kind, pathlib.Path(sys.argv[1])) for kind in ("local", "slurm", "pbs")}
print(json.dumps({kind: dataclasses.asdict(a) for kind, c in clients.items() if (a := c.allocation())}))
"""


class Bench:
    def __init__(self, kind, folder, cluster=None):
        self.kind = kind
        self.folder = folder
        self.cluster = cluster
        self.client = scheduler_client(kind, folder / "jobs")
        self.requests = {}

    def request(self, command="true", **fields):
        name = f"test-{uuid.uuid4().hex[:8]}"
        defaults = {"name": name, "nodes": 1, "walltime": 300, "log": self.folder / "logs" / f"{name}.log"}
        argv = ("bash", "-c", command) if isinstance(command, str) else command
        return JobRequest(**{"command": argv, "workdir": self.folder, **defaults, **fields})

    def submit(self, command="true", **fields):
        request = self.request(command, **fields)
        job = self.client.submit(request)
        self.requests[job] = request
        return job

    def start_gated(self, then="true", **fields):
        """A running job that goes on once `open_gate` is called."""
        job = self.submit(f"echo waiting; until [ -e gate ]; do sleep 0.1; done; {then}", **fields)
        wait_for(lambda: "waiting" in self.log(job), f"job {job} to start")
        return job

    def open_gate(self):
        (self.folder / "gate").touch()

    def submit_reporter(self, **fields):
        return self.submit((sys.executable, "-c", PRINT_ALLOCATION, str(self.folder / "jobs")), **fields)

    def report(self, job):
        """What each kind of client took for its allocation, inside a reporter."""
        assert self.ended(job).ending == "completed", self.log(job)
        return json.loads(self.log(job))

    def info(self, job):
        return self.client.status([job])[job]

    def ended(self, job):
        return wait_for(lambda: (info := self.info(job)).ending and info, f"job {job} to end")

    def cancel(self, job):
        self.client.cancel(job, self.requests[job].name)

    def log(self, job):
        path = self.requests[job].log
        return path.read_text() if path.exists() else ""

    def clear(self):
        for job in reversed(self.requests):
            with contextlib.suppress(SchedulerError):
                self.cancel(job)


def on(*kinds):
    """Run a test with the `bench` fixture on each of these schedulers."""
    params = [pytest.param(kind, marks=SLURM_MARKS if kind == "slurm" else []) for kind in kinds]
    return pytest.mark.parametrize("bench", params, indirect=True)


def fake_client(folder, monkeypatch, name, script):
    """Put a shell script first on PATH, in place of a scheduler's command."""
    (folder / "fakes").mkdir(exist_ok=True)
    path = folder / "fakes" / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=":")


def replying(code, out="", err=""):
    return f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(err)} >&2; exit {code}"


def is_gone(pid):
    return identify(int(pid)) is None

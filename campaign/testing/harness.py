"""Submits short shell commands to one scheduler, and waits for them."""

import json
import logging
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobInfo, JobRequest, SchedulerError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PRINT_ALLOCATIONS = """
import dataclasses, json, pathlib, sys
from campaign_providers.clients import scheduler_client
clients = {kind: scheduler_client(kind, pathlib.Path(sys.argv[1])) for kind in sys.argv[2:]}
print(json.dumps({kind: dataclasses.asdict(a) for kind, c in clients.items() if (a := c.allocation())}))
"""


class SchedulerHarness:
    """A client of the scheduler named `kind`, whose jobs run in `folder`. The nodes must share that."""

    def __init__(
        self, kind: str, folder: Path, site: Mapping[str, Any] = {}, timeout: float = 90, poll: float = 0.05
    ) -> None:
        """`site` holds fields for every request, such as `queue`. `timeout` and `poll` are in seconds."""
        self.kind = kind
        self.folder = folder
        self.site = dict(site)
        self.timeout = timeout
        self.poll = poll
        self.client = scheduler_client(kind, folder / "jobs", site.get("account"))
        self.requests: dict[str, JobRequest] = {}

    def request(self, command: str | Sequence[str] = "true", **fields: Any) -> JobRequest:
        """For one node and five minutes, under a new name, unless `fields` say otherwise."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        defaults: dict[str, Any] = {
            "name": name,
            "command": ("bash", "-c", command) if isinstance(command, str) else tuple(command),
            "nodes": 1,
            "walltime": 300,
            "log": self.folder / "logs" / f"{name}.log",
            "workdir": self.folder,
        }
        return JobRequest(**(defaults | self.site | fields))

    def submit(self, command: str | Sequence[str] = "true", **fields: Any) -> str:
        request = self.request(command, **fields)
        job = self.client.submit(request)
        self.requests[job] = request
        return job

    def start_gated(self, then: str = "true", **fields: Any) -> str:
        """A running job that goes on once `open_gate` is called."""
        job = self.submit(f"echo waiting; until [ -e gate ]; do sleep 0.1; done; {then}", **fields)
        self.wait_for(lambda: "waiting" in self.log(job), f"job {job} to start")
        return job

    def open_gate(self) -> None:
        (self.folder / "gate").touch()

    def submit_reporter(self, **fields: Any) -> str:
        """A job that prints its allocation, for `report`."""
        command = (sys.executable, "-c", _PRINT_ALLOCATIONS, str(self.folder / "jobs"), *self.asked_in_jobs())
        return self.submit(command, **fields)

    def asked_in_jobs(self) -> Sequence[str]:
        """The schedulers whose clients a reporter asks for their allocation."""
        return (self.kind,)

    def report(self, job: str) -> Any:
        """By scheduler, the allocation that its client found inside a reporter."""
        assert self.ended(job).ending == "completed", self.log(job)
        return json.loads(self.log(job))

    def info(self, job: str) -> JobInfo:
        return self.client.status([job])[job]

    def ended(self, job: str) -> JobInfo:
        """Waits until the scheduler says how the job ended."""

        def with_ending() -> JobInfo | None:
            info = self.info(job)
            return info if info.ending else None

        return self.wait_for(with_ending, f"job {job} to end")

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        deadline = time.monotonic() + self.timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"waited {self.timeout:g} s for {what}"
            time.sleep(self.poll)
        return value

    def cancel(self, job: str) -> None:
        self.client.cancel(job, self.requests[job].name)

    def log(self, job: str) -> str:
        path = self.requests[job].log
        return path.read_text() if path.exists() else ""

    def clear(self) -> None:
        """Cancels what was submitted through this harness, successors first."""
        for job in reversed(self.requests):
            try:
                self.cancel(job)
            except SchedulerError as error:
                log.warning("Cannot cancel job %s: %s", job, error)

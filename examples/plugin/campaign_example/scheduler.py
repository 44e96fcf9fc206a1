"""The `spool` scheduler. A cluster's client would run its submit and query commands in these methods."""

import contextlib
import fcntl
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from campaign.plugins import Allocation, JobInfo, JobRequest, SchedulerPlugin, Unanswered, job_script
from campaign_example.spool import SpooledJob


class SpoolScheduler:
    """Keeps each job in a folder, and starts a detached process that runs it."""

    def __init__(self, folder: Path, account: str | None) -> None:
        self.folder = folder.absolute() / "spool"

    def script(self, request: JobRequest) -> str:
        return job_script(request)  # raises Refused for a bad request

    def submit(self, request: JobRequest) -> str:
        script = self.script(request)
        job = SpooledJob(self.folder, uuid.uuid4().hex[:12])
        with _unanswered_on_error():
            job.folder.mkdir(parents=True)
            request.log.parent.mkdir(parents=True, exist_ok=True)
            (job.folder / "script").write_bytes(os.fsencode(script))
            job.write("exclude", request.exclude)
            job.write(
                "request", {key: getattr(request, key) for key in ("name", "nodes", "walltime", "after")}
            )
            runner = [sys.executable, "-P", "-m", "campaign_example.runner", str(self.folder), job.id]
            with (job.folder / "lock").open("w") as lock, (job.folder / "runner.log").open("w") as errors:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the runner inherits it
                subprocess.run(
                    ["setsid", "--fork", *runner],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    pass_fds=[lock.fileno()],
                    env={name: value for name, value in os.environ.items() if name != "SPOOL_JOB"},
                    check=True,
                )
        return job.id

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        return {job: _info(SpooledJob(self.folder, job)) for job in ids}

    def find(self, name: str) -> list[JobInfo]:
        with _unanswered_on_error():
            jobs = self.status(os.listdir(self.folder) if self.folder.exists() else []).values()
        if any(job.state == "unknown" for job in jobs):
            raise Unanswered(f"cannot read every job in {self.folder}")
        return [job for job in jobs if job.name == name and job.state != "ended"]

    def cancel(self, job: str, name: str) -> None:
        with _unanswered_on_error():
            request = SpooledJob(self.folder, job).read("request")
        if request and request["name"] == name:  # never by the id alone, which may be another job's by now
            self._tell(job, "cancel", True)

    def exclude(self, job: str, request: JobRequest) -> None:
        self._tell(job, "exclude", request.exclude)

    def release(self, job: str) -> None:
        self._tell(job, "release", True)

    def allocation(self) -> Allocation | None:
        if "SPOOL_JOB" not in os.environ:
            return None
        folder = Path(os.environ["SPOOL_JOB"])
        with _unanswered_on_error():
            granted = SpooledJob(folder.parent, folder.name).read("allocation")
        return Allocation(folder.name, tuple(granted["hosts"]), granted["deadline"])

    def _tell(self, job: str, name: str, value: object) -> None:
        with _unanswered_on_error():
            if (spooled := SpooledJob(self.folder, job)).is_live():
                spooled.write(name, value)


def _info(job: SpooledJob) -> JobInfo:
    try:
        name = (job.read("request") or {}).get("name")
        if job.is_live():
            return JobInfo(job.id, "running" if job.read("allocation") else "queued", name)
        return JobInfo(job.id, "ended", name, **(job.read("end") or {}))
    except OSError as error:  # a job that cannot be seen has not ended
        return JobInfo(job.id, "unknown", reason=str(error))


@contextlib.contextmanager
def _unanswered_on_error() -> Iterator[None]:
    try:
        yield
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unanswered(f"the spool failed: {error}") from error


SPOOL = SchedulerPlugin(
    client=SpoolScheduler,
    launcher="spawn",
    submit_command="setsid",
    detect=lambda: False,  # every machine has setsid, so `doctor` has to be told `--site spool`
    job_variable="SPOOL_JOB",
    on_this_machine=True,
)

"""Detached jobs on this machine, with dependencies, walltimes and virtual nodes."""

import contextlib
import logging
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from campaign_providers.environment import LOCAL_JOB, outside_local_job
from campaign_providers.jobs import Allocation, Deferred, JobInfo, JobRequest, Refused, Unanswered
from campaign_providers.local.processes import RUNNER_CODE, here, identify
from campaign_providers.local.state import JobFolder, JobRecord
from campaign_providers.script import job_script
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

# The shell leaves at once, so the runner is nobody's child and belongs to no caller's session.
_DETACH = 'exec 3<&0; "$@" <&3 3<&- >/dev/null & echo $!'


class LocalScheduler:
    """Keeps a numbered folder for each job, and starts a runner process that sees the job through."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def script(self, request: JobRequest) -> str:
        return job_script(request)

    def submit(self, request: JobRequest) -> str:
        script = self.script(request)
        if not request.workdir.is_dir():
            raise Refused(f"the working directory {request.workdir} does not exist")
        try:
            request.log.parent.mkdir(parents=True, exist_ok=True)
            job = self._new_job()
            job.script.write_bytes(os.fsencode(script))
            job.exclude(request.exclude)
            self._start_runner(job, request)
        except OSError as error:
            raise Deferred(f"cannot start a local job: {error}") from error
        return job.id

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        return {job: JobFolder(self.folder / job).info() for job in ids}

    def find(self, name: str) -> list[JobInfo]:
        with _unanswered_on_error():
            infos = [JobFolder(self.folder / str(number)).info() for number in self._numbers()]
        for info in infos:
            if info.state == "unknown" and info.name in (name, None):
                raise Unanswered(f"cannot tell whether local job {info.id} has ended: {info.reason}")
        return [info for info in infos if info.name == name and info.state != "ended"]

    def cancel(self, job: str, name: str) -> None:
        target = JobFolder(self.folder / job)
        with _unanswered_on_error():
            record = target.read()
            if record and record.name == name and record.state != "ended":
                target.cancel_file.touch()
                target.enforce_without_runner()

    def exclude(self, job: str, request: JobRequest) -> None:
        with (
            _unanswered_on_error(),
            tolerating(log, f"exclude hosts from the local job {job}", FileNotFoundError),
        ):
            JobFolder(self.folder / job).exclude(request.exclude)

    def release(self, job: str) -> None:
        with _unanswered_on_error(), tolerating(log, f"release the local job {job}", FileNotFoundError):
            JobFolder(self.folder / job).release_file.touch()

    def allocation(self) -> Allocation | None:
        mark = os.environ.get(LOCAL_JOB)
        if not mark:
            return None
        job = JobFolder(self.folder / mark.partition(":")[0])
        try:
            record = job.read()  # a storage error is the caller's to wait out
        except ValueError as error:
            raise Unanswered(f"cannot read the local scheduler's state: {error}") from error
        return Allocation(job.id, record.hosts, record.deadline) if record and record.mark == mark else None

    def _numbers(self) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(self.folder) if name.isdecimal())
        except FileNotFoundError:
            return []

    def _new_job(self) -> JobFolder:
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            folder = self.folder / str(max(self._numbers(), default=0) + 1)
            with tolerating(log, f"take the job number {folder.name}", FileExistsError):
                folder.mkdir()
                return JobFolder(folder)

    def _start_runner(self, job: JobFolder, request: JobRequest) -> None:
        """The job exists from the moment its record is written. Without one, the runner leaves."""
        runner = [sys.executable, "-P", "-c", RUNNER_CODE, str(job.folder), str(Path(__file__).parents[2])]
        with (
            (job.folder / "keeper.log").open("ab") as errors,
            subprocess.Popen(
                ["/bin/sh", "-c", _DETACH, "sh", *runner],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=outside_local_job(),
                start_new_session=True,
            ) as shell,
        ):
            assert shell.stdout
            pid = shell.stdout.readline().strip()
            shell.wait()
            process = identify(int(pid)) if pid.isdigit() else None
            if process is None:
                raise Deferred(f"the runner of a local job did not start; see {errors.name}")
            record = JobRecord(
                name=request.name,
                mark=f"{job.id}:{uuid.uuid4().hex}",
                nodes=request.nodes,
                walltime=request.walltime,
                after=request.after,
                log=str(request.log.absolute()),
                place=here(),
                runner=process,
            )
            job.write(record)


@contextlib.contextmanager
def _unanswered_on_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Unanswered(f"cannot reach the local scheduler's state: {error}") from error

"""Parsl providers over the scheduler clients, for use in any Parsl `Config`."""

import inspect
import logging
import re
import uuid
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from parsl.jobs.states import JobState, JobStatus
from parsl.launchers import SingleNodeLauncher
from parsl.launchers.base import Launcher
from parsl.providers.base import ExecutionProvider
from parsl.providers.errors import SubmitException
from parsl.utils import RepresentationMixin

from campaign_providers.clients import SchedulerKind, scheduler_client
from campaign_providers.jobs import Ending, JobInfo, JobRequest, Scheduler, SchedulerError, Unanswered
from campaign_providers.stock import directive_lines, walltime_seconds

log = logging.getLogger(__name__)

__all__ = ["LocalJobProvider", "PBSJobProvider", "SlurmJobProvider"]

_ENDINGS: dict[Ending, JobState] = {
    "completed": JobState.COMPLETED,
    "failed": JobState.FAILED,
    "cancelled": JobState.CANCELLED,
    "walltime": JobState.TIMEOUT,
    "preempted": JobState.CANCELLED,
    "node-failure": JobState.FAILED,
}


class JobProvider(ExecutionProvider, RepresentationMixin):
    """Runs each Parsl block as one job of the scheduler `kind`.

    Arguments are named as in Parsl's own providers. `exclude` lists hosts to avoid, worst first.
    """

    kind: ClassVar[SchedulerKind]
    _polling_interval: ClassVar[int]

    def __init__(
        self,
        queue: str | None = None,
        account: str | None = None,
        nodes_per_block: int = 1,
        walltime: str = "00:10:00",
        scheduler_options: str = "",
        select_options: str = "",
        worker_init: str = "",
        exclude: Sequence[str] = (),
        launcher: Launcher | None = None,
        init_blocks: int = 1,
        min_blocks: int = 0,
        max_blocks: int = 1,
        parallelism: float = 1,
    ) -> None:
        walltime_seconds(walltime)  # fail here, not at the first submission
        self.queue = queue
        self.account = account
        self.nodes_per_block = nodes_per_block
        self.walltime = walltime
        self.scheduler_options = scheduler_options
        self.select_options = select_options
        self.worker_init = worker_init
        self.exclude = exclude
        self.launcher = launcher or SingleNodeLauncher()
        self.init_blocks = init_blocks
        self.min_blocks = min_blocks
        self.max_blocks = max_blocks
        self.parallelism = parallelism
        self.cores_per_node = None
        self.mem_per_node = None
        self.script_dir = None  # Parsl sets it when the Config is loaded
        self.resources = {}  # the last status of each job
        self._logs: dict[object, str] = {}

    @property
    def label(self) -> str:
        return self.kind

    @property
    def status_polling_interval(self) -> int:
        return self._polling_interval

    def submit(
        self,
        command: str,
        tasks_per_node: int,
        job_name: str = "parsl.auto",
        *,
        after: str | None = None,
        exclude: Sequence[str] = (),
    ) -> str:
        """Queue a block. With `after`, it starts once that job has ended, however it ends."""
        name = f"{re.sub(r'[^A-Za-z0-9._-]', '_', job_name)[:200]}.{uuid.uuid4().hex[:12]}"
        self._folder.mkdir(parents=True, exist_ok=True)
        body = self._folder / f"{name}.command"
        body.write_text(self._wrap(command, tasks_per_node))
        request = JobRequest(
            name=name,
            command=("bash", str(body)),
            nodes=self.nodes_per_block,
            walltime=walltime_seconds(self.walltime),
            log=self._folder / f"{name}.log",
            workdir=Path.cwd(),
            after=after,
            exclude=(*exclude, *self.exclude),
            queue=self.queue,
            account=self.account,
            directives=directive_lines(self.scheduler_options),
            select=self.select_options,
            setup=tuple(self.worker_init.splitlines()),
            env={"JOBNAME": name},  # Parsl's launchers name files after it
        )
        try:
            job = self._submit(request)
        except SchedulerError as error:
            raise SubmitException(name, str(error)) from error  # type: ignore[no-untyped-call]
        self._logs[job] = str(request.log)
        self.resources[job] = JobStatus(JobState.PENDING)
        return job

    def status(self, job_ids: Sequence[object]) -> list[JobStatus]:
        """While the scheduler is silent a job keeps its last state, so that Parsl does not replace it."""
        live = [job for job in job_ids if job not in self.resources or not self.resources[job].terminal]
        infos = self._client.status([str(job) for job in live])
        for job in live:
            info, last = infos[str(job)], self.resources.get(job, JobStatus(JobState.UNKNOWN))
            state = last.state if info.state == "unknown" else _state(info)
            self.resources[job] = JobStatus(state, info.reason or None, info.exit_code, self._logs.get(job))
        return [self.resources[job] for job in job_ids]

    def cancel(self, job_ids: Sequence[object]) -> list[bool]:
        infos = self._client.status([str(job) for job in job_ids])
        return [self._cancel(job, infos[str(job)]) for job in job_ids]

    @cached_property
    def _folder(self) -> Path:
        return Path(self.script_dir or "runinfo/submit_scripts").absolute()

    @cached_property
    def _client(self) -> Scheduler:
        return scheduler_client(self.kind, self._folder / "jobs", self.account)

    def _wrap(self, command: str, tasks_per_node: int) -> str:
        takes_folder = len(inspect.signature(self.launcher).parameters) > 3  # since March 2026
        folder = [str(self._folder)] if takes_folder else []
        return self.launcher(command, tasks_per_node, self.nodes_per_block, *folder)

    def _submit(self, request: JobRequest) -> str:
        try:
            return self._client.submit(request)
        except Unanswered:
            if found := self._client.find(request.name):
                return found[0].id
            raise

    def _cancel(self, job: object, info: JobInfo) -> bool:
        if info.state in ("ended", "unknown") or info.name is None:
            return info.state == "ended"
        try:
            self._client.cancel(info.id, info.name)
        except SchedulerError as error:
            log.warning("Cannot cancel job %s: %s", info.id, error)
            return False
        self.resources[job] = JobStatus(JobState.CANCELLED, stdout_path=self._logs.get(job))
        return True


class LocalJobProvider(JobProvider):
    """Blocks as detached jobs on this machine."""

    kind = "local"
    _polling_interval = 1


class SlurmJobProvider(JobProvider):
    """Blocks as Slurm jobs."""

    kind = "slurm"
    _polling_interval = 30


class PBSJobProvider(JobProvider):
    """Blocks as PBS jobs."""

    kind = "pbs"
    _polling_interval = 60


def _state(info: JobInfo) -> JobState:
    if info.ending:
        return _ENDINGS[info.ending]
    if info.state == "queued":
        return JobState.HELD if info.stuck else JobState.PENDING
    # A job that is still listed will yet say how it ended. Parsl has no state for one that is forgotten.
    return JobState.RUNNING if info.state == "running" or info.name else JobState.COMPLETED

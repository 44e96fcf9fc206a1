"""Submit, follow and change Slurm jobs."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from campaign_providers.commands import Reply, ever_fewer, run, script_file
from campaign_providers.environment import in_local_job, outside_local_job
from campaign_providers.jobs import Allocation, JobInfo, JobRequest, SchedulerError, Unanswered
from campaign_providers.slurm.directives import exclusion_list, sbatch_options, sbatch_script, site_option
from campaign_providers.slurm.replies import (
    JOB_FORMAT,
    NODE_FORMAT,
    affordable_exclusions,
    nodes_in_service,
    parse_jobs,
)
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

_UNANSWERED = (
    r"timed out|zero bytes|unexpected message|(send|receive|shutdown) failure|connection reset"
    r"|broken pipe|insane message|header lengths"
)
_DEFERRED = (
    r"connect(ion)? failure|connection refused|submit\w*limit|MaxSubmit|temporarily|try again|standby mode"
    r"|not available right now|not available \(inactive or drain\)|submissions? (are |is )?disabled"
    r"|authentication|munge|configuration (file|source)|\Asbatch: error: Batch job submission failed: "
    r"Job violates accounting/QOS policy"  # without the line before it, the limit may be one that passes
)
_BAD_EXCLUSION = r"invalid node name|node configuration is not available|node count specification invalid"
_NOT_PENDING = r"no longer pending|already (finished|complet)|invalid job id"

# Options and shapes that would otherwise pass from this job, or the user's shell, into the next job.
_LEAKS = re.compile(
    r"(SLURMD?|SRUN|SBATCH|SQUEUE|SCANCEL|SINFO|PMI|PMIX(?!_MCA)|OMPI_COMM_WORLD)_.*|PBS_(JOBID|NODEFILE)"
)
_SITE_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"}
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


class SlurmScheduler:
    """Runs sbatch, squeue, scancel and scontrol, and drops exclusions that would strand a job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def script(self, request: JobRequest) -> str:
        return sbatch_script(request)

    def submit(self, request: JobRequest) -> str:
        self.script(request)  # refuse a bad request before asking Slurm anything
        with tolerating(log, "check the exclusions against the partition", SchedulerError):
            request = self._affordable(request)
        for exclude in ever_fewer(request.exclude):
            try:
                return self._sbatch(replace(request, exclude=exclude))
            except SchedulerError as error:
                if not exclude or not re.search(_BAD_EXCLUSION, str(error), re.IGNORECASE):
                    raise
                log.info("Slurm refuses %d exclusions, so the job asks for fewer: %s", len(exclude), error)
        raise AssertionError("the last try excludes nothing")

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        infos = {job: JobInfo(job, "unknown", reason="not a Slurm job id") for job in ids}
        asked = [job for job in infos if job.isdecimal()]
        try:
            listed = self._list(asked) if asked else {}
        except SchedulerError as error:
            return infos | {job: JobInfo(job, "unknown", reason=str(error)) for job in asked}
        return infos | {
            job: listed.get(job) or JobInfo(job, "ended", reason="Slurm no longer lists it") for job in asked
        }

    def find(self, name: str) -> list[JobInfo]:
        reply = _squeue(f"--name={name}", f"--Format={JOB_FORMAT}")
        jobs = [job for job in _jobs_in(reply).values() if job.name == name and job.state != "ended"]
        for job in jobs:
            if job.state == "unknown":
                raise Unanswered(f"cannot tell whether job {job.id} has ended: {job.reason}")
        return jobs

    def cancel(self, job: str, name: str) -> None:
        info = self.status([job])[job]
        if info.state == "unknown" and info.name is None:
            raise Unanswered(f"cannot tell whose job {job} is: {info.reason}")
        if info.state != "ended" and info.name == name:
            reply = run(["scancel", job], _environment())
            if (reply.code or reply.says("error")) and not reply.says(_NOT_PENDING):
                raise _error(reply)

    def exclude(self, job: str, request: JobRequest) -> None:
        fitted = self._affordable(request)
        may_shrink = (request.fewest_nodes or request.nodes) < request.nodes
        resized = [f"NumNodes={fitted.nodes}"] if may_shrink else []
        for exclude in ever_fewer(fitted.exclude):
            trimmed = replace(fitted, exclude=exclude)
            if exclude and request.directives and self._cannot_run(trimmed):
                continue
            reply = self._update(job, f"ExcNodeList={exclusion_list(trimmed)}", *resized)
            if not reply.code or reply.says(_NOT_PENDING):
                return
            if not exclude or not reply.says(_BAD_EXCLUSION):
                raise _error(reply)

    def release(self, job: str) -> None:
        reply = self._update(job, "Dependency=")
        if reply.code and not reply.says(_NOT_PENDING):
            raise _error(reply)

    def allocation(self) -> Allocation | None:
        job, nodelist = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
        if not job or not nodelist or in_local_job():
            return None
        ends = [os.environ.get("SLURM_JOB_END_TIME", "")]  # since 23.02, and stale if the limit was changed
        with tolerating(log, "ask for the job's end time", SchedulerError):
            ends[:0] = _squeue(f"--jobs={job}", "--format=%e").out.split()
        return Allocation(job, _expand(nodelist), next((float(end) for end in ends if end.isdecimal()), None))

    def _sbatch(self, request: JobRequest) -> str:
        with script_file(self.folder, request, self.script(request)) as path:
            command = ["sbatch", "--parsable", *sbatch_options(request), path]
            reply = run(command, _environment(), cwd=request.workdir, patience=2)
            found = re.findall(
                r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", reply.out, re.M
            )
            if not found:
                raise _error(reply)
        return str(found[-1])

    def _list(self, ids: list[str]) -> dict[str, JobInfo]:
        reply = _squeue(f"--jobs={','.join(ids)}", f"--Format={JOB_FORMAT}")
        if not reply.code or not reply.says("invalid job id"):
            return _jobs_in(reply)
        if len(ids) == 1:
            return {}
        return {job: info for one in ids for job, info in self._list([one]).items()}

    def _affordable(self, request: JobRequest) -> JobRequest:
        """On a small cluster, spares give way to exclusions, and exclusions to the nodes that are needed."""
        if not request.exclude:
            return request
        reply = run(["sinfo", "--noheader", "--all", "--Node", f"--format={NODE_FORMAT}"], _environment())
        if reply.code:
            raise Unanswered(reply.words)
        partition = request.queue or site_option(request, "--partition", "-p")
        if not partition and "*|" not in reply.out:  # no default partition: the site picks one on submission
            partition = ",".join(set(re.findall(r"\|(.+)\|", reply.out)))
        fewest = request.fewest_nodes or request.nodes
        exclude = affordable_exclusions(reply.out, partition, fewest, request.exclude)
        left = len(nodes_in_service(reply.out, partition)) - len(exclude)
        nodes = max(fewest, min(request.nodes, left)) if exclude else request.nodes
        return replace(request, exclude=tuple(exclude), nodes=nodes)

    def _cannot_run(self, request: JobRequest) -> bool:
        """Directives can narrow the pool, and scontrol takes a list that strands the job without a word."""
        with script_file(self.folder, request, self.script(replace(request, after=None))) as path:
            reply = run(["sbatch", "--test-only", path], _environment(), cwd=request.workdir)
        Path(path).unlink(missing_ok=True)
        return reply.says(_BAD_EXCLUSION)

    def _update(self, job: str, *changes: str) -> Reply:
        return run(["scontrol", "update", f"JobId={job}", *changes], _environment())


def _squeue(*options: str) -> Reply:
    env = _environment() | {"SLURM_TIME_FORMAT": "%s"}
    return run(["squeue", "--noheader", "--all", "--states=all", *options], env)


def _jobs_in(reply: Reply) -> dict[str, JobInfo]:
    """Absence from the list means that a job has ended, so only a clean reply will do."""
    jobs = parse_jobs(reply.out)
    unreadable = not jobs and re.sub(r"CLUSTER: \S+", "", reply.out).strip()
    if reply.code or unreadable or re.search(r"slurm_load_jobs error|invalid job format", reply.err, re.I):
        raise Unanswered(reply.words)
    return jobs


def _error(reply: Reply) -> SchedulerError:
    return reply.error(unanswered=_UNANSWERED, deferred=_DEFERRED)


def _environment() -> dict[str, str]:
    env = outside_local_job()
    if job := env.get("SLURM_JOB_ID"):
        for name in _DEVICES:
            env.pop(name, None)
        if re.search(rf"(?<![0-9A-Za-z]){re.escape(job)}(?![0-9A-Za-z])", env.get("TMPDIR", "")):
            del env["TMPDIR"]  # goes away with this job
    return {
        name: value for name, value in env.items() if name in _SITE_SETTINGS or not _LEAKS.fullmatch(name)
    }


def _expand(nodelist: str) -> tuple[str, ...]:
    """Piece by piece, because a NodeSet sorts its names and Slurm's order decides the ranks."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    pieces = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist)
    return tuple(
        dict.fromkeys(host for piece in pieces for host in NodeSet(piece, resolver=RESOLVER_NOGROUP))
    )

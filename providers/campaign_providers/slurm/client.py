"""Submit, follow and change Slurm jobs."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from campaign_providers.commands import Reply, run, script_file
from campaign_providers.environment import in_local_job, outside_local_job
from campaign_providers.jobs import Allocation, JobInfo, JobRequest, SchedulerError, Unanswered
from campaign_providers.nodes import may_shrink
from campaign_providers.slurm.directives import exclusion_list, sbatch_options, sbatch_script, site_option
from campaign_providers.slurm.reasons import failure, limit_scope
from campaign_providers.slurm.replies import (
    ACCOUNTING_FORMAT,
    JOB_FORMAT,
    NODE_FORMAT,
    affordable_exclusions,
    affordable_size,
    parse_accounting,
    parse_jobs,
)
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

_BAD_EXCLUSION = r"invalid node name|node configuration is not available|node count specification invalid"
_NOT_PENDING = r"no longer pending|already (finished|complet)|invalid job id"
_EPOCH_TIMES = {"SLURM_TIME_FORMAT": "%s"}
_REVIEW_SECONDS = 300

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
        for exclude in _ever_fewer(request.exclude):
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
        forgotten = [job for job in asked if job not in listed]
        infos |= {job: JobInfo(job, "ended", reason="Slurm no longer lists it") for job in forgotten}
        return infos | _accounted(forgotten) | _with_hopeless_limits(listed)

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
                raise failure(reply)

    def exclude(self, job: str, request: JobRequest) -> None:
        fitted = self._affordable(request)
        listed = _squeue(f"--jobs={job}", "--format=%T|%D|%x")
        rows = re.findall(r"^(\w+)\|(\d+)\|(.*)$", listed.out, re.MULTILINE)
        if not rows and listed.code and not listed.says(_NOT_PENDING):
            raise Unanswered(listed.words)
        if not rows or rows[0][0] != "PENDING":  # NumNodes would take nodes from a job that runs
            return
        _, nodes, excluded = rows[0]
        resized = [f"NumNodes={fitted.nodes}"] if may_shrink(request) and int(nodes) != fitted.nodes else []
        if not resized and _host_set(excluded) == _host_set(exclusion_list(fitted)):
            return  # this is called every few minutes, and an update locks the controller's job table
        for exclude in _ever_fewer(fitted.exclude):
            trimmed = replace(fitted, exclude=exclude)
            if exclude and request.directives and self._cannot_run(trimmed):
                continue
            reply = self._update(job, f"ExcNodeList={exclusion_list(trimmed)}", *resized)
            if not reply.code or reply.says(_NOT_PENDING):
                return
            if not exclude or not reply.says(_BAD_EXCLUSION):
                raise failure(reply)

    def release(self, job: str) -> None:
        reply = self._update(job, "Dependency=")
        if reply.code and not reply.says(_NOT_PENDING):
            raise failure(reply)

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
                raise failure(reply)
        return str(found[-1])

    def _list(self, ids: list[str]) -> dict[str, JobInfo]:
        reply = _squeue(f"--jobs={','.join(ids)}", f"--Format={JOB_FORMAT}")
        if not reply.code or not reply.says("invalid job id"):
            return _jobs_in(reply)
        if len(ids) == 1:
            return {}
        return {job: info for one in ids for job, info in self._list([one]).items()}

    def _affordable(self, request: JobRequest) -> JobRequest:
        """Spares give way to exclusions and to nodes that are down, and exclusions to the needed nodes."""
        if not request.exclude and not may_shrink(request):
            return request
        reply = run(["sinfo", "--noheader", "--all", "--Node", f"--format={NODE_FORMAT}"], _environment())
        if reply.code:
            raise Unanswered(reply.words)
        partition = request.queue or site_option(request, "--partition", "-p")
        if not partition and "*|" not in reply.out:  # no default partition: the site picks one on submission
            partition = ",".join(set(re.findall(r"\|(.+)\|", reply.out)))
        fewest = request.fewest_nodes or request.nodes
        exclude = affordable_exclusions(reply.out, partition, fewest, request.exclude)
        request = replace(request, exclude=tuple(exclude))
        return replace(request, nodes=affordable_size(reply.out, partition, request))

    def _cannot_run(self, request: JobRequest) -> bool:
        """Directives can narrow the pool, and scontrol takes a list that strands the job without a word."""
        with script_file(self.folder, request, self.script(replace(request, after=None))) as path:
            reply = run(["sbatch", "--test-only", path], _environment(), cwd=request.workdir)
        Path(path).unlink(missing_ok=True)
        return reply.says(_BAD_EXCLUSION)

    def _update(self, job: str, *changes: str) -> Reply:
        return run(["scontrol", "update", f"JobId={job}", *changes], _environment())


def _ever_fewer(hosts: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """All of them, the first half, the first quarter, and so on down to none."""
    count = len(hosts)
    while count:
        yield tuple(hosts[:count])
        count //= 2
    yield ()


def _accounted(ids: list[str]) -> dict[str, JobInfo]:
    """What the accounting database knows of these jobs, if there is one."""
    squeue = shutil.which("squeue")
    sacct = squeue and shutil.which("sacct", path=os.path.dirname(squeue))  # of the same installation
    if ids and sacct:
        with tolerating(log, "look up forgotten jobs", SchedulerError):
            options = ("--noheader", "--parsable2", "--allocations", f"--format={ACCOUNTING_FORMAT}")
            reply = run([sacct, *options, f"--jobs={','.join(ids)}"], _environment() | _EPOCH_TIMES)
            return {job: info for job, info in parse_accounting(reply.out).items() if job in ids}
    return {}


def _with_hopeless_limits(jobs: dict[str, JobInfo]) -> dict[str, JobInfo]:
    """A limit on what runs at once blocks a job for good if nothing else counts against it."""
    if any(info.state == "running" for info in jobs.values()):
        return jobs
    marked, answers = dict(jobs), dict[str, bool]()
    for job, info in jobs.items():
        if info.state == "queued" and not info.blocked and (scope := limit_scope(info.reason)):
            if info.reason not in answers:
                answers[info.reason] = _is_alone(job, scope)
            marked[job] = replace(info, blocked=answers[info.reason])
    return marked


def _is_alone(job: str, scope: str) -> bool:
    """Whether no job of the same user, account or QOS runs, or has just ended. False on any doubt."""
    with tolerating(log, "see which jobs share a limit", SchedulerError):
        names = _squeue(f"--jobs={job}", "--format=%u|%a|%q").out.strip().split("|")
        if len(names) == 3 and (scope == "user" or not has_private_jobs()):
            name = dict(zip(("user", "account", "qos"), names, strict=True))[scope]
            sharing = _jobs_in(_squeue(f"--{scope}={name}", f"--Format={JOB_FORMAT}"))
            return job in sharing and not any(map(_may_hold_a_limit, sharing.values()))
    return False


def _may_hold_a_limit(info: JobInfo) -> bool:
    """Slurm takes a while to look at the waiting jobs again after one has ended."""
    if info.state == "ended" and info.ended and info.started:
        return info.ended > info.started and time.time() - info.ended < _REVIEW_SECONDS
    return info.state != "queued"


def has_private_jobs() -> bool:
    """Whether squeue leaves out the jobs of other users. If Slurm does not say, it may."""
    with tolerating(log, "read Slurm's configuration", SchedulerError):
        reply = run(["scontrol", "show", "config"], _environment())
        return bool(reply.code or re.search(r"^PrivateData\s*=.*\bjobs\b", reply.out, re.MULTILINE))
    return True


def _squeue(*options: str) -> Reply:
    return run(["squeue", "--noheader", "--all", "--states=all", *options], _environment() | _EPOCH_TIMES)


def _jobs_in(reply: Reply) -> dict[str, JobInfo]:
    """Absence from the list means that a job has ended, so only a clean reply will do."""
    jobs = parse_jobs(reply.out)
    unreadable = not jobs and re.sub(r"CLUSTER: \S+", "", reply.out).strip()
    if reply.code or unreadable or re.search(r"slurm_load_jobs error|invalid job format", reply.err, re.I):
        raise Unanswered(reply.words)
    return jobs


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


def _host_set(nodelist: str) -> set[str]:
    return set() if nodelist == "(null)" else set(_expand(nodelist))


def _expand(nodelist: str) -> tuple[str, ...]:
    """Piece by piece, because a NodeSet sorts its names and Slurm's order decides the ranks."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    pieces = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist)
    return tuple(
        dict.fromkeys(host for piece in pieces for host in NodeSet(piece, resolver=RESOLVER_NOGROUP))
    )

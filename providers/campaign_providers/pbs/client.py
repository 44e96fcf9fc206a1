"""Submit, follow and change PBS jobs."""

import logging
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from campaign_providers.commands import Reply, run, script_file
from campaign_providers.environment import in_local_job, outside_local_job
from campaign_providers.jobs import (
    Allocation,
    Deferred,
    JobInfo,
    JobRequest,
    Refused,
    SchedulerError,
    Unanswered,
)
from campaign_providers.nodes import may_shrink
from campaign_providers.pbs import replies
from campaign_providers.pbs.directives import qsub_script, select
from campaign_providers.pbs.machine import HostCount, count_hosts
from campaign_providers.pbs.replies import Attributes, number
from campaign_providers.pbs.sizing import sizes_to_try
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

_OUTAGE = r"cannot connect|couldn't connect|connection refused|no route to host|server shutting down"
_UNANSWERED = (
    r"\A(?![\s\S]*cannot connect)[\s\S]*"  # a client that never connected has sent nothing
    r"(timed? ?out|end of file|communication failure|protocol (error|failure)|connection reset|broken pipe"
    r"|premature end|internal (server )?error|system error)"
)
_DEFERRED = (
    rf"{_OUTAGE}|would exceed|maximum number of jobs|queue is not enabled|try again|temporarily"
    r"|access from host|compute nodes?|pbsconf error|pbs_iff|command not found"
)
_BARRED_HOST = r"unauthorized request|bad uid|no permission|not (allowed|permitted)"
_NO_HISTORY = r"not configured to maintain job history"
_GONE = r"unknown job id|job has finished"
_NOT_QUEUED = rf"{_GONE}|invalid for state|while job (is )?running"
_JOB_ID = re.compile(r"^\s*(\d+(?:\.[\w.@-]+)?)\s*$", re.MULTILINE)
_JSON = ("-F", "json")
_RELEASE_SECONDS = 1.0

# A job's attributes, why there is no answer, or None if the server has no trace of it.
Answer = Attributes | SchedulerError | None


class PbsScheduler:
    """Runs qsub, qstat, qdel and qalter. PBS cannot exclude a host, so it asks for extra nodes instead."""

    def __init__(self, folder: Path, account: str | None = None) -> None:
        self.folder = folder
        self.account = account
        self._has_history = True

    def script(self, request: JobRequest) -> str:
        return qsub_script(replace(request, account=request.account or self.account))

    def submit(self, request: JobRequest) -> str:
        self.script(request)  # refuse a bad request before asking PBS anything
        # PBS takes a dependency on a job that it has forgotten, and then drops the new job without a word.
        parent = request.after
        if parent and parent != os.environ.get("PBS_JOBID") and self._has_ended(parent):
            request, parent = replace(request, after=None), None
        log_before = _modified(request.log)
        job = self._submit_what_fits(request)
        if not parent:
            return job
        answer = self._ask([job])[job]
        if isinstance(answer, dict):
            with tolerating(log, f"free job {job} of its dependency", SchedulerError):  # `exclude` will
                self._keep_in_routing(job, answer, request)
        if not _was_dropped(answer) or _modified(request.log) != log_before:
            return job
        if self._has_ended(parent):
            return self._submit_what_fits(replace(request, after=None))
        raise Deferred(f"PBS accepted job {job}, which was to follow {parent}, and then dropped it")

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        answers = self._ask(ids)
        infos = {job: _info(job, answer) for job, answer in answers.items()}
        for job in self._stranded(answers):
            reason = "held for a job that has ended, so PBS will never release it"
            infos[job] = replace(infos[job], stuck=True, reason=reason)
        return infos

    def find(self, name: str) -> list[JobInfo]:
        jobs = self.status(self._ids_named(name)).values()
        for job in jobs:
            if job.state == "unknown":
                raise Unanswered(f"cannot tell whether job {job.id} has ended: {job.reason}")
        return [job for job in jobs if job.name == name and job.state != "ended"]

    def cancel(self, job: str, name: str) -> None:
        answer = self._ask([job])[job]
        if isinstance(answer, SchedulerError):
            raise answer
        info = _info(job, answer)
        if info.state != "ended" and info.name == name:
            reply = run(["qdel", job], _environment())
            if reply.code and not reply.says(_GONE) and not self._has_ended(job):
                raise _error(reply)

    def exclude(self, job: str, request: JobRequest) -> None:
        """Also brings the job's size and its dependency up to date."""
        answer = self._ask([job])[job]
        if isinstance(answer, SchedulerError):
            raise answer
        if answer is None or (info := _info(job, answer)).state != "queued":
            return
        with tolerating(log, f"change the dependency of job {job}", Refused):
            self._keep_in_routing(job, self._with_dependency(job, answer, request), request)
        if not request.exclude and not may_shrink(request) and info.nodes == request.nodes:
            return
        for size in sizes_to_try(request, self._hosts_for(request)):
            try:
                if size != info.nodes:
                    self._qalter(job, request, "-l", f"select={select(_sized(request, size))}")
                return
            except Refused as error:
                if size == request.nodes:
                    raise
                log.debug("PBS refuses %d nodes for job %s: %s", size, job, error)

    def mail_at_end(self, job: str) -> None:
        reply = run(
            ["qalter", *(["-A", self.account] if self.account else []), "-m", "ae", job], _environment()
        )
        if reply.code:
            raise _error(reply)

    def release(self, job: str) -> None:
        """Nothing to do: only an operator can lift a dependency hold."""

    def allocation(self) -> Allocation | None:
        job, nodefile = os.environ.get("PBS_JOBID"), os.environ.get("PBS_NODEFILE")
        if not job or not nodefile or in_local_job():
            return None
        try:
            hosts = tuple(dict.fromkeys(Path(nodefile).read_text().split()))
        except OSError as error:
            raise Unanswered(
                f"cannot read PBS_NODEFILE, which only a job's first node has: {error}"
            ) from error
        answer = self._ask([job])[job]
        return Allocation(
            job, hosts, replies.deadline(answer, time.time()) if isinstance(answer, dict) else None
        )

    def _submit_what_fits(self, request: JobRequest) -> str:
        for size in sizes_to_try(request, self._hosts_for(request)):
            try:
                return self._qsub(_sized(request, size))
            except Refused as error:  # perhaps only for its size; sites word that in their own ways
                if size == request.nodes:
                    raise
                log.info("PBS refuses %d nodes for a job that wants %d: %s", size, request.nodes, error)
        raise AssertionError("the last try is of the request's own size")

    def _hosts_for(self, request: JobRequest) -> HostCount | None:
        return count_hosts(self.folder, _environment()) if request.exclude or may_shrink(request) else None

    def _qsub(self, request: JobRequest) -> str:
        with script_file(self.folder, request, self.script(request)) as path:
            reply = run(["qsub", path], _environment(), cwd=request.workdir, patience=2)
            if found := _JOB_ID.search(reply.out):
                return found[1]
            if reply.code and "PBS_JOBID" in os.environ and reply.says(_BARRED_HOST):
                raise Deferred(reply.words)
            raise _error(reply)

    def _qalter(self, job: str, request: JobRequest, *change: str) -> None:
        account = request.account or self.account  # ALCF's hook asks for it on every qalter
        reply = run(["qalter", *(["-A", account] if account else []), *change, job], _environment())
        if reply.code and not reply.says(_NOT_QUEUED):
            raise _error(reply)

    def _keep_in_routing(self, job: str, attributes: Attributes, request: JobRequest) -> None:
        """Take the dependency off a job that waits in a routing queue, if PBS may forget its parent.

        PBS would delete the job on routing it. The full queue that keeps it waiting takes the dependency's
        place. Another job than the parent leaves this alone, since it may itself be what fills the queue.
        """
        if not request.after or not replies.awaits_routing(attributes):
            return
        may_decide = os.environ.get("PBS_JOBID", request.after) == request.after
        if (may_decide and not self._has_history) or self._has_ended(request.after):
            self._qalter(job, request, "-W", 'depend=""')

    def _with_dependency(self, job: str, attributes: Attributes, request: JobRequest) -> Attributes:
        """Give it back to a job that was routed while its parent, this job, still runs."""
        is_eligible = attributes["job_state"] == "Q" and "etime" in attributes
        if not is_eligible or not request.after or request.after != os.environ.get("PBS_JOBID"):
            return attributes
        self._qalter(job, request, "-W", f"depend=afterany:{request.after}")
        answer = self._ask([job])[job]
        return answer if isinstance(answer, dict) else attributes

    def _has_ended(self, job: str) -> bool:
        return _info(job, self._ask([job])[job]).state == "ended"

    def _stranded(self, answers: dict[str, Answer]) -> list[str]:
        """Jobs whose parent was deleted before it ran. PBS leaves them held."""
        waiting = {job: parents for job, answer in answers.items() if (parents := _awaited(answer))}
        known = {number(job): answer for job, answer in answers.items()}
        others = [parent for parents in waiting.values() for parent in parents if number(parent) not in known]
        known |= {number(job): answer for job, answer in self._ask(others).items()}
        suspects = [job for job in waiting if all(_is_over(known[number(parent)]) for parent in waiting[job])]
        if suspects:  # a parent may have ended normally just now, so give PBS a moment and look again
            time.sleep(_RELEASE_SECONDS)
        return [job for job, answer in self._ask(suspects).items() if _awaited(answer)]

    def _ids_named(self, name: str) -> list[str]:
        with tolerating(log, "use qselect", Deferred):
            reply = run(["qselect", "-N", name], _environment())
            if reply.code or reply.says(_OUTAGE):
                raise Unanswered(reply.words)
            return _JOB_ID.findall(reply.out)
        reply = run(["qstat", "-f"], _environment())  # no qselect here
        jobs = replies.parse_jobs(reply.out)
        if reply.code or (reply.out.strip() and not jobs):
            raise Unanswered(reply.words)
        return [job["id"] for job in jobs.values() if job.get("Job_Name") == name]

    def _ask(self, ids: Sequence[str]) -> dict[str, Answer]:
        """JSON can be invalid or stop after the first job, so ask in other ways about those left out."""
        answers: dict[str, Answer] = {}
        pending = list(dict.fromkeys(ids))
        rounds = [(pending, ("-x", "-f", *_JSON)), (pending, ("-x", "-f"))]
        rounds += [([job], ("-x", "-f", *_JSON)) for job in pending if len(pending) > 1]
        rounds += [([job], ("-f", *_JSON)) for job in pending]
        failure: SchedulerError = Unanswered("qstat left it out of its reply")
        for batch, options in rounds:
            if not (missing := [job for job in batch if job not in answers]):
                continue
            try:
                reply = self._qstat(missing, options)
            except SchedulerError as error:
                failure = error
                break
            listed, gone = replies.parse_jobs(reply.out), replies.gone(reply.err)
            answers |= {job: listed.get(number(job)) for job in missing if number(job) in gone | set(listed)}
            if reply.code and not reply.says(_GONE):
                failure = Unanswered(reply.words)
                if not isinstance(_error(reply), Refused):
                    break
        return {job: answers.get(job, failure) for job in pending}

    def _qstat(self, ids: list[str], options: tuple[str, ...]) -> Reply:
        options = tuple(option for option in options if option != "-x" or self._has_history)
        reply = run(["qstat", *options, *ids], _environment())
        if self._has_history and reply.says(_NO_HISTORY):  # with -x it then lists nothing, and exits 0
            self._has_history = False
            return self._qstat(ids, options)
        return reply


def _info(job: str, answer: Answer) -> JobInfo:
    if isinstance(answer, SchedulerError):
        return JobInfo(job, "unknown", reason=str(answer))
    return replies.job_info(job, answer) if answer else JobInfo(job, "ended", reason="PBS no longer lists it")


def _sized(request: JobRequest, nodes: int) -> JobRequest:
    return replace(request, nodes=nodes, exclude=())


def _was_dropped(answer: Answer) -> bool:
    if isinstance(answer, dict):
        return answer["job_state"] == "F" and not replies.has_run(answer)
    return answer is None


def _awaited(answer: Answer) -> list[str]:
    if isinstance(answer, dict) and answer["job_state"] == "H" and answer.get("Hold_Types", "s") == "s":
        return replies.parents(answer)
    return []


def _is_over(answer: Answer) -> bool:
    """A job that is exiting has yet to release its children."""
    return answer is None or (isinstance(answer, dict) and answer["job_state"] == "F")


def _modified(path: Path) -> int | None:
    with tolerating(log, f"read the time of {path}", OSError):
        return path.stat().st_mtime_ns
    return None


def _error(reply: Reply) -> SchedulerError:
    return reply.error(unanswered=_UNANSWERED, deferred=_DEFERRED)


def _environment() -> dict[str, str]:
    """A job's PATH often lacks the clients, although PBS's own configuration says where they are."""
    env = outside_local_job()
    env.pop("PBS_DPREFIX", None)  # would make qsub skip every #PBS line
    with tolerating(log, "read PBS's configuration", OSError, ValueError):
        conf = Path(env.get("PBS_CONF_FILE", "/etc/pbs.conf")).read_text()
        if found := re.search(r"^PBS_EXEC=(\S+)", conf, re.MULTILINE):
            env["PATH"] = f"{env.get('PATH', os.defpath)}:{found[1]}/bin"
    return env

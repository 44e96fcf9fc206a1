"""What squeue and sinfo print, as records."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from campaign_providers.jobs import Ending, JobInfo, JobRequest, JobState
from campaign_providers.nodes import short_name
from campaign_providers.slurm.reasons import is_blocked, is_stuck

JOB_FORMAT = (
    "JobID:0|,NumNodes:0|,SubmitTime:0|,StartTime:0|,EndTime:0|,PreemptTime:0|,"
    "State:0|,exit_code:0|,RestartCnt:0|,Reason:0|,Name:0"
)
ACCOUNTING_FORMAT = "JobIDRaw,NNodes,Submit,Start,End,State,ExitCode,JobName"
NODE_FORMAT = "%N|%P|%T"

_LIVE: dict[str, JobState] = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED"), "queued"),
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), "queued"),
    **dict.fromkeys(("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED"), "running"),
}
_ENDINGS: dict[str, Ending] = {
    "COMPLETED": "completed",
    "FAILED": "failed",
    "OUT_OF_MEMORY": "failed",
    "DEADLINE": "failed",
    "CANCELLED": "cancelled",
    "TIMEOUT": "walltime",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
}
_ENDINGS_BY_REASON: dict[str, Ending] = {
    "TimeLimit": "walltime",
    "NodeDown": "node-failure",
    "Preempted": "preempted",
    "NonZeroExitCode": "failed",
}
_OUT_OF_MINUTES = "Job is at or exceeds"  # a limit of its QOS or account; the job ends as TIMEOUT
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|future|inval|unk|\*")


class _SqueueRow(NamedTuple):
    """One line in `JOB_FORMAT`. A time is epoch seconds, or a word such as `N/A`."""

    job: str
    nodes: str
    submitted: str
    start: str  # an estimate, while the job is pending
    end: str  # a limit, while it runs
    preempted: str  # when its grace time began
    state: str
    exit_status: str
    restarts: str
    reason: str
    name: str


def parse_jobs(listing: str) -> dict[str, JobInfo]:
    width = len(_SqueueRow._fields)
    lines = (line.split("|", width - 1) for line in listing.splitlines())
    rows = (_SqueueRow(*map(str.strip, fields)) for fields in lines if len(fields) == width)
    return {row.job: _with_size_and_times(_job(row), row) for row in rows}


def parse_accounting(listing: str) -> dict[str, JobInfo]:
    """The jobs that `sacct` says have ended. Its record of any other may lag behind the controller's."""
    jobs = {}
    for fields in (line.split("|", 7) for line in listing.splitlines()):
        if len(fields) == 8 and (state := fields[5].partition(" ")[0]) in _ENDINGS:  # "CANCELLED by 1000"
            job, nodes, submitted, start, end, _, exit_status, name = fields
            start = start if _number(start) else end
            row = _SqueueRow(job, nodes, submitted, start, end, "", state, exit_status, "", "", name)
            jobs[job] = _with_size_and_times(_job(row), row)
    return jobs


def _job(row: _SqueueRow) -> JobInfo:
    job, state, name = row.job, row.state, row.name
    reason = "" if row.reason == "None" else row.reason
    preempted = bool(_number(row.preempted))
    if _LIVE.get(state) == "running":
        return JobInfo(job, "running", name, reason=reason, preempted=preempted)
    if _LIVE.get(state) == "queued":
        stuck, held = is_stuck(state, reason), reason.startswith("JobHeld")
        return JobInfo(job, "queued", name, reason=reason, stuck=stuck, held=held, blocked=is_blocked(reason))
    if state in _ENDINGS:
        # A job that outlasts its grace time may be ended by the check of time limits.
        how = "preempted" if preempted and state == "TIMEOUT" else _ENDINGS[state]
        return JobInfo(job, "ended", name, how, _exit_code(row.exit_status), reason, preempted=preempted)
    if state in ("COMPLETING", "STAGE_OUT"):
        ending = "walltime" if reason.startswith(_OUT_OF_MINUTES) else _ENDINGS_BY_REASON.get(reason)
        # A job sent to a dead node is requeued despite --no-requeue, and completes before it pends again.
        if ending in ("walltime", "failed") or row.restarts in ("", "0"):
            ending = "preempted" if preempted else ending
            return JobInfo(job, "ended", name, ending, reason=reason, preempted=preempted)
    return JobInfo(job, "unknown", name, reason=f"{state} {reason}".strip())


def _with_size_and_times(info: JobInfo, row: _SqueueRow) -> JobInfo:
    info = replace(info, nodes=_number(row.nodes), submitted=_number(row.submitted))
    start, end = _number(row.start), _number(row.end)
    if info.state == "queued":
        return replace(info, expected_start=start)
    if info.state == "running":
        return replace(info, started=start, deadline=end)
    if info.state == "ended":  # one that was cancelled in the queue starts as it ends
        return replace(info, started=start, ended=end)
    return info


def _number(text: str) -> int | None:
    """None for Slurm's ways to say that it has no value: 0, `N/A`, `NONE`, `Unknown`."""
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,11}", text) else None


def _exit_code(status: str) -> int | None:
    """Slurm 22.05 prints a wait status, and later ones `code:signal`."""
    if pair := re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})", status):
        code, signal = int(pair[1]), int(pair[2])
    elif re.fullmatch(r"[0-9]{1,5}", status) and int(status) <= 0xFFFF:
        code, signal = divmod(int(status), 256)
    else:
        return None
    return 128 + (signal & 127) if signal else code


def nodes_in_service(listing: str, partition: str | None) -> dict[str, bool]:
    """Each node of the partition, and whether it can take a job."""
    in_service = {}
    for line in listing.splitlines():
        if len(row := line.strip().split("|")) == 3:
            name, its_partition, state = row
            if partition:
                wanted = its_partition.rstrip("*") in partition.split(",")
            else:
                wanted = its_partition.endswith("*")  # the default partition
            if wanted:
                in_service[name] = not _OUT_OF_SERVICE.search(state.lower())
    return in_service


def affordable_exclusions(listing: str, partition: str | None, nodes: int, hosts: Sequence[str]) -> list[str]:
    """The first of `hosts` that leave the partition `nodes` to give, as Slurm spells them."""
    in_service = nodes_in_service(listing, partition)
    spelling = {short_name(name): name for name in in_service}
    room = len(in_service) - nodes
    room_now = sum(in_service.values()) - nodes
    if room_now < 0:  # it waits for repairs in any case
        room_now = room
    kept: list[str] = []
    for name in dict.fromkeys(spelling[host] for host in map(short_name, hosts) if host in spelling):
        cost = 1 if in_service[name] else 0  # excluding a node that is down takes nothing away
        if len(kept) < room and room_now >= cost:
            kept.append(name)
            room_now -= cost
    return kept


def affordable_size(listing: str, partition: str | None, request: JobRequest) -> int:
    """The most nodes, from `fewest_nodes` to `nodes`, that the partition can give beside the exclusions."""
    fewest = request.fewest_nodes or request.nodes
    in_service = nodes_in_service(listing, partition)
    allowed = [works for name, works in in_service.items() if name not in request.exclude]
    if not allowed:  # Slurm will say what is wrong with the partition
        return request.nodes
    # With too few in service it waits for repairs in any case, as during maintenance.
    there = sum(allowed) if sum(allowed) >= fewest else len(allowed)
    return max(fewest, min(request.nodes, there))

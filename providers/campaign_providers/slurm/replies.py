"""What squeue and sinfo print, as records."""

import re
from collections.abc import Sequence

from campaign_providers.jobs import Ending, JobInfo, JobState

JOB_FORMAT = "JobID:0|,State:0|,exit_code:0|,RestartCnt:0|,Reason:0|,Name:0"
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
_STUCK = re.compile(
    r"held|Hold|NeverSatisfied|BadConstraints|Partition(Config|NodeLimit|TimeLimit)"
    r"|Invalid(Account|QOS)|NotAllowed|(Assoc|QOS)Max\w*PerJob|QOSMin",
    re.IGNORECASE,
)
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|future|inval|unk|\*")


def parse_jobs(listing: str) -> dict[str, JobInfo]:
    rows = (line.split("|", 5) for line in listing.splitlines())
    jobs = (_job(*map(str.strip, row)) for row in rows if len(row) == 6)
    return {job.id: job for job in jobs}


def _job(job: str, state: str, wait_status: str, restarts: str, reason: str, name: str) -> JobInfo:
    reason = "" if reason == "None" else reason
    if state in _LIVE:
        stuck = _LIVE[state] == "queued" and bool(_STUCK.search(f"{state} {reason}"))
        held = stuck and reason.startswith("JobHeld")
        return JobInfo(job, _LIVE[state], name, reason=reason, stuck=stuck, held=held)
    if state in _ENDINGS:
        return JobInfo(job, "ended", name, _ENDINGS[state], _exit_code(wait_status), reason)
    if state in ("COMPLETING", "STAGE_OUT"):
        ending = _ENDINGS_BY_REASON.get(reason)
        # A job sent to a dead node is requeued despite --no-requeue, and completes before it pends again.
        if ending in ("walltime", "failed") or restarts in ("", "0"):
            return JobInfo(job, "ended", name, ending, reason=reason)
    return JobInfo(job, "unknown", name, reason=f"{state} {reason}".strip())


def _exit_code(wait_status: str) -> int | None:
    if not re.fullmatch(r"\d{1,5}", wait_status) or int(wait_status) > 0xFFFF:
        return None
    code, signal = divmod(int(wait_status), 256)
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
    spelling = {_short(name): name for name in in_service}
    room = len(in_service) - nodes
    room_now = sum(in_service.values()) - nodes
    if room_now < 0:  # it waits for repairs in any case
        room_now = room
    kept: list[str] = []
    for name in dict.fromkeys(spelling[_short(host)] for host in hosts if _short(host) in spelling):
        cost = 1 if in_service[name] else 0  # excluding a node that is down takes nothing away
        if len(kept) < room and room_now >= cost:
            kept.append(name)
            room_now -= cost
    return kept


def _short(host: str) -> str:
    return host.partition(".")[0].lower()

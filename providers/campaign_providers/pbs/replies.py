"""What qstat and pbsnodes print, as records."""

import json
import logging
import re
import time
from dataclasses import replace
from datetime import datetime
from typing import Any

from campaign_providers.jobs import Ending, JobInfo, JobState
from campaign_providers.nodes import short_name
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

Attributes = dict[str, str]  # spelt as in `qstat -f`: job_state, Resource_List.walltime

_STATES: dict[str, JobState] = {
    **dict.fromkeys("QHWT", "queued"),
    **dict.fromkeys("RBSU", "running"),
    **dict.fromkeys("EFXC", "ended"),
}
_ENDINGS: dict[int, Ending] = {0: "completed", -29: "walltime", -14: "node-failure", -20: "node-failure"}
_OUT_OF_SERVICE = r"down|offline|unknown|[Ss]tale|unresolvable"
_TERMINATED = "91"  # the substate after qdel
# Comments of a waiting job that time will not change. Limits on running jobs are not among them: they lift
# when another job ends. Sites' hooks word a spent allocation in their own ways.
_BLOCKED = re.compile(
    r"can never run|zero shares for fairshare|no active allocation"
    r"|(negative|insufficient|no available) (\w+ )?(balance|allocation|funds|credits?)\b"
    r"|\b(allocation|balance|budget)\b.*\b(expired|exhausted|exceeded|negative|spent|used up)",
    re.IGNORECASE,
)
_BAD_NUMBER = re.compile(r'(":\s*)(?:[+-]?(?:nan|inf|infinity)|[+.\d-][\w.+-]*)(?=\s*[,}])', re.IGNORECASE)


def number(job: str) -> str:
    """Clients shorten and lengthen the server's name in an id; the number stays."""
    return job.partition(".")[0]


def parse_jobs(listing: str) -> dict[str, Attributes]:
    """Jobs by number, from `qstat -f` in JSON or in text. What cannot be read is left out."""
    jobs = _from_text(listing) if re.search(r"^Job Id:", listing, re.M) else _from_json(listing)
    return {number(job): fields | {"id": job} for job, fields in jobs.items() if fields.get("job_state")}


def _from_text(listing: str) -> dict[str, Attributes]:
    jobs: dict[str, Attributes] = {}
    attributes: Attributes = {}
    for line in listing.replace("\n\t", "").splitlines():  # long values are wrapped
        if heading := re.fullmatch(r"Job Id:\s*(\S+)\s*", line):
            attributes = jobs.setdefault(heading[1], {})
        elif pair := re.fullmatch(r"\s+([\w.]+) = (.*)", line):
            attributes.setdefault(pair[1], pair[2].strip())
    return jobs


def _from_json(listing: str) -> dict[str, Attributes]:
    jobs: dict[str, Attributes] = {}
    for job, fields in _records(listing, "Jobs").items():
        if isinstance(fields.get("Job_Name", ""), str):  # else qstat took it for a number, and changed it
            jobs[job] = {key: str(value) for key, value in fields.items() if not isinstance(value, dict)}
            for group in ("Resource_List", "resources_used", "estimated"):
                if isinstance(fields.get(group), dict):
                    jobs[job] |= {f"{group}.{key}": str(value) for key, value in fields[group].items()}
    return jobs


def _records(listing: str, key: str) -> dict[str, dict[str, Any]]:
    text = listing[max(listing.find("{"), 0) :]  # after any banner
    document = _decode(text) or _decode(_repair(text))
    records = document.get(key) if isinstance(document, dict) else None
    if not isinstance(records, dict):
        return {}
    return {name: fields for name, fields in records.items() if isinstance(fields, dict)}


def _decode(text: str) -> Any:
    with tolerating(log, "read a reply as JSON", ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    return None


def _repair(text: str) -> str:
    """Released versions print values such as `1.` and `nan` bare, and leave backslashes unescaped."""

    def mend(found: re.Match[str]) -> str:
        return found[0] if _decode('{"' + found[0] + "}") else found[1] + "null"

    return re.sub(r'\\(["\\])?', lambda found: found[0] if found[1] else "/", _BAD_NUMBER.sub(mend, text))


def gone(stderr: str) -> set[str]:
    """The numbers of jobs that qstat says it has forgotten, or that have finished."""
    unknown = re.findall(r"Unknown Job Id(?: Error)?:?\s+(\S+)", stderr, re.IGNORECASE)
    return set(map(number, unknown + re.findall(r"(?<!\S)(\S++)\s++Job has finished", stderr, re.IGNORECASE)))


def parents(job: Attributes) -> list[str]:
    """The jobs that this one waits for."""
    groups = re.findall(r"(?:^|,)\s*after\w*:([^,]+)", job.get("depend", ""))
    ids = (parent.partition("@")[0].rstrip("\\") for group in groups for parent in group.split(":"))
    return [parent for parent in ids if re.fullmatch(r"\d+(\[\d*\])?(\.\S+)?", parent)]


def awaits_routing(job: Attributes) -> bool:
    """Whether it has a dependency that PBS has yet to look at, which it does in an execution queue."""
    return job["job_state"] == "Q" and bool(parents(job))


def has_run(job: Attributes) -> bool:
    return job["job_state"] in "RE" or "Exit_status" in job or "stime" in job


def job_info(job_id: str, job: Attributes) -> JobInfo:
    info = _standing(job_id, job)
    nodes = job.get("Resource_List.nodect", "")
    info = replace(
        info,
        nodes=int(nodes) if re.fullmatch(r"\d{1,9}", nodes, re.ASCII) else None,
        submitted=_past(job.get("ctime") or job.get("qtime", "")),
    )
    if info.state == "queued":  # it may have an `stime` from a start that failed
        estimate = max(_instants(job.get("estimated.start_time", "")), default=None)
        return replace(info, expected_start=estimate, blocked=bool(_BLOCKED.search(info.reason)))
    info = replace(info, started=_past(job.get("stime", "")), preempted=_was_deleted_by_scheduler(job))
    if info.state == "running":
        return replace(info, deadline=deadline(job, time.time()))
    return replace(info, ended=_end(job, info.started)) if info.state == "ended" else info


def _was_deleted_by_scheduler(job: Attributes) -> bool:
    """That is how PBS preempts a job that it can neither suspend nor rerun. The comment comes with TERM."""
    return "terminated by Scheduler@" in job.get("comment", "")


def _end(job: Attributes, started: float | None) -> float | None:
    """Older servers have no `obittime`."""
    used = _seconds(job.get("resources_used.walltime", ""))
    by_use = started + used if started and used is not None else None
    return _past(job.get("obittime", "")) or by_use or _past(job.get("mtime", ""))


def _standing(job_id: str, job: Attributes) -> JobInfo:
    """The job's state, and the reason for it."""
    letter, name, comment = job["job_state"], job.get("Job_Name"), job.get("comment", "")
    state = _STATES.get(letter, "unknown")
    if state == "ended":
        return JobInfo(job_id, state, name, *_outcome(job), reason=comment)
    if letter == "H":
        holds = job.get("Hold_Types", "")
        if "u" in holds or "o" in holds:
            return JobInfo(job_id, state, name, reason=comment or "held by a person", stuck=True, held=True)
        if waits := parents(job):
            return JobInfo(job_id, state, name, reason=comment or f"after {', '.join(waits)}")
        return JobInfo(job_id, state, name, reason=comment, stuck="held" in comment.lower())
    stuck = state == "queued" and "can never run" in comment.lower()
    return JobInfo(job_id, state, name, reason=comment, stuck=stuck)


def _outcome(job: Attributes) -> tuple[Ending | None, int | None]:
    deleted = job.get("substate") == _TERMINATED
    if not re.fullmatch(r"-?\d{1,9}", job.get("Exit_status", "")):
        if job["job_state"] == "E":
            return None, None
        return ("cancelled" if deleted or not has_run(job) else "failed"), None
    status = int(job["Exit_status"])
    code: int | None = status
    if status < 0:  # one of PBS's own codes
        code = None
    elif status > 256:  # 256 + N stands for signal N, which a shell reports as 128 + N
        code = status - 128
    if _was_deleted_by_scheduler(job) or re.search(r"\bpreempt", job.get("comment", ""), re.IGNORECASE):
        return "preempted", code
    return ("cancelled" if deleted and status >= 0 else _ENDINGS.get(status, "failed")), code


def deadline(job: Attributes, now: float) -> float | None:
    """From `walltime`, which is what a job that may shrink was given, and which `qalter` changes."""
    limit = _seconds(job.get("Resource_List.walltime", ""))
    if limit is None:
        return None
    used = _seconds(job.get("resources_used.walltime", "")) or 0
    earliest = now - max(limit, used) - 600  # an earlier start was read in the wrong time zone
    starts = [start for start in _instants(job.get("stime", "")) if earliest < start < now + 60]
    return max(starts, default=now - used) + limit


def _past(text: str) -> float | None:
    readings = _instants(text)
    passed = [reading for reading in readings if reading < time.time() + 60]
    return max(passed) if passed else min(readings, default=None)


def _instants(text: str) -> list[float]:
    """Times have no zone, so one in the hour that autumn repeats has two readings."""
    if not text:
        return []
    if text.isdecimal():
        return [float(text)]
    try:
        local = datetime.strptime(text, "%a %b %d %H:%M:%S %Y")
        return [local.replace(fold=fold).timestamp() for fold in (0, 1)]
    except (ValueError, OverflowError):
        log.debug("Cannot read the time %r", text)
        return []


def _seconds(text: str) -> int | None:
    if not re.fullmatch(r"\d{1,12}(:\d{1,9}){0,2}", text):
        return None
    return int(sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":")))))


def parse_hosts(listing: str) -> dict[str, bool]:
    """Whether each is in service, from `pbsnodes -a -F json`. One host can have several vnodes."""
    hosts: dict[str, bool] = {}
    for name, node in _records(listing, "nodes").items():
        resources = node.get("resources_available")
        host = short_name(str(resources.get("host", name)) if isinstance(resources, dict) else name)
        hosts[host] = hosts.get(host, False) or not re.search(_OUT_OF_SERVICE, str(node.get("state", "")))
    return hosts


def marked_hosts(listing: str) -> frozenset[str]:
    """From `pbsnodes -l`, whose lines hold a host, its states and a comment."""
    rows = (line.split() for line in listing.splitlines())
    return frozenset(short_name(row[0]) for row in rows if row[1:] and re.search(_OUT_OF_SERVICE, row[1]))

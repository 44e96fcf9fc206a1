"""Builds a diagnosis from the findings that support it."""

from collections.abc import Iterable, Sequence

from campaign.base.diagnosis import Cause, Diagnosis, Scope
from campaign.logs.findings import Finding
from campaign.logs.kinds import Kind

_MAX_LINES = 12
BLAMELESS_CAUSES: dict[Kind, tuple[Scope, Cause, str]] = {
    Kind.WALLTIME: ("scheduler", Cause.WALLTIME, "The job reached its time limit"),
    Kind.PREEMPTED: ("scheduler", Cause.PREEMPTED, "The scheduler took the job away"),
    Kind.DIVERGED: ("dynamics", Cause.DIVERGED, "Training diverged"),
    Kind.DISK_FULL: ("storage", Cause.QUOTA, "The disk or the quota is full"),
    Kind.QUOTA: ("storage", Cause.QUOTA, "The disk or the quota is full"),
    Kind.STORAGE: ("storage", Cause.STORAGE, "The file system failed"),
    Kind.DETACHED: ("storage", Cause.STORAGE, "The file system failed"),
    Kind.CHECKPOINT: ("storage", Cause.BAD_CHECKPOINT, "The checkpoint would not load"),
    Kind.CORRUPT: ("storage", Cause.STORAGE, "A file could not be read or written"),
    Kind.SOFTWARE: ("software", Cause.SOFTWARE, "The program failed"),
    Kind.SHELL: ("software", Cause.SOFTWARE, "The command failed"),
    Kind.EXCEPTION: ("software", Cause.SOFTWARE, "The program failed"),
}


def make_diagnosis(
    scope: Scope, cause: Cause, summary: str, cited: Sequence[Finding], blame: Iterable[str] = ()
) -> Diagnosis:
    """A diagnosis whose reason quotes the first of the cited findings."""
    hosts = tuple(sorted(blame))
    where = f" on {', '.join(hosts[:4])}" if hosts else ""
    if len(hosts) > 4:
        where += " and others"
    first = cited[0]
    reason = f'{summary}{where}: "{first.message}"'
    lines = tuple(dict.fromkeys(each.line for each in cited))[:_MAX_LINES]
    return Diagnosis(
        scope,
        cause,
        reason,
        hosts,
        lines,
        quote=first.message,
        disk_full=first.kind is Kind.DISK_FULL,
        proven_damage=first.rule.kind is Kind.CHECKPOINT,
    )


def without_blame(findings: Sequence[Finding]) -> Diagnosis | None:
    """The diagnosis that the first finding's kind stands for, or None if there is no finding."""
    return make_diagnosis(*BLAMELESS_CAUSES[findings[0].kind], findings) if findings else None

"""Slurm's words for why a job waits or is turned down, sorted by what can mend it.

The names are those of Slurm's `job_state_reason.c` and `slurm_errno.c`. squeue prints a sentence instead
of the name where the controller has written one.
"""

import re

from campaign_providers.commands import Reply
from campaign_providers.jobs import Deferred, Refused, SchedulerError

# The job asks for more or less than it may ever have, or for it in the wrong place or name.
_FORBIDDEN = (
    r"\b(Partition(Config|NodeLimit|TimeLimit)|BadConstraints|MaxMemPerLimit"
    r"|(Assoc|QOS)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed)\b"
    r"|(permitted to|can't) use this partition"
)
# Used minutes only grow. `RunMinutes` counts those of running jobs, and so frees itself.
_SPENT = r"\b(Assoc|QOS)Grp(\w+(?<!Run)Minutes|Wall)(Limit)?\b"
# Limits on what runs at once, by the squeue option that selects the jobs which count against them.
_AT_ONCE = {
    "user": r"\b(QOSMax\w+PerUser(Limit)?|AssocMaxJobsLimit)\b",
    "account": r"\b(Max\w+PerAccount(Limit)?|AssocGrp\w+)\b",
    "qos": r"\bQOSGrp\w+\b",
}
_RESERVATION_GONE = r"^Reservation(Deleted|Invalid| \S+ (was deleted|is invalid))"
# Holds that Slurm sets itself, and those that people ask for.
_HELD = r"^(JobHeld|JobHoldMaxRequeue|DependencyNeverSatisfied)|requeued[ _](held|in (held|special exit))"
_HELD_STATES = ("REQUEUE_HOLD", "RESV_DEL_HOLD")

_UNANSWERED = (
    r"timed out|zero bytes|unexpected message|(send|receive|shutdown) failure|connection reset"
    r"|broken pipe|insane message|header lengths"
)
_MAY_PASS = "|".join(
    (
        # The controller or its database is away, busy or being upgraded.
        r"connect(ion)? failure|connection refused|connect to database|standby mode|temporarily|try again",
        r"please retry|not available right now|authentication|munge|configuration (file|source)",
        r"incompatible (plugin )?version|I/O error writing|internal error",
        # The machine, or a part of it, is closed for now.
        r"not available \((inactive|down)|in DOWN state|maintenance|not usable now|currently unavailable",
        r"submissions? (are |is )?disabled|presently disabled",
        # The user has too many jobs, or has used too much. Sites' filters speak of a balance.
        rf"submit\w*limit|MaxSubmit|usage threshold|\bbalance\b|{_SPENT}",
    )
)
_BREAKS_POLICY = r"violates accounting/QOS policy"
_NAMES_A_LIMIT = r"error: (Assoc|QOS|Max)\w+\s*$"


def is_blocked(reason: str) -> bool:
    """Whether a pending job stays so however long it waits, until a limit or the request is changed.

    A limit on what runs at once, such as `QOSMaxJobsPerUserLimit` or `AssocGrpNodeLimit`, passes. So do
    reservations, nodes that are down, and a partition that is closed.
    """
    return bool(re.search(f"{_FORBIDDEN}|{_SPENT}|{_RESERVATION_GONE}", reason))


def limit_scope(reason: str) -> str | None:
    """For a limit on what runs at once: whether it is on the job's `user`, `account` or `qos`."""
    return next((scope for scope, names in _AT_ONCE.items() if re.search(names, reason)), None)


def is_stuck(state: str, reason: str) -> bool:
    """Whether a pending job is held, or its request is at fault. A spent allocation is neither."""
    return state in _HELD_STATES or bool(re.search(f"{_HELD}|{_FORBIDDEN}|{_RESERVATION_GONE}", reason))


def failure(reply: Reply) -> SchedulerError:
    """The error for a client that failed."""
    error = reply.error(unanswered=_UNANSWERED, deferred=_MAY_PASS)
    names_limit = re.search(_NAMES_A_LIMIT, reply.err, re.MULTILINE)
    if isinstance(error, Refused) and reply.says(_BREAKS_POLICY) and not names_limit:
        return Deferred(reply.words)  # the limit may be one that passes
    return error

"""One rule that tells a bad host from a bad switch or file system.

A host that fails alone is at fault. Hosts that fail together probably share a cause, so none is excluded for
that: they are checked again, and replaced only if they stay bad while the rest are well. The rule holds for
heartbeats, probes, log messages and hangs alike. A message or a hang on most hosts names none at all.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from campaign.base.diagnosis import is_most
from campaign.base.durations import format_duration
from campaign.base.storage import LONGEST_OUTAGE_SECONDS

MOST_EXCLUDED_AT_ONCE = 8  # more is a rack or a switch, which the site will mend

# How long hosts have to stay bad.
LONE_SECONDS = 3
FEW_SECONDS = 15
MANY_SECONDS = 120
ALL_SECONDS = 300

SUSPENSION_SECONDS = 3600


def fail_together(hosts: Collection[str]) -> bool:
    return len(hosts) > 1


@dataclass(frozen=True)
class FailedChecks:
    """One round of node checks in which some hosts failed."""

    failed: int
    passed: int
    others_are_well: bool  # a host other than the head has passed, and shares their network and storage
    seconds: float  # for which they have all been failing
    enough_remain: bool  # to train without them
    storage: bool = False  # they cannot reach a shared folder
    silent: bool = False  # their agents have not been heard for the whole limit already


class CheckDecision(NamedTuple):
    """`recheck` waits and asks again. `skip` leaves the hosts out of this attempt.

    `suspend` excludes them for an hour, so that the successor tries others. `exclude` is for good.
    """

    action: Literal["recheck", "skip", "suspend", "exclude"]
    reason: str


def judge_failed_checks(checks: FailedChecks) -> CheckDecision:
    alone = checks.failed == 1
    if checks.seconds < _patience(checks):
        if checks.storage and checks.enough_remain and checks.seconds >= LONE_SECONDS:
            return CheckDecision("skip", "their storage may come back, and there are enough without them")
        return CheckDecision("recheck", "it may pass" if alone else "several failed together")
    lasted = format_duration(round(checks.seconds))
    if alone and checks.passed and (checks.others_are_well or not checks.storage):
        return CheckDecision("exclude", "it failed alone")
    if alone and (checks.passed or not checks.storage):
        return CheckDecision("suspend", "too few nodes are left to compare it with")
    if not checks.others_are_well:
        return CheckDecision("skip", f"no other node has been well for {lasted}, so none is at fault")
    if checks.failed > MOST_EXCLUDED_AT_ONCE:
        return CheckDecision("skip", f"{checks.failed} nodes that fail together share a cause")
    return CheckDecision("exclude", f"they stayed bad for {lasted}")


def _patience(checks: FailedChecks) -> float:
    if checks.storage:
        return LONGEST_OUTAGE_SECONDS
    if checks.failed == 1 and not checks.passed:
        return MANY_SECONDS
    if checks.failed == 1:
        return 0 if checks.silent else LONE_SECONDS
    if not checks.others_are_well:
        return ALL_SECONDS
    if checks.failed > MOST_EXCLUDED_AT_ONCE or is_most(checks.failed, checks.failed + checks.passed):
        return MANY_SECONDS
    return FEW_SECONDS

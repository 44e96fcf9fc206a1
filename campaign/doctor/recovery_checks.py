"""Checks of recovery within a job: a save and a resume, a killed rank, a hung one, and a swap."""

from campaign.base.diagnosis import Cause
from campaign.doctor.checks import Check, CheckResult, Examination
from campaign.doctor.reports import Phase

_REPORT_IT = "send this verdict and the kept folder's logs with a bug report"


def recovery_checks(seen: Examination) -> list[CheckResult]:
    return [
        _resume(seen),
        _fault(Check("a killed rank is named, and the job goes on"), seen, "kill"),
        _fault(Check("a hung rank is named, and the job goes on"), seen, "hang"),
        _swap(seen),
    ]


def _resume(seen: Examination) -> CheckResult:
    check = Check("a save is committed and resumed")
    saving, resuming = seen.ranks("start"), seen.ranks("kill")
    step = "see that all nodes can write to --dir, and read each other's files there"
    if not saving:
        return check.blocked()
    if not all("saved" in rank for rank in saving):
        reason, lines = seen.why_it_ended(saving)
        return check.failed(reason, step, lines)
    if not resuming:
        return check.blocked()
    if all(rank.get("resumed") == saving[0]["saved"] for rank in resuming):
        return check.ok("read back by another rank" if len(saving) > 1 else "read back")
    reason, lines = seen.why_it_ended(resuming)
    is_given = (attempt := seen.attempt(resuming[0])) and attempt.resumed_from is not None
    return check.failed(reason if is_given else "the next attempt was given no checkpoint", step, lines)


def _fault(check: Check, seen: Examination, phase: Phase) -> CheckResult:
    """The rank that struck itself has to be the only one blamed, and the same job has to launch again."""
    ranks = seen.ranks(phase)
    victim = next((rank for rank in ranks if "fault_at" in rank), None)
    attempt = seen.attempt(victim) if victim else None
    if not victim or not attempt:
        return check.blocked()
    reason, lines = seen.why_it_ended(ranks)
    if attempt.cause != Cause.LONE_RANK or attempt.blame != (victim["host"],):
        step = "mend the heartbeats first" if attempt.without_heartbeat else _REPORT_IT
        return check.failed(f"it was rank {victim['rank']} on {victim['host']}, but: {reason}", step, lines)
    following = seen.attempt(victim, later=1)
    if following is None or following.job != attempt.job:
        return check.failed(
            "the job did not launch again",
            "the scheduler may end a job when one of its ranks dies; read the job's output",
            [reason, *lines],
        )
    return check.ok(f"relaunched {max(0, following.started - victim['fault_at']):.1f} s after it")


def _swap(seen: Examination) -> CheckResult:
    check, ranks = Check("a spare takes a failed node's place"), seen.ranks("swap")
    if seen.stage.nodes == 1:
        return check.impossible("there is one node; pass --nodes 2")
    if (result := _fault(check, seen, "swap")).outcome != "ok":
        return result
    before, after = seen.attempt(ranks[0]), seen.attempt(ranks[0], later=1)
    assert before is not None
    assert after is not None
    arrived = [report for report in seen.reports if report["attempt"] == after.number and "resumed" in report]
    spare = next((report["host"] for report in arrived if report["host"] not in before.hosts), None)
    if spare is None or before.blame[0] in after.hosts:
        reason = after.reason if set(after.hosts) != set(before.hosts) else before.decision
        return check.failed(f"no spare resumed: {reason}", _REPORT_IT, after.evidence)
    return check.ok(f"{spare} for {before.blame[0]}, {result.figure}")

"""The diagnoses that can blame a host: a device, a mount, a rank that died alone, a network failure.

Each function returns None when the log shows no failure of its kind.
"""

from collections.abc import Sequence

from campaign.base.diagnosis import IDLE_WATCHDOG, Cause, Diagnosis, Scope
from campaign.logs.blame import SIGKILL, FailureEvidence
from campaign.logs.findings import Finding
from campaign.logs.kinds import PEER_ERRORS, SCHEDULER_NOTICES, Kind
from campaign.logs.summaries import make_diagnosis

_HOST_FAULTS: dict[Kind, tuple[Scope, str]] = {
    Kind.DEAD: ("hardware", "A host stopped answering"),
    Kind.DEVICE: ("hardware", "A device failed"),
    Kind.LINK: ("fabric", "A network adapter failed"),
    Kind.UNUSABLE: ("hardware", "A device could not be used"),
    Kind.FAULT: ("hardware", "A device faulted"),
    Kind.MOUNT: ("storage", "A folder could not be reached"),
}


def host_fault(evidence: FailureEvidence, findings: Sequence[Finding]) -> Diagnosis | None:
    """Blame the hosts that these messages accuse, unless most hosts show the same one."""
    if not findings:
        return None
    culprits: dict[str, Finding] = {}
    widespread = False
    for group in evidence.by_message(findings):
        accused = {host: each for each in reversed(group) for host in evidence.accused(each)}
        if evidence.is_shared_fault(set(accused)) or evidence.hides_hosts(group):
            widespread = True
        else:
            culprits = accused | culprits
    if not culprits and not widespread:
        culprits = dict.fromkeys(evidence.probable_reporter(findings[0]), findings[0])
    if evidence.is_shared_fault(set(culprits)) and not evidence.of(Kind.DEAD, Kind.DEVICE):
        culprits, widespread = {}, True
    cited = [*sorted(culprits.values(), key=lambda each: each.position), *findings]
    scope, summary = _HOST_FAULTS[cited[0].kind]
    if culprits:
        return make_diagnosis(scope, Cause.BAD_HOST, summary, cited, culprits)
    if widespread:
        scope = "fabric" if cited[0].kind is Kind.DEAD else scope
        return make_diagnosis(
            scope, Cause.UNEXPLAINED, "Most hosts show the same fault, so none is blamed", cited
        )
    return make_diagnosis(scope, Cause.UNEXPLAINED, f"{summary}, and the log does not say where", cited)


def detached_host(evidence: FailureEvidence) -> Diagnosis | None:
    """Several ranks of one host lost the file system, and no other host had trouble with it."""
    findings = evidence.of(Kind.DETACHED)
    hosts = {host for each in findings + evidence.of(Kind.STORAGE) for host in evidence.accused(each) or {""}}
    certain = len({each.origin for each in findings}) > 1 or any(
        each.rule.custom or " kernel: " in each.line for each in findings
    )
    if len(hosts) != 1 or "" in hosts or not certain or len(evidence.host_map.hosts) == 1:
        return None
    return make_diagnosis("storage", Cause.BAD_HOST, "The file system was lost", findings, hosts)


def lone_signal_exit(evidence: FailureEvidence, exit_code: int | None) -> Diagnosis | None:
    """A rank of one host was killed or aborted before anything else failed."""
    death = evidence.lone_signal_exit()
    if death is None:
        return None
    if (
        death.status == SIGKILL
        and (exit_code == IDLE_WATCHDOG or evidence.of(*SCHEDULER_NOTICES))
        and not evidence.of(*PEER_ERRORS)
    ):
        return None  # the watchdog's or the scheduler's own signal
    errors = evidence.of(Kind.LIBRARY)
    hosts = evidence.reporters([death])
    if evidence.reporters(errors) - hosts:
        return None
    summary = "A rank was killed" if death.status == SIGKILL else "A rank aborted"
    cited = [*errors, death, *evidence.of(*PEER_ERRORS)]
    return make_diagnosis("fabric" if errors else "hardware", Cause.LONE_RANK, summary, cited, hosts)


def network_failure(evidence: FailureEvidence) -> Diagnosis | None:
    """Ranks timed out or lost their peers. A host is blamed if the pattern of errors singles it out."""
    findings = (
        evidence.of(Kind.ROUTE)
        + evidence.of(Kind.AWAITED)
        + evidence.of(Kind.TIMEOUT, Kind.LIBRARY)
        + evidence.of(Kind.LOST)
    )
    if not findings:
        return None
    if hosts := evidence.common_endpoint():
        return make_diagnosis("fabric", Cause.BAD_HOST, "Every failed connection has an end", findings, hosts)
    awaited = evidence.of(Kind.AWAITED)
    hosts = {host for each in awaited for host in evidence.named(each)}
    if len(hosts) == 1:
        return make_diagnosis("fabric", Cause.LONE_RANK, "The others waited for a rank", awaited, hosts)
    if hosts := evidence.lost_peer():
        cited = sorted(findings, key=lambda each: evidence.named(each) != hosts)
        return make_diagnosis("fabric", Cause.LONE_RANK, "The others lost a rank", cited, hosts)
    if hosts := evidence.absent_host():
        return make_diagnosis("fabric", Cause.LONE_RANK, "Every rank timed out except those", findings, hosts)
    crashes = [each for each in evidence.own_exits()[:1] if (each.status or 0) < 0]
    if (
        crashes
        and all(each.kind is Kind.LOST for each in findings)
        and not evidence.reporters(crashes) & evidence.reporters(findings)
    ):
        return make_diagnosis("software", Cause.UNEXPLAINED, "A process crashed", crashes + findings)
    return make_diagnosis(
        "fabric", Cause.UNEXPLAINED, "Communication failed, and the log shows no culprit", findings
    )

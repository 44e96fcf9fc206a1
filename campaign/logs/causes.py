"""Picks the cause of a failure from a log's findings. `_explain` lists the causes in order of precedence."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from campaign.base.diagnosis import IDLE_WATCHDOG, NOT_FINISHED, Cause, Diagnosis, Scope
from campaign.logs.aborts import own_abort
from campaign.logs.blame import SIGKILL, SIGTERM, FailureEvidence
from campaign.logs.collector import FindingCollector
from campaign.logs.findings import Finding
from campaign.logs.host_faults import detached_host, host_fault, lone_signal_exit, network_failure
from campaign.logs.kinds import CRASHES, OUT_OF_SPACE, PEER_ERRORS, SCHEDULER_NOTICES, Kind
from campaign.logs.samples import without_sample_text
from campaign.logs.summaries import BLAMELESS_CAUSES, make_diagnosis, without_blame

_WARNINGS: dict[Scope, tuple[Kind, ...]] = {
    "storage": (*OUT_OF_SPACE, Kind.STORAGE, Kind.DETACHED),
    "fabric": (*PEER_ERRORS, Kind.LINK),
}


def find_cause(log: FindingCollector, findings: Sequence[Finding], exit_code: int | None) -> Diagnosis:
    """Why the log ends as it does, given the command's exit code if that is known."""

    findings = without_sample_text(findings, exit_code)

    def evidence_of(chosen: Iterable[Finding]) -> FailureEvidence:
        return FailureEvidence(_before_the_scheduler(list(chosen)), log.host_map, log.findings.incomplete)

    evidence = evidence_of(each for each in findings if not each.age)
    if not _failed(evidence, exit_code):
        return _diverged(log) or Diagnosis("none", Cause.NONE, "The log shows no failure.")
    diagnosis = _explain(evidence, log, exit_code)
    stalled_later = exit_code == IDLE_WATCHDOG and not evidence.of(*PEER_ERRORS, Kind.EXIT)
    if diagnosis.cause in (Cause.UNEXPLAINED, Cause.LONE_RANK) and not stalled_later:
        # The one step after a fatal error may have been under way already.
        lasting = (Kind.DEAD, Kind.DEVICE, *SCHEDULER_NOTICES)
        wider = evidence_of(each for each in findings if not each.age or each.fatal or each.kind in lasting)
        return _explain(wider, log, exit_code)
    return diagnosis


def _before_the_scheduler(findings: list[Finding]) -> list[Finding]:
    """What comes after the scheduler's signal is its effect, unless it names a dead host."""
    for index, finding in enumerate(findings):
        if finding.kind in SCHEDULER_NOTICES and not finding.tentative:
            return findings[: index + 1] + [
                each for each in findings[index + 1 :] if each.kind in (Kind.DEAD, *SCHEDULER_NOTICES)
            ]
    return findings


def _failed(evidence: FailureEvidence, exit_code: int | None) -> bool:
    """Whether the run failed. A wrapper may exit 0 after a crash, and a program may finish after an error."""
    if exit_code is not None and exit_code not in (0, NOT_FINISHED):
        return True
    if any(each.status != NOT_FINISHED for each in evidence.of(Kind.EXIT)) or evidence.of(
        Kind.DEAD, *SCHEDULER_NOTICES
    ):
        return True
    finish = max((each.position for each in evidence.of(Kind.FINISHED, tentative=True)), default=0)
    errors = [
        each
        for each in evidence.findings
        if each.position > finish and not each.tentative and each.kind not in (Kind.TEARDOWN, Kind.ABORT_HINT)
    ]
    if finish:  # ranks that leave one by one lose each other
        return any(each.fatal and each.kind not in (*PEER_ERRORS, Kind.EXIT) for each in errors)
    certain = (Kind.DEVICE, Kind.SOFTWARE, *CRASHES, Kind.TIMEOUT, Kind.FAULT, Kind.DIVERGED, *OUT_OF_SPACE)
    return any(
        each.fatal or each.kind in certain or each.rule.custom or exit_code is None
        for each in errors
        if each.kind is not Kind.EXIT
    )


def _explain(evidence: FailureEvidence, log: FindingCollector, exit_code: int | None) -> Diagnosis:
    """The first explanation that fits, from the most specific evidence to the least."""
    return (
        host_fault(evidence, evidence.of(Kind.DEAD) + _device_errors(evidence) + evidence.of(Kind.LINK))
        or _diverged(log)
        or without_blame(evidence.of(Kind.DIVERGED) or evidence.of(*OUT_OF_SPACE))
        or detached_host(evidence)
        or _own_error(evidence, log)
        or own_abort(evidence, exit_code)
        or lone_signal_exit(evidence, exit_code)
        or _shell_error(evidence, exit_code)
        or _scheduler(evidence)
        or network_failure(evidence)
        or _unexplained(evidence, log, exit_code)
    )


def _device_errors(evidence: FailureEvidence) -> list[Finding]:
    """A mere warning about a device counts only when the program gave no reason of its own."""
    return evidence.of(Kind.DEVICE, tentative=not evidence.of(*BLAMELESS_CAUSES))


def _diverged(log: FindingCollector) -> Diagnosis | None:
    line = log.recent_steps.diverged
    if line is None:
        return None
    return Diagnosis("dynamics", Cause.DIVERGED, f'Training diverged: "{line}"', evidence=(line,), quote=line)


def _own_error(evidence: FailureEvidence, log: FindingCollector) -> Diagnosis | None:
    """An error that a rank did not merely get from another."""
    local = (Kind.UNUSABLE, Kind.FAULT, Kind.MOUNT)
    declared = [each for each in evidence.of(Kind.CHECKPOINT) if each.rule.kind is Kind.CHECKPOINT]
    if declared:
        return without_blame(declared)
    findings = evidence.of(Kind.SOFTWARE, Kind.STORAGE, Kind.DETACHED, *local) or evidence.of(
        Kind.CHECKPOINT, Kind.CORRUPT
    )
    if not findings:
        return without_blame(sorted(_first_exceptions(evidence), key=lambda each: not each.fatal))
    first = findings[0]
    if first.kind not in local:
        same = [each for each in findings if each.kind is first.kind]
        return without_blame(sorted(same, key=lambda each: not each.fatal))
    findings = evidence.of(first.kind)
    diagnosis = host_fault(evidence, findings)
    assert diagnosis
    hosts = evidence.reporters(findings) or evidence.reporters(evidence.own_exits())
    everywhere = evidence.is_shared_fault(hosts) or len(evidence.host_map.hosts) == 1
    if first.kind is Kind.FAULT:
        # Bugs repeat on several hosts, or come before the first step.
        everywhere = len(set().union(*map(evidence.accused, findings))) > 1 or not log.training
    if everywhere or (first.kind is Kind.MOUNT and not diagnosis.blame):
        return make_diagnosis("software", Cause.SOFTWARE, "The program failed", findings)
    return (
        replace(diagnosis, cause=Cause.LONE_RANK)
        if first.kind is Kind.FAULT and diagnosis.blame
        else diagnosis
    )


def _first_exceptions(evidence: FailureEvidence) -> list[Finding]:
    """Unrecognised exceptions, without those that follow a lost peer, a death or a teardown."""
    death = evidence.lone_signal_exit()
    # Output lags behind exits, so an exception after the teardown may still be the cause.
    late_counts = bool(evidence.own_exits()) and not evidence.of(*PEER_ERRORS, Kind.LIBRARY)
    any_victim = bool(evidence.of(*PEER_ERRORS))
    reacting = set()
    exceptions = []
    for finding in evidence.findings:
        if finding.tentative:
            continue
        if finding.kind in PEER_ERRORS and any(part is not None for part in finding.origin):
            reacting.add(finding.origin)
        elif finding.kind is Kind.EXCEPTION and finding.origin not in reacting:
            if not finding.fatal and (death or any_victim):
                continue  # a stray "Error:" line is weaker than either
            exceptions.append(finding)
        elif (finding is death and death.status == SIGKILL) or (
            finding.kind is Kind.TEARDOWN and not late_counts
        ):
            break
    return exceptions


def _shell_error(evidence: FailureEvidence, exit_code: int | None) -> Diagnosis | None:
    """The last complaint, unless the program evidently ran on after it."""
    cannot_run = not {126, 127}.isdisjoint([exit_code, *(each.status for each in evidence.own_exits())])
    ran_on = exit_code == IDLE_WATCHDOG or evidence.of(Kind.TIMEOUT, Kind.ROUTE, *SCHEDULER_NOTICES)
    return None if ran_on and not cannot_run else without_blame(evidence.of(Kind.SHELL)[::-1])


def _scheduler(evidence: FailureEvidence) -> Diagnosis | None:
    """A job that hung or crashed before the scheduler ended it is not the scheduler's doing."""
    if evidence.of(Kind.TIMEOUT, Kind.ROUTE, Kind.AWAITED) or (
        evidence.of(Kind.LOST) and evidence.own_exits()
    ):
        return None
    return without_blame(evidence.of(Kind.WALLTIME) or evidence.of(Kind.PREEMPTED))


def _unexplained(evidence: FailureEvidence, log: FindingCollector, exit_code: int | None) -> Diagnosis:
    """No known error decides, so give the likeliest scope and blame nobody."""
    crashes = evidence.before_teardown(Kind.CRASH) + evidence.own_exits()
    # Retries that never ended in another step are the best lead.
    for scope, kinds in _WARNINGS.items():
        if not crashes and (warnings := evidence.of(*kinds, tentative=True)):
            return make_diagnosis(scope, Cause.UNEXPLAINED, "The run ended after a warning", warnings)
    if exit_code == IDLE_WATCHDOG and not crashes:
        if log.transfer:
            return make_diagnosis(
                "storage", Cause.UNEXPLAINED, "Output stopped at a checkpoint", [log.transfer]
            )
        if line := log.recent_steps.last_step:
            return Diagnosis(
                "fabric", Cause.UNEXPLAINED, f'Output stopped after "{line}"', evidence=(line,), quote=line
            )
        return Diagnosis("fabric", Cause.UNEXPLAINED, "Output stopped before the first step, with no error.")
    signalled = not crashes and (exit_code in (SIGTERM, 128 - SIGTERM) or bool(evidence.of(Kind.TEARDOWN)))
    scope_of_ending: Scope = "scheduler" if signalled else "software"
    summary = "The run was ended from outside" if signalled else "The run failed with no known error"
    if cited := crashes or evidence.of(Kind.EXIT, Kind.TEARDOWN, *CRASHES, tentative=True):
        return make_diagnosis(scope_of_ending, Cause.UNEXPLAINED, summary, cited)
    return Diagnosis(scope_of_ending, Cause.UNEXPLAINED, f"{summary} (exit code {exit_code}).")

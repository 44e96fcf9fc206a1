"""From the findings of a log to a diagnosis."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from campaign.base.diagnosis import Cause, Diagnosis, Scope
from campaign.logs.blame import SIGKILL, SIGTERM, VICTIM, Scene
from campaign.logs.collector import Collector
from campaign.logs.findings import Finding
from campaign.logs.table import Kind

IDLE_WATCHDOG = 124
_CLEAN_EXITS = (0, 75)
_MOST_EVIDENCE = 12
_SCHEDULER = (Kind.WALLTIME, Kind.PREEMPTED)
_HOST_FAULTS: dict[Kind, tuple[Scope, str]] = {
    Kind.DEAD: ("hardware", "A host stopped answering"),
    Kind.DEVICE: ("hardware", "A device failed"),
    Kind.LINK: ("fabric", "A network adapter failed"),
    Kind.UNUSABLE: ("hardware", "A device could not be used"),
    Kind.FAULT: ("hardware", "A device faulted"),
    Kind.MOUNT: ("storage", "A folder could not be reached"),
}
_WARNINGS: dict[Scope, tuple[Kind, ...]] = {
    "storage": (Kind.QUOTA, Kind.STORAGE, Kind.DETACHED),
    "fabric": (*VICTIM, Kind.LINK),
}
_PLAIN_CAUSES: dict[Kind, tuple[Scope, Cause, str]] = {
    Kind.WALLTIME: ("scheduler", Cause.WALLTIME, "The job reached its time limit"),
    Kind.PREEMPTED: ("scheduler", Cause.PREEMPTED, "The scheduler took the job away"),
    Kind.DIVERGED: ("dynamics", Cause.DIVERGED, "Training diverged"),
    Kind.QUOTA: ("storage", Cause.QUOTA, "The disk or the quota is full"),
    Kind.STORAGE: ("storage", Cause.STORAGE, "The file system failed"),
    Kind.DETACHED: ("storage", Cause.STORAGE, "The file system failed"),
    Kind.CHECKPOINT: ("storage", Cause.BAD_CHECKPOINT, "The checkpoint would not load"),
    Kind.CORRUPT: ("storage", Cause.STORAGE, "A file could not be read or written"),
    Kind.SOFTWARE: ("software", Cause.SOFTWARE, "The program failed"),
    Kind.SHELL: ("software", Cause.SOFTWARE, "The command failed"),
    Kind.EXCEPTION: ("software", Cause.SOFTWARE, "The program failed"),
}


def decide(log: Collector, findings: Sequence[Finding], exit_code: int | None) -> Diagnosis:
    def scene_of(chosen: Iterable[Finding]) -> Scene:
        return Scene(_before_the_scheduler(list(chosen)), log.placement, log.findings.incomplete)

    scene = scene_of(each for each in findings if not each.age)
    if not _failed(scene, exit_code):
        return _diverged(log) or Diagnosis("none", Cause.NONE, "The log shows no failure.")
    diagnosis = _explain(scene, log, exit_code)
    stalled_later = exit_code == IDLE_WATCHDOG and not scene.of(*VICTIM, Kind.EXIT)
    if diagnosis.cause in (Cause.UNEXPLAINED, Cause.LONE_RANK) and not stalled_later:
        # The one step after a fatal error may have been under way already.
        lasting = (Kind.DEAD, Kind.DEVICE, *_SCHEDULER)
        wider = scene_of(each for each in findings if not each.age or each.fatal or each.kind in lasting)
        return _explain(wider, log, exit_code)
    return diagnosis


def _before_the_scheduler(findings: list[Finding]) -> list[Finding]:
    """What comes after the scheduler's signal is its effect, unless it names a dead host."""
    for index, finding in enumerate(findings):
        if finding.kind in _SCHEDULER and not finding.tentative:
            return findings[: index + 1] + [
                each for each in findings[index + 1 :] if each.kind in (Kind.DEAD, *_SCHEDULER)
            ]
    return findings


def _failed(scene: Scene, exit_code: int | None) -> bool:
    """A wrapper may exit 0 after a crash, and a program may finish after an error."""
    if exit_code is not None and exit_code not in _CLEAN_EXITS:
        return True
    if any(each.status != _CLEAN_EXITS[1] for each in scene.of(Kind.EXIT)) or scene.of(
        Kind.DEAD, *_SCHEDULER
    ):
        return True
    finish = max((each.position for each in scene.of(Kind.FINISHED, tentative=True)), default=0)
    errors = [
        each
        for each in scene.findings
        if each.position > finish and not each.tentative and each.kind is not Kind.TEARDOWN
    ]
    if finish:  # ranks that leave one by one lose each other
        return any(each.fatal and each.kind not in (*VICTIM, Kind.EXIT) for each in errors)
    certain = (Kind.DEVICE, Kind.SOFTWARE, Kind.CRASH, Kind.TIMEOUT, Kind.FAULT, Kind.QUOTA, Kind.DIVERGED)
    return any(
        each.fatal or each.kind in certain or each.rule.custom or exit_code is None
        for each in errors
        if each.kind is not Kind.EXIT
    )


def _explain(scene: Scene, log: Collector, exit_code: int | None) -> Diagnosis:
    """The first explanation that fits, from the most specific evidence to the least."""
    return (
        _host_fault(scene, scene.of(Kind.DEAD) + _device_errors(scene) + scene.of(Kind.LINK))
        or _diverged(log)
        or _plain(scene.of(Kind.DIVERGED) or scene.of(Kind.QUOTA))
        or _detached_host(scene)
        or _own_error(scene, log)
        or _lone_death(scene, exit_code)
        or _shell_error(scene, exit_code)
        or _scheduler(scene)
        or _network(scene)
        or _unexplained(scene, log, exit_code)
    )


def _device_errors(scene: Scene) -> list[Finding]:
    """A mere warning about a device counts only when the program gave no reason of its own."""
    return scene.of(Kind.DEVICE, tentative=not scene.of(*_PLAIN_CAUSES))


def _diagnosis(
    scope: Scope, cause: Cause, summary: str, evidence: Sequence[Finding], blame: Iterable[str] = ()
) -> Diagnosis:
    hosts = tuple(sorted(blame))
    where = f" on {', '.join(hosts[:4])}{' and others' if hosts[4:] else ''}" if hosts else ""
    lines = tuple(dict.fromkeys(each.line for each in evidence))[:_MOST_EVIDENCE]
    return Diagnosis(scope, cause, f'{summary}{where}: "{evidence[0].message}"', hosts, lines)


def _plain(findings: Sequence[Finding]) -> Diagnosis | None:
    return _diagnosis(*_PLAIN_CAUSES[findings[0].kind], findings) if findings else None


def _diverged(log: Collector) -> Diagnosis | None:
    line = log.trail.diverged
    if line is None:
        return None
    return Diagnosis("dynamics", Cause.DIVERGED, f'Training diverged: "{line}"', evidence=(line,))


def _host_fault(scene: Scene, findings: Sequence[Finding]) -> Diagnosis | None:
    if not findings:
        return None
    culprits: dict[str, Finding] = {}
    widespread = False
    for group in scene.by_message(findings):
        accused = {host: each for each in reversed(group) for host in scene.accused(each)}
        if scene.most(set(accused)):
            widespread = True
        else:
            culprits = accused | culprits
    if not culprits and not widespread:
        culprits = dict.fromkeys(scene.author(findings[0]), findings[0])
    if scene.most(set(culprits)) and not scene.of(Kind.DEAD, Kind.DEVICE):
        culprits, widespread = {}, True
    evidence = [*sorted(culprits.values(), key=lambda each: each.position), *findings]
    scope, summary = _HOST_FAULTS[evidence[0].kind]
    if culprits:
        return _diagnosis(scope, Cause.BAD_HOST, summary, evidence, culprits)
    if widespread:
        scope = "fabric" if evidence[0].kind is Kind.DEAD else scope
        return _diagnosis(
            scope, Cause.UNEXPLAINED, "Most hosts show the same fault, so none is blamed", evidence
        )
    return _diagnosis(scope, Cause.UNEXPLAINED, f"{summary}, and the log does not say where", evidence)


def _detached_host(scene: Scene) -> Diagnosis | None:
    """Several ranks of one host lost the file system, and no other host had trouble with it."""
    findings = scene.of(Kind.DETACHED)
    hosts = {host for each in findings + scene.of(Kind.STORAGE) for host in scene.accused(each) or {""}}
    certain = len({each.origin for each in findings}) > 1 or any(
        each.rule.custom or " kernel: " in each.line for each in findings
    )
    if len(hosts) != 1 or "" in hosts or not certain or len(scene.placement.hosts) == 1:
        return None
    return _diagnosis("storage", Cause.BAD_HOST, "The file system was lost", findings, hosts)


def _own_error(scene: Scene, log: Collector) -> Diagnosis | None:
    """An error that a rank did not merely get from another."""
    local = (Kind.UNUSABLE, Kind.FAULT, Kind.MOUNT)
    declared = [each for each in scene.of(Kind.CHECKPOINT) if each.rule.kind is Kind.CHECKPOINT]
    if declared:
        return _plain(declared)
    findings = scene.of(Kind.SOFTWARE, Kind.STORAGE, Kind.DETACHED, *local) or scene.of(
        Kind.CHECKPOINT, Kind.CORRUPT
    )
    if not findings:
        return _plain(sorted(_first_exceptions(scene), key=lambda each: not each.fatal))
    first = findings[0]
    if first.kind not in local:
        same = [each for each in findings if each.kind is first.kind]
        return _plain(sorted(same, key=lambda each: not each.fatal))
    findings = scene.of(first.kind)
    diagnosis = _host_fault(scene, findings)
    assert diagnosis
    hosts = scene.reporters(findings) or scene.reporters(scene.own_exits())
    everywhere = scene.most(hosts) or len(scene.placement.hosts) == 1
    if first.kind is Kind.FAULT:
        # Bugs repeat on several hosts, or come before the first step.
        everywhere = len(set().union(*map(scene.accused, findings))) > 1 or not log.training
    if everywhere or (first.kind is Kind.MOUNT and not diagnosis.blame):
        return _diagnosis("software", Cause.SOFTWARE, "The program failed", findings)
    return (
        replace(diagnosis, cause=Cause.LONE_RANK)
        if first.kind is Kind.FAULT and diagnosis.blame
        else diagnosis
    )


def _first_exceptions(scene: Scene) -> list[Finding]:
    """Unrecognised exceptions, without those that follow a lost peer, a death or a teardown."""
    death = scene.lone_death()
    late_counts = bool(scene.own_exits()) and not scene.of(*VICTIM, Kind.LIBRARY)  # output lags behind exits
    any_victim = bool(scene.of(*VICTIM))
    reacting = set()
    exceptions = []
    for finding in scene.findings:
        if finding.tentative:
            continue
        if finding.kind in VICTIM and any(part is not None for part in finding.origin):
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


def _lone_death(scene: Scene, exit_code: int | None) -> Diagnosis | None:
    death = scene.lone_death()
    if death is None:
        return None
    if (
        death.status == SIGKILL
        and (exit_code == IDLE_WATCHDOG or scene.of(*_SCHEDULER))
        and not scene.of(*VICTIM)
    ):
        return None  # the watchdog's or the scheduler's own signal
    errors = scene.of(Kind.LIBRARY)
    hosts = scene.reporters([death])
    if scene.reporters(errors) - hosts:
        return None
    summary = "A rank was killed" if death.status == SIGKILL else "A rank aborted"
    evidence = [*errors, death, *scene.of(*VICTIM)]
    return _diagnosis("fabric" if errors else "hardware", Cause.LONE_RANK, summary, evidence, hosts)


def _shell_error(scene: Scene, exit_code: int | None) -> Diagnosis | None:
    """The last complaint, unless the program evidently ran on after it."""
    cannot_run = not {126, 127}.isdisjoint([exit_code, *(each.status for each in scene.own_exits())])
    ran_on = exit_code == IDLE_WATCHDOG or scene.of(Kind.TIMEOUT, Kind.ROUTE, *_SCHEDULER)
    return None if ran_on and not cannot_run else _plain(scene.of(Kind.SHELL)[::-1])


def _scheduler(scene: Scene) -> Diagnosis | None:
    """A job that hung or crashed before the scheduler ended it is not the scheduler's doing."""
    if scene.of(Kind.TIMEOUT, Kind.ROUTE, Kind.AWAITED) or (scene.of(Kind.LOST) and scene.own_exits()):
        return None
    return _plain(scene.of(Kind.WALLTIME) or scene.of(Kind.PREEMPTED))


def _network(scene: Scene) -> Diagnosis | None:
    findings = (
        scene.of(Kind.ROUTE)
        + scene.of(Kind.AWAITED)
        + scene.of(Kind.TIMEOUT, Kind.LIBRARY)
        + scene.of(Kind.LOST)
    )
    if not findings:
        return None
    if hosts := scene.common_end():
        return _diagnosis("fabric", Cause.BAD_HOST, "Every failed connection has an end", findings, hosts)
    awaited = scene.of(Kind.AWAITED)
    hosts = {host for each in awaited for host in scene.named(each)}
    if len(hosts) == 1:
        return _diagnosis("fabric", Cause.LONE_RANK, "The others waited for a rank", awaited, hosts)
    if hosts := scene.vanished_peer():
        evidence = sorted(findings, key=lambda each: scene.named(each) != hosts)
        return _diagnosis("fabric", Cause.LONE_RANK, "The others lost a rank", evidence, hosts)
    if hosts := scene.absent_host():
        return _diagnosis("fabric", Cause.LONE_RANK, "Every rank timed out except those", findings, hosts)
    crashes = [each for each in scene.own_exits()[:1] if (each.status or 0) < 0]
    if (
        crashes
        and all(each.kind is Kind.LOST for each in findings)
        and not scene.reporters(crashes) & scene.reporters(findings)
    ):
        return _diagnosis("software", Cause.UNEXPLAINED, "A process crashed", crashes + findings)
    return _diagnosis(
        "fabric", Cause.UNEXPLAINED, "Communication failed, and the log shows no culprit", findings
    )


def _unexplained(scene: Scene, log: Collector, exit_code: int | None) -> Diagnosis:
    crashes = scene.before_teardown(Kind.CRASH) + scene.own_exits()
    # Retries that never ended in another step are the best lead.
    for scope, kinds in _WARNINGS.items():
        if not crashes and (warnings := scene.of(*kinds, tentative=True)):
            return _diagnosis(scope, Cause.UNEXPLAINED, "The run ended after a warning", warnings)
    if exit_code == IDLE_WATCHDOG and not crashes:
        if log.transfer:
            return _diagnosis("storage", Cause.UNEXPLAINED, "Output stopped at a checkpoint", [log.transfer])
        if line := log.trail.last_step:
            return Diagnosis("fabric", Cause.UNEXPLAINED, f'Output stopped after "{line}"', evidence=(line,))
        return Diagnosis("fabric", Cause.UNEXPLAINED, "Output stopped before the first step, with no error.")
    signalled = not crashes and (exit_code in (SIGTERM, 128 - SIGTERM) or bool(scene.of(Kind.TEARDOWN)))
    scope_of_ending: Scope = "scheduler" if signalled else "software"
    summary = "The run was ended from outside" if signalled else "The run failed with no known error"
    if evidence := crashes or scene.of(Kind.EXIT, Kind.TEARDOWN, Kind.CRASH, tentative=True):
        return _diagnosis(scope_of_ending, Cause.UNEXPLAINED, summary, evidence)
    return Diagnosis(scope_of_ending, Cause.UNEXPLAINED, f"{summary} (exit code {exit_code}).")

"""Checks the job's nodes before an attempt, and records what is held against them.

`policy/mass_failure.py` decides what becomes of nodes that fail a check.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from campaign.base import clock
from campaign.base.diagnosis import Diagnosis
from campaign.base.errors import CampaignError
from campaign.base.storage import error_since, retrying
from campaign.base.storage_check import await_readable
from campaign.chain.environment import as_argv, stage_environment, workdir
from campaign.chain.stage_run import StageRun
from campaign.journal.events import HostIncident
from campaign.node.probe import ProbeFaultKind
from campaign.policy.hosts import is_the_probes_fault, judge_hosts
from campaign.policy.mass_failure import (
    FEW_SECONDS,
    LONE_SECONDS,
    SUSPENSION_SECONDS,
    FailedChecks,
    judge_failed_checks,
)
from campaign.policy.node_pool import NodePool
from campaign.policy.pair_tests import PairVerdict
from campaign.policy.recovery import Decision
from campaign.supervisor.agent_pool import AgentPool, describe_loss
from campaign.supervisor.probing import ProbeFault, ProbeSpec

SCHEDULER_RETRY_SECONDS = 5
LONGEST_RECHECK_SECONDS = 15

_UNREACHABLE = ProbeFault(ProbeFaultKind.NO_ANSWER, "no agent starts on it")

log = logging.getLogger(__name__)

Interrupted = Callable[[], bool]


class ProbeUnusable(CampaignError):
    """The stage's own probe passes nowhere, so the fault is the probe's."""


class NodeChecks:
    """Keeps `pool` filled with nodes that have an agent and pass their probe."""

    def __init__(
        self,
        agents: AgentPool,
        scheduler_answers: Callable[[], bool],
        on_exclusion: Callable[[], None] = lambda: None,
    ) -> None:
        self.agents, self.scheduler_answers = agents, scheduler_answers
        self.pool = NodePool(agents.machine.hosts)
        self.suspicion: dict[str, float] = {}
        self.lost: set[str] = set()  # unreachable, so the scheduler will be slow to clear up after this job
        self._on_exclusion = on_exclusion
        self._unfit: dict[str, str] = {}  # why; for this job, whatever becomes of their exclusion
        self._failing_since: dict[str, float] = {}
        self._slow: set[str] = set()  # used only when no other node is left, even if they are excluded

    def choose(self, run: StageRun, probe: bool, interrupted: Interrupted) -> str | None:
        """Fill the pool for the next attempt. Returns why there are too few nodes, if there are."""
        skipped = self._check(run, probe or bool(self._failing_since), interrupted)
        left_out = self._left_out(run) | skipped
        self.pool.choose(run.stage.nodes, self.suspicion, left_out)
        usable, fewest = len(self.pool.hosts) - len(left_out), run.stage.min_nodes or run.stage.nodes
        if usable >= fewest:
            return None
        why = "; ".join(f"{host} {left_out[host]}" for host in sorted(left_out)[:3])
        return f"Only {usable} of the {fewest} nodes that it needs are usable: {why}."

    def _left_out(self, run: StageRun) -> dict[str, str]:
        run.state.refresh()
        records = judge_hosts(run.state.snapshot, clock.now())
        self.suspicion = {host: record.suspicion for host, record in records.items()}
        self.suspicion |= dict.fromkeys(self._slow, math.inf)
        excluded = {host for host, record in records.items() if record.excluded}.intersection(self.pool.hosts)
        excluded -= {host for host in self._slow & excluded if records[host].incidents[-1].by is None}
        return dict.fromkeys(excluded, "is excluded") | self._unfit

    def _check(self, run: StageRun, probe: bool, interrupted: Interrupted) -> dict[str, str]:
        """Check until each node has passed or been decided on. Returns those that sit this attempt out."""
        left_out = self._left_out(run)
        hosts = usable = [host for host in self.pool.hosts if host not in left_out]
        passed, skipped, pause = set[str](), dict[str, str](), 1.0
        while hosts:
            faults = dict.fromkeys(self._start_agents(usable, interrupted), _UNREACHABLE)
            results = self._probe(run, hosts) if probe and not interrupted() else {}
            faults = {host: fault for host in hosts if (fault := faults.get(host) or results.get(host))}
            if interrupted():
                break
            passed.update(set(hosts) - faults.keys())
            for host in hosts:
                if host in faults:
                    self._failing_since.setdefault(host, clock.monotonic())
                else:
                    self._failing_since.pop(host, None)
            if not passed:
                self._refuse_broken_probe(run, faults)
            hosts = self._decide(run, faults, passed, skipped)
            usable = [host for host in usable if host in passed or host in hosts]
            if hosts:
                level = logging.WARNING if pause == 1 else logging.DEBUG
                log.log(level, "Checking %s again, as %s.", _some(hosts), faults[hosts[0]].why)
                _sleep(pause, interrupted)
                probe, pause = True, min(2 * pause, LONGEST_RECHECK_SECONDS)
        return skipped

    def _decide(
        self, run: StageRun, faults: Mapping[str, ProbeFault], passed: set[str], skipped: dict[str, str]
    ) -> list[str]:
        """Exclude or skip the nodes that have been bad for long enough. Returns those to check again."""
        machine, again = self.agents.machine, []
        silent = {
            *self.agents.silent(list(faults)),
            *(host for host in faults if faults[host] is _UNREACHABLE),
        }
        # A node that sends heartbeats and does not answer its probe is waiting for a file system.
        waits = (ProbeFaultKind.STORAGE, ProbeFaultKind.NO_ANSWER)
        for_storage = [host for host, fault in faults.items() if fault.kind in waits and host not in silent]
        for group in filter(None, (for_storage, sorted(faults.keys() - for_storage))):
            decision = judge_failed_checks(
                FailedChecks(
                    failed=len(group),
                    passed=len(passed),
                    others_are_well=bool(passed if machine.virtual else passed - {machine.hosts[0]}),
                    seconds=clock.monotonic() - max(self._failing_since[host] for host in group),
                    enough_remain=len(passed) >= run.stage.nodes,
                    storage=group is for_storage,
                    silent=silent.issuperset(group),
                )
            )
            if decision.action == "recheck":
                again += group
                continue
            self.lost |= silent.intersection(group)
            whys = {host: _describe(faults[host]) for host in group}
            if decision.action == "skip":
                log.warning("Leaving out %s for now, as %s.", _some(group), decision.reason)
                skipped |= whys
                continue
            lasts = run.stage.exclude_for
            if decision.action == "suspend":
                lasts = min(lasts or SUSPENSION_SECONDS, SUSPENSION_SECONDS)
            for host, why in whys.items():
                log.warning("Excluding %s: it %s.", host, why)
                self._exclude(
                    run, HostIncident(host=host, verdict="exclude", reason=f"It {why}."), why, lasts
                )
        return again

    def await_scheduler(self, interrupted: Interrupted) -> bool:
        """No launch works while the controller is away, and that is no host's fault. True if it was away."""
        waited = False
        while not interrupted() and not self.scheduler_answers():
            if not waited:
                log.info("The scheduler does not answer. Waiting for it before launching.")
            waited = True
            _sleep(SCHEDULER_RETRY_SECONDS, interrupted)
        if waited:  # a controller that has just restarted answers before it can launch
            _sleep(SCHEDULER_RETRY_SECONDS, interrupted)
        return waited

    def _start_agents(self, hosts: Sequence[str], interrupted: Interrupted) -> list[str]:
        """Returns the hosts on which none starts. If none starts anywhere, they are used without one."""
        agents, start = self.agents, retrying(self.agents.start_agents)
        wanted = list(dict.fromkeys([*(() if agents.machine.virtual else agents.machine.hosts[:1]), *hosts]))
        without = len(agents.without_heartbeat)
        if lost := agents.lost_agents(wanted):
            log.info(describe_loss(lost))
        missing = start(wanted, interrupted)
        if missing and (self.await_scheduler(interrupted) or agents.launch_failed(missing)):
            missing = start(wanted, interrupted)
        if interrupted():
            return []
        if len(missing) == len(wanted) or agents.is_everyone(missing, wanted):
            agents.without_heartbeat.update(missing)
            missing = []
        if len(agents.without_heartbeat) > without:
            log.warning(
                f"Heartbeats cannot get through from {len(agents.without_heartbeat)} of the nodes, "
                "so the watchdog falls back to the log, and those nodes are not probed. "
                f"See {agents.folder / 'agents.log'}."
            )
        return missing

    def _probe(self, run: StageRun, hosts: Sequence[str]) -> dict[str, ProbeFault | None]:
        stage, cwd, connected = run.stage, workdir(run.dir, run.version), self.agents.connected()
        asked = [host for host in hosts if host in connected]
        # Drivers differ in how they count tiles, so no node needs more devices than the best one shows.
        devices = self.agents.device_counts(list(connected)).values() if stage.site.devices_per_node else ()
        spec = ProbeSpec(
            paths=[cwd, run.checkpoint_folder],
            cwd=cwd,
            devices=min(stage.site.devices_per_node, max(devices, default=0)),
            argv=as_argv(stage.probe) if stage.probe else None,
            env=stage_environment(run.dir, run.version),
        )
        results = self.agents.probe(asked, spec)
        if any(results.values()):  # if our own storage fails too, wait for that and ask again
            began = clock.monotonic()
            for path in spec.paths:
                await_readable(path)
            if error_since(began):
                return self._probe(run, hosts)
        return results

    def _refuse_broken_probe(self, run: StageRun, faults: Mapping[str, ProbeFault]) -> None:
        ran = {host: fault.status for host, fault in faults.items() if fault.status is not None}
        if ran and is_the_probes_fault(ran.values(), _probe_has_passed(run)):
            host = next(iter(ran))
            if clock.monotonic() - self._failing_since[host] >= (
                FEW_SECONDS if len(faults) > 1 else LONE_SECONDS
            ):
                raise ProbeUnusable(
                    f"The `probe` passes on no node, so no host is blamed. On {host}, {faults[host].why}."
                )

    def _exclude(self, run: StageRun, incident: HostIncident, why: str, lasts: float | None) -> None:
        host = incident.host
        self._unfit[host] = why
        self._failing_since.pop(host, None)
        if host in self.lost:
            self.agents.dismiss(host)
        run.record(replace(incident, until=clock.now() + lasts if lasts else None))
        self._on_exclusion()

    def apply(self, run: StageRun, decision: Decision, diagnosis: Diagnosis, attempt: int) -> None:
        """Record the strikes and exclusions of a decision, and bench the hosts that it names."""
        against = HostIncident(
            host="", verdict="strike", reason=diagnosis.reason, evidence=diagnosis.evidence, attempt=attempt
        )
        for host in decision.strike:
            run.record(replace(against, host=host, weight=1))
        self.lost.update(self.agents.silent(decision.exclude, longer_than=3 * self.agents.beat))
        for host in decision.exclude:
            self._exclude(
                run, replace(against, host=host, verdict="exclude"), "is excluded", run.stage.exclude_for
            )
        self.pool.bench({*decision.bench, *self._slow})

    def apply_pair_verdict(self, run: StageRun, verdict: PairVerdict) -> None:
        """Exclude the broken nodes, and the slow ones that spares can replace. The doubted ones sit out."""
        lasts = run.stage.exclude_for
        spares = len(self.pool.spares) - len(verdict.broken)
        self.lost.update(self.agents.silent(list(verdict.broken)))
        for host, why in verdict.broken.items():
            log.warning("Excluding %s: it failed the pair test: %s.", host, why)
            incident = HostIncident(host=host, verdict="exclude", reason=f"It failed the pair test: {why}.")
            self._exclude(run, incident, "failed the pair test", lasts)
        for place, (host, why) in enumerate(verdict.slow.items()):
            incident = HostIncident(host=host, verdict="slow", reason=f"It was slow in the pair test: {why}.")
            if place < spares:
                log.warning("Excluding %s: it was slow in the pair test: %s.", host, why)
                run.record(replace(incident, verdict="exclude", until=clock.now() + lasts if lasts else None))
                self._on_exclusion()
            else:
                log.warning("Keeping %s, as no spare is left, though it was slow: %s.", host, why)
                run.record(replace(incident, weight=0.5))
        for host, why in verdict.wrong_once.items():
            reason = f"In one round of the pair test, {why}."
            log.warning("A strike against %s. %s", host, reason)
            run.record(HostIncident(host=host, verdict="strike", reason=reason, weight=1))
        self._slow.update(verdict.slow)
        self.pool.bench({*verdict.slow, *verdict.doubted, *verdict.wrong_once})

    def strike_benched(self, run: StageRun, hosts: Sequence[str], attempt: int) -> None:
        """Share one strike among the hosts without which a crash has stopped."""
        reason = f"A crash that named nobody stopped once {', '.join(hosts[:5])} sat out."
        for host in hosts:
            run.record(
                HostIncident(
                    host=host, verdict="strike", reason=reason, weight=1 / len(hosts), attempt=attempt
                )
            )


def _describe(fault: ProbeFault) -> str:
    return "cannot be reached" if fault is _UNREACHABLE else f"failed its probe, as {fault.why}"


def _some(hosts: Sequence[str]) -> str:
    return ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} nodes"


def _sleep(seconds: float, interrupted: Interrupted) -> None:
    end = clock.monotonic() + seconds
    while clock.monotonic() < end and not interrupted():
        clock.sleep(0.1)


def _probe_has_passed(run: StageRun) -> bool:
    """An attempt starts only on nodes that passed, unless none of them could be asked."""
    return any(
        attempt.without_heartbeat < len(attempt.hosts)
        and run.state.version_in(attempt.revision, name).stage.probe == run.stage.probe
        for name, stage in run.state.history.stages.items()
        for attempt in stage.attempts
    )

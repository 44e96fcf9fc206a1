"""Which of the job's hosts are fit, which train, and what is held against them."""

import logging
import time
from collections.abc import Collection, Sequence

from campaign.base.diagnosis import Diagnosis
from campaign.base.errors import CampaignError
from campaign.chain.environment import as_argv, standing_environment, workdir
from campaign.job.context import Post
from campaign.policy.hosts import is_the_probes_fault, judge_hosts, split_hosts
from campaign.policy.recovery import Decision
from campaign.supervisor.agent_pool import AgentPool, describe_loss
from campaign.supervisor.probing import ProbeSpec

log = logging.getLogger(__name__)

SCHEDULER_RETRY_SECONDS = 5


class ProbeUnusable(CampaignError):
    pass


class NodePool:
    def __init__(self, post: Post, agents: AgentPool) -> None:
        self.active: tuple[str, ...] = ()
        self.spares: tuple[str, ...] = ()
        self.suspicion: dict[str, float] = {}
        self.lost: set[str] = set()  # unreachable, so the scheduler will be slow to clear up after this job
        self.shortage = ""  # why there are too few
        self._post, self._agents = post, agents
        self._unfit: dict[str, str] = {}  # for this job, whatever becomes of their exclusion
        self._benched: Collection[str] = ()
        self._probed = False

    @property
    def fewest(self) -> int:
        stage = self._post.declared.stage
        return stage.min_nodes or stage.nodes

    def _usable(self) -> list[str]:
        state = self._post.state
        state.refresh()
        records = judge_hosts(state.history, state.orders, time.time())
        self.suspicion = {host: record.suspicion for host, record in records.items()}
        out = {host for host, record in records.items() if record.excluded}
        return [host for host in self._agents.machine.hosts if host not in out and host not in self._unfit]

    def choose(self, probe: bool) -> bool:
        """Split the fit hosts into active and spare. False if there are too few."""
        self._muster()
        if probe or not self._probed:
            self._probe(self._usable())
        usable = self._usable()
        wanted = self._post.declared.stage.nodes
        self.active, self.spares = split_hosts(usable, wanted, self.suspicion, self.active, self._benched)
        self._benched = ()
        left_out = sorted(set(self._agents.machine.hosts).difference(usable))
        why = "; ".join(f"{host} {self._unfit.get(host, 'is excluded')}" for host in left_out[:3])
        self.shortage = f"Only {len(usable)} of the {self.fewest} nodes that it needs are usable: {why}."
        return len(usable) >= self.fewest

    def _interrupted(self) -> bool:
        self._agents.confirm_lease()
        return self._post.reason_to_leave() is not None

    def await_scheduler(self) -> bool:
        """No launch works while the controller is away, and that is no host's fault. True if it was away."""
        waited = False
        while not self._interrupted() and not self._post.scheduler_answers():
            if not waited:
                log.info("The scheduler does not answer. Waiting for it before launching.")
            waited = True
            self._post.signalled.wait(SCHEDULER_RETRY_SECONDS)
        if waited:  # a controller that has just restarted answers before it can launch
            self._post.signalled.wait(SCHEDULER_RETRY_SECONDS)
        return waited

    def _muster(self) -> None:
        agents, hosts = self._agents, self._usable()
        wanted = list(dict.fromkeys([*(() if agents.machine.virtual else agents.machine.hosts[:1]), *hosts]))
        unheard = len(agents.without_heartbeat)
        if lost := agents.lost_agents(wanted):
            log.info(describe_loss(lost))
        missing = agents.start_agents(wanted, self._interrupted)
        if missing and (self.await_scheduler() or agents.launch_failed(missing)):
            missing = agents.start_agents(wanted, self._interrupted)
        if self._interrupted():
            return
        if len(missing) == len(wanted) or agents.is_everyone(missing, wanted):
            agents.without_heartbeat.update(missing)
        else:
            for host in missing:
                self._reject(host, "cannot be reached", lost=True)
        if len(agents.without_heartbeat) > unheard:
            log.info(
                f"Heartbeats cannot get through from {len(agents.without_heartbeat)} of the nodes, "
                "so the watchdog falls back to the log, and those nodes are not probed. "
                f"See {agents.folder / 'agents.log'}."
            )

    def _probe(self, hosts: Sequence[str]) -> None:
        post, agents, stage = self._post, self._agents, self._post.declared.stage
        cwd = workdir(post.state, post.declared)
        connected = agents.connected()
        asked = [host for host in hosts if host in connected]
        # Drivers differ in how they count tiles, so no node needs more devices than the best one shows.
        devices = agents.device_counts(asked).values() if stage.site.devices_per_node else ()
        spec = ProbeSpec(
            paths=[cwd, post.state.checkpoint_folder(post.declared)],
            cwd=cwd,
            devices=min(stage.site.devices_per_node, max(devices, default=0)),
            argv=as_argv(stage.probe) if stage.probe else None,
            env=standing_environment(post.state, post.declared),
        )
        results = agents.probe(asked, spec)
        self._probed = True
        silent = agents.silent(asked)
        passed = None in results.values()
        faults = {host: fault for host, fault in results.items() if fault}
        ran = {host: fault for host, fault in faults.items() if fault.status is not None}
        statuses = [fault.status for fault in ran.values() if fault.status is not None]
        if ran and not passed and is_the_probes_fault(statuses, self._probe_has_passed()):
            host, fault = next(iter(ran.items()))
            raise ProbeUnusable(
                f"The `probe` passes on no node, so no host is blamed. On {host}, {fault.why}."
            )
        systemic = len(faults) == len(asked) > 1 or (bool(silent) and agents.is_everyone(silent, asked))
        for host, fault in faults.items():
            self._reject(host, f"failed its probe, as {fault.why}", lost=host in silent, exclude=not systemic)

    def _probe_has_passed(self) -> bool:
        """An attempt starts only on nodes that passed, unless none of them could be asked."""
        state, probe = self._post.state, self._post.declared.stage.probe
        return any(
            attempt.unheard < len(attempt.hosts)
            and state.declared_in(attempt.revision, name).stage.probe == probe
            for name, stage in list(state.history.stages.items())
            for attempt in stage.attempts
        )

    def _reject(self, host: str, why: str, lost: bool, exclude: bool = True) -> None:
        self._unfit[host] = why
        if lost:
            self.lost.add(host)
            self._agents.dismiss(host)
        if exclude:
            log.info(f"Excluding {host}: it {why}.")
            self._accuse(host, "exclude", f"It {why}.")

    def _accuse(self, host: str, verdict: str, reason: str, **details: object) -> None:
        lasts = self._post.declared.stage.exclude_for
        until = time.time() + lasts if lasts and verdict == "exclude" else None
        self._post.record(
            "host", host=host, verdict=verdict, reason=reason, until=until, **{"evidence": [], **details}
        )
        if verdict == "exclude":
            self._post.tend_chain()

    def apply(self, decision: Decision, diagnosis: Diagnosis, attempt: int) -> None:
        details = {"evidence": diagnosis.evidence, "attempt": attempt}
        for host in decision.strike:
            self._accuse(host, "strike", diagnosis.reason, weight=1, **details)
        silent = self._agents.silent(decision.exclude, longer_than=3 * self._agents.beat)
        for host in decision.exclude:
            self._reject(host, "is excluded", lost=host in silent, exclude=False)
            self._accuse(host, "exclude", diagnosis.reason, **details)
        self._benched = decision.bench

    def implicate(self, hosts: Sequence[str], attempt: int) -> None:
        for host in hosts:
            reason = f"A crash that named nobody stopped once {', '.join(hosts[:5])} sat out."
            self._accuse(host, "strike", reason, weight=1 / len(hosts), attempt=attempt)
